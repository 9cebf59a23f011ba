"""gpt-oss (OpenAI, 2025): attention sinks, a window in every other layer, and biased experts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.capabilities import GgufHeader, GgufLayout
from bitfold.models.families.experts import BIAS, DOWN, GATE_UP, Experts
from bitfold.models.families.llama_base import (
    ATTENTION,
    SINKS,
    read_biases,
    read_windows,
)
from bitfold.models.families.llama_like import all_but_every, windows_from_gguf, windows_to_gguf
from bitfold.models.families.mixtures import LlamaLikeMixture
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
_PERIOD = 2  # Usually, every second layer has no window.
_SWIGLU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # By default, and always in llama.cpp.
_ROUTER_BIAS = "mlp.gate.bias"
_GGUF_NAMES = {
    SINKS: ("attn_sinks.weight",),
    _ROUTER_BIAS: ("ffn_gate_inp.bias",),
    GATE_UP + BIAS: ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    DOWN + BIAS: ("ffn_down_exps.bias",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOss(LlamaLikeMixture):
    """Its stacks of experts are stored inputs first, and each gate lies before its value."""

    swiglu_alpha: float
    swiglu_limit: float
    defaults = _DEFAULTS
    fits_float16 = False
    gguf_architecture = "gpt-oss"
    gguf_rope_kinds = "default", "linear", "yarn"
    gguf_interleaves_heads = False
    gguf_holds_windows = True

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("hidden_act", "silu")
        settings.ignore("experts_per_token initial_context_length")  # Copies, for OpenAI's code.
        return super()._read_fields(settings) | {
            **{key: settings.number(key, usual) for key, usual in _SWIGLU.items()},
            "biased": read_biases(settings, "attention_bias", ATTENTION),
            "experts": Experts.read(settings, "intermediate_size"),
        }

    @staticmethod
    def _read_windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
        return read_windows(settings, all_but_every(_PERIOD, layers))

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return *super().float_matrices, *(name for name in self.shapes() if name.endswith(BIAS))

    def arrange(self, tensors: Params) -> Params:
        return {name.replace(".mlp.router.", ".mlp.gate."): w for name, w in tensors.items()}

    def is_transposed(self, name: str) -> bool:
        return not name.endswith(BIAS)

    def _attention_shapes(self, index: int) -> Shapes:
        return super()._attention_shapes(index) | {SINKS: (self.heads,)}

    def _mlp_shapes(self, index: int) -> Shapes:
        shapes, count = super()._mlp_shapes(index), self.experts.count
        biases: Shapes = {name + BIAS: (count, shapes[name][-1]) for name in (GATE_UP, DOWN)}
        return shapes | biases | {_ROUTER_BIAS: (count,)}

    def _feed_forward(self, params: Params, h: jax.Array) -> jax.Array:
        return self.experts.mix(params, h, *self.experts.route(params, h), self._clamped_swiglu)

    def _clamped_swiglu(self, y: jax.Array) -> jax.Array:
        limit = self.swiglu_limit
        gate, up = jnp.minimum(y[:, ::2], limit), jnp.clip(y[:, 1::2], -limit, limit)
        return gate * jax.nn.sigmoid(self.swiglu_alpha * gate) * (up + 1)

    def gguf_obstacle(self) -> str | None:
        if self.tied or not self.biased or any(getattr(self, k) != _SWIGLU[k] for k in _SWIGLU):
            return (
                "a tied head, no attention_bias, or a swiglu_alpha or swiglu_limit of its own: "
                "llama.cpp has no setting for them"
            )
        return super().gguf_obstacle()

    def gguf_changes(self) -> list[str]:
        if not self.rope.yarn or self.rope.yarn.truncates:
            return super().gguf_changes()
        return ["llama.cpp ignores YaRN's truncate = false, so its RoPE angles differ"]

    def to_gguf(self) -> GgufHeader:
        size: GgufHeader = {"expert_feed_forward_length": self.experts.size}
        return super().to_gguf() | windows_to_gguf(self.windows, _PERIOD) | size

    def gguf_layout(self, name: str, shape: tuple[int, ...]) -> GgufLayout:
        gates_first = np.arange(shape[-1]).reshape(-1, 2).T.ravel() if GATE_UP in name else None
        untransposed = (np.asarray, np.asarray) if name.endswith(BIAS) else None
        return GgufLayout(_GGUF_NAMES.get(name, ()), gates_first, conversions=untransposed)

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        values = super().from_gguf(header, tensors)
        # Older files do not say, and the published models do not truncate.
        truncates = header.get("rope.scaling.yarn_truncate", bool, False)
        if values["rope_parameters"]["rope_type"] == "yarn":
            values["rope_parameters"]["truncate"] = truncates
        size = {"intermediate_size": header.size("expert_feed_forward_length")}
        return values | windows_from_gguf(header, values["num_hidden_layers"], _PERIOD) | size
