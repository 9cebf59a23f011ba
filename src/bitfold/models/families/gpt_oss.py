"""gpt-oss (OpenAI, 2025): attention sinks, a window in every other layer, and biased experts."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.experts import BIAS, EXPERTS, Experts
from bitfold.models.families.llama import Llama
from bitfold.models.families.parts import ATTENTION, Attention
from bitfold.models.families.transformer_decoder import all_but_every, count_layers, read_windows
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {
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
class ClampedExperts(Experts):
    """Each gate lies before its value, and both are clamped."""

    alpha: float
    limit: float

    def gating(self, y: jax.Array) -> jax.Array:
        gate, up = jnp.minimum(y[..., ::2], self.limit), y[..., 1::2].clip(-self.limit, self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)


class GptOss(Llama):
    sublayers = ATTENTION, EXPERTS
    fits_float16 = False

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        settings.require("hidden_act", "silu")
        settings.ignore("experts_per_token initial_context_length")  # Copies, for OpenAI's code.
        windows = read_windows(settings, all_but_every(2, count_layers(settings)))
        attention = Attention.read(settings, has_sinks=True).in_windows(windows)
        alpha, limit = settings.number("swiglu_alpha", 1.702), settings.number("swiglu_limit", 7)
        experts = ClampedExperts.read(settings, biased=True, alpha=alpha, limit=limit)
        return cls.from_parts(settings, attention, experts)

    def arrange(self, tensors: Params) -> Params:
        """Its stacks of experts are already stored inputs first."""
        return {name.replace(".mlp.router.", ".mlp.gate."): w for name, w in tensors.items()}

    def is_transposed(self, name: str) -> bool:
        return not name.endswith(BIAS)
