"""Gemma 3's text model (Gemma Team, 2025): norms around each sublayer, and mostly local layers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, linear
from bitfold.models.families.capabilities import GgufHeader
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.llama_base import ATTENTION, read_biases, read_sizes, read_windows
from bitfold.models.families.llama_like import (
    LlamaLike,
    all_but_every,
    windows_from_gguf,
    windows_to_gguf,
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
PERIOD = 6  # Usually, every sixth layer has no window.
SOFT_CAP = "final_logit_softcapping"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma(LlamaLike):
    """What Gemma 3 and 4 have in common."""

    local_rope: Rope  # For the layers with a sliding window. The others have `rope`.
    block_norms = (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    )
    fits_float16 = False
    gguf_activations = "gelu_pytorch_tanh", "gelu_new"
    gguf_interleaves_heads = False
    gguf_holds_windows = True
    gguf_holds_attention_scale = True  # It is fixed, or follows from the sizes.

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        return read_sizes(settings) | {
            "activation": settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
            "tied": settings.get("tie_word_embeddings", bool, True),
            "soft_cap": settings.number(SOFT_CAP) if settings.has(SOFT_CAP) else None,
            "biased": read_biases(settings, "attention_bias", ATTENTION),
        }

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> Any:
        return super().embed(params, ids, positions) * self.hidden_size**0.5

    def precompute(self, index: int, positions: Positions) -> Rotation:
        return (self.local_rope if self.windows[index] else self.rope).rotation(positions)

    def gguf_obstacle(self) -> str | None:
        if self.biased or self.local_rope.kind != "default" or self.local_rope.context:
            return "attention_bias, or scaled RoPE in sliding layers: llama.cpp has neither"
        return super().gguf_obstacle()

    def to_gguf(self) -> GgufHeader:
        header: GgufHeader = {"rope.freq_base_swa": self.local_rope.base}
        if self.soft_cap:
            header[SOFT_CAP] = self.soft_cap
        return super().to_gguf() | windows_to_gguf(self.windows, PERIOD) | header

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        values = super().from_gguf(header, tensors)
        local = {"rope_type": "default", "rope_theta": header.number("rope.freq_base_swa", 1e4)}
        return values | {
            **windows_from_gguf(header, values["num_hidden_layers"], PERIOD),
            "rope_parameters": {
                "full_attention": values["rope_parameters"],
                "sliding_attention": local,
            },
            SOFT_CAP: header.get(SOFT_CAP, float, 0.0) or None,
        }


class Gemma3(Gemma):
    normalizes_heads = norms_add_one = True
    defaults = _DEFAULTS
    gguf_architecture = "gemma3"
    gguf_rope_kinds = "default", "linear"

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("use_bidirectional_attention", False)
        settings.require("attn_logit_softcapping", None)
        fields = super()._read_fields(settings)
        layers, period = fields["layers"], settings.size("sliding_window_pattern", PERIOD)
        return fields | {
            **_read_ropes(settings, fields["head_size"]),
            "windows": read_windows(settings, all_but_every(period, layers)),
            "attention_scales": (settings.number("query_pre_attn_scalar", 256) ** -0.5,) * layers,
        }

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
        return super().gguf_obstacle()

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        values = super().from_gguf(header, tensors)
        share = values["hidden_size"] // values["num_attention_heads"]
        scalar = _gguf_scalar(values["num_hidden_layers"], share, values["head_dim"])
        return values | {"query_pre_attn_scalar": scalar}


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
