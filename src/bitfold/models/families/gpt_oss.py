"""gpt-oss (OpenAI, 2025): attention sinks, a window in every other layer, and biased experts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.experts import BIAS, DOWN, GATE_UP, ROUTER, Experts
from bitfold.models.families.llama_like import SINKS, all_but_every, read_windows
from bitfold.models.families.mixtures import Mixture
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {  # transformers' own.
    "attention_bias": True,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_experts_per_tok": 4,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "rope_theta": 150000.0,
    "sliding_window": 128,
}
PERIOD = 2  # Usually, every second layer has no window.
SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # By default, and always in llama.cpp.
ROUTER_BIAS = "mlp.gate.bias"


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOss(Mixture):
    """Its stacks of experts are stored inputs first, and each gate lies before its value."""

    swiglu_alpha: float
    swiglu_limit: float
    defaults = _DEFAULTS
    float_endings = ROUTER, BIAS
    fits_float16 = False

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("hidden_act", "silu")
        settings.ignore("experts_per_token initial_context_length")  # Copies, for OpenAI's code.
        fields = super()._read_fields(settings)
        return fields | {
            **{key: settings.number(key, usual) for key, usual in SWIGLU.items()},
            "windows": read_windows(settings, all_but_every(PERIOD, fields["layers"])),
            "experts": Experts.read(settings, "intermediate_size"),
        }

    def arrange(self, tensors: Params) -> Params:
        return {name.replace(".mlp.router.", ".mlp.gate."): w for name, w in tensors.items()}

    def is_transposed(self, name: str) -> bool:
        return not name.endswith(BIAS)

    def _attention_shapes(self, index: int) -> Shapes:
        return super()._attention_shapes(index) | {SINKS: (self.heads,)}

    def _mlp_shapes(self, index: int) -> Shapes:
        shapes, count = super()._mlp_shapes(index), self.experts.count
        biases: Shapes = {name + BIAS: (count, shapes[name][-1]) for name in (GATE_UP, DOWN)}
        return shapes | biases | {ROUTER_BIAS: (count,)}

    def _gating(self, y: jax.Array) -> jax.Array:
        limit = self.swiglu_limit
        gate, up = jnp.minimum(y[:, ::2], limit), jnp.clip(y[:, 1::2], -limit, limit)
        return gate * jax.nn.sigmoid(self.swiglu_alpha * gate) * (up + 1)
