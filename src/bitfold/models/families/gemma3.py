"""Gemma 3's text model (Gemma Team, 2025): norms around each sublayer, and mostly local layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, linear
from bitfold.models.families.capabilities import GgufHeader
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.llama_base import ATTENTION, read_biases, read_sizes, read_windows
from bitfold.models.families.llama_like import LlamaLike, all_but_every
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
_PERIOD = 6  # Usually, every sixth layer has no window.
_PATTERN = "attention.sliding_window_pattern"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3(LlamaLike):
    local_rope: Rope  # For the layers with a sliding window. The others have `rope`.
    block_norms = (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    )
    normalizes_heads = norms_add_one = True
    fits_float16 = False
    defaults = _DEFAULTS
    gguf_architecture = "gemma3"
    gguf_activations = "gelu_pytorch_tanh", "gelu_new"
    gguf_rope_kinds = "default", "linear"
    gguf_interleaves_heads = False
    gguf_holds_windows = True
    gguf_holds_attention_scale = True  # It follows from the sizes.

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("use_bidirectional_attention", False)
        settings.require("attn_logit_softcapping", None)
        sizes, period = read_sizes(settings), settings.size("sliding_window_pattern", _PERIOD)
        layers, cap = sizes["layers"], "final_logit_softcapping"
        return sizes | {
            **_read_ropes(settings, sizes["head_size"]),
            "activation": settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
            "tied": settings.get("tie_word_embeddings", bool, True),
            "soft_cap": settings.number(cap) if settings.has(cap) else None,
            "windows": read_windows(settings, all_but_every(period, layers)),
            "attention_scales": (settings.number("query_pre_attn_scalar", 256) ** -0.5,) * layers,
            "biased": read_biases(settings, "attention_bias", ATTENTION),
        }

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return super().embed(params, ids, positions) * self.hidden_size**0.5

    def precompute(self, index: int, positions: Positions) -> Rotation:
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

    def gguf_obstacle(self) -> str | None:
        scalar = _gguf_scalar(self.layers, self.hidden_size // self.heads, self.head_size)
        if self.attention_scales[0] != scalar**-0.5:
            return f"its query_pre_attn_scalar: llama.cpp always uses {scalar} for these sizes"
        if self.biased or self.local_rope.kind != "default" or self.local_rope.context:
            return "attention_bias, or scaled RoPE in sliding layers: llama.cpp has neither"
        return super().gguf_obstacle()

    def to_gguf(self) -> GgufHeader:
        slides = tuple(map(bool, self.windows))
        header: GgufHeader = {
            "attention.sliding_window": max(window or 0 for window in self.windows),
            "rope.freq_base_swa": self.local_rope.base,
        }
        if slides != all_but_every(_PERIOD, self.layers):
            header[_PATTERN] = list(slides)
        if self.soft_cap:
            header["final_logit_softcapping"] = self.soft_cap
        return super().to_gguf() | header

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        values = super().from_gguf(header, tensors)
        layers, share = values["num_hidden_layers"], values["hidden_size"]
        share //= values["num_attention_heads"]
        slides = header.get(_PATTERN, (int, np.ndarray), _PERIOD)
        if isinstance(slides, int):  # For llama.cpp, 0 means that all layers slide.
            slides = all_but_every(slides or layers + 1, layers)
        window = header.get("attention.sliding_window", int, 0) or None
        local = {"rope_type": "default", "rope_theta": header.number("rope.freq_base_swa", 1e4)}
        return values | {
            "sliding_window": window,
            "layer_types": [f"{'sliding' if window and x else 'full'}_attention" for x in slides],
            "rope_parameters": {
                "full_attention": values["rope_parameters"],
                "sliding_attention": local,
            },
            "query_pre_attn_scalar": _gguf_scalar(layers, share, values["head_dim"]),
            "final_logit_softcapping": header.get("final_logit_softcapping", float, 0.0) or None,
        }


def _gguf_scalar(layers: int, features_per_head: int, head_size: int) -> int:
    """Returns llama.cpp's query_pre_attn_scalar. It knows the 27B model by its depth."""
    return features_per_head if layers == 62 else head_size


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
