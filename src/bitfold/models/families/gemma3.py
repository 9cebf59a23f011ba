"""Gemma 3's text model (Gemma Team, 2025): norms around each sublayer, and mostly local layers."""

import dataclasses
from typing import Any, Self

import jax

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, linear
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.llama_base import (
    ATTENTION,
    LlamaBase,
    read_biases,
    read_sizes,
    read_windows,
)
from bitfold.models.families.protocol import Positions
from bitfold.models.families.rope import Rope, Rotation, read_ropes
from bitfold.models.metadata.settings import Settings

_DEFAULTS = {  # transformers' own. Published configs leave some of them out.
    "head_dim": 256,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "vocab_size": 262208,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3(LlamaBase):
    local_rope: Rope  # For the layers with a sliding window. The others have `rope`.
    block_norms = (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    )
    normalizes_heads = norms_add_one = True
    fits_float16 = False

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        settings.require("use_bidirectional_attention", False)
        settings.require("attn_logit_softcapping", None)
        sizes, period = read_sizes(settings), settings.size("sliding_window_pattern", 6)
        layers, cap = range(sizes["layers"]), "final_logit_softcapping"
        return cls(
            **sizes,
            **_read_ropes(settings, sizes["head_size"]),
            activation=settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
            tied=settings.get("tie_word_embeddings", bool, True),
            soft_cap=settings.number(cap) if settings.has(cap) else None,
            windows=read_windows(settings, [(index + 1) % period > 0 for index in layers]),
            attention_scales=(settings.number("query_pre_attn_scalar", 256) ** -0.5,) * len(layers),
            biased=read_biases(settings, "attention_bias", ATTENTION),
        )

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return super().embed(params, ids, positions) * self.hidden_size**0.5

    def precompute(self, index: int, positions: jax.Array) -> Rotation:
        return (self.local_rope if self.windows[index] else self.rope).rotation(positions)

    def block(
        self, index: int, params: Params, x: jax.Array, state: KvCache | None, positions: Positions
    ) -> tuple[jax.Array, KvCache | None]:
        h = self._norm(params, "input_layernorm", x)
        mixed, state = self._attention(index, params, h, state, positions)
        x += self._norm(params, "post_attention_layernorm", linear(params, ATTENTION.output, mixed))
        h = self._norm(params, "pre_feedforward_layernorm", x)
        y = self._feed_forward(params, h)
        return x + self._norm(params, "post_feedforward_layernorm", y), state


def _read_ropes(settings: Settings, head_size: int) -> dict[str, Any]:
    """Newer files have RoPE's parameters by layer type. Older ones have keys at the top level."""
    usual = {
        "full_attention": (
            settings.number("rope_theta", 1e6),
            settings.get("rope_scaling", dict, {}),
        ),
        "sliding_attention": (settings.number("rope_local_base_freq", 1e4), {}),
    }
    return dict(zip(("rope", "local_rope"), read_ropes(settings, head_size, usual), strict=True))
