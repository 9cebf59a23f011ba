"""gpt-oss (OpenAI, 2025): attention sinks, a window in every other layer, and biased experts."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.experts import BIAS, DOWN, GATE_UP, Experts
from bitfold.models.families.llama_base import (
    ATTENTION,
    SINKS,
    read_biases,
    read_sizes,
    read_windows,
)
from bitfold.models.families.mixtures import Mixture
from bitfold.models.families.rope import Rope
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class GptOss(Mixture):
    """Its stacks of experts are stored inputs first, and each gate lies before its value."""

    swiglu_alpha: float
    swiglu_limit: float
    fits_float16 = False

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        settings.require("hidden_act", "silu")
        settings.ignore("experts_per_token initial_context_length")  # Copies, for OpenAI's code.
        sizes = read_sizes(settings)
        return cls(
            **sizes,
            activation="silu",
            tied=settings.get("tie_word_embeddings", bool, False),
            windows=read_windows(settings, [index % 2 == 0 for index in range(sizes["layers"])]),
            rope=Rope.read(settings, sizes["head_size"]),
            attention_scales=(sizes["head_size"] ** -0.5,) * sizes["layers"],
            biased=read_biases(settings, "attention_bias", ATTENTION),
            experts=Experts.read(settings, "intermediate_size"),
            swiglu_alpha=settings.number("swiglu_alpha", 1.702),
            swiglu_limit=settings.number("swiglu_limit", 7.0),
        )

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
        return shapes | biases | {"mlp.gate.bias": (count,)}

    def _feed_forward(self, params: Params, h: jax.Array) -> jax.Array:
        return self.experts.mix(params, h, *self.experts.route(params, h), self._clamped_swiglu)

    def _clamped_swiglu(self, y: jax.Array) -> jax.Array:
        limit = self.swiglu_limit
        gate, up = jnp.minimum(y[:, ::2], limit), jnp.clip(y[:, 1::2], -limit, limit)
        return gate * jax.nn.sigmoid(self.swiglu_alpha * gate) * (up + 1)
