"""Gemma 3's text model (Gemma Team, 2025): norms around each sublayer, and mostly local layers."""

import dataclasses
from typing import Any

import jax

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, linear
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.llama_like import ATTENTION, LlamaLike, all_but_every, read_windows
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

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        return cls._read_sizes(settings) | {
            "activation": settings.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh"),
            "tied": settings.get("tie_word_embeddings", bool, True),
            "soft_cap": settings.number(SOFT_CAP) if settings.has(SOFT_CAP) else None,
        }

    def embed(self, params: Params, ids: jax.Array, positions: jax.Array) -> Any:
        return super().embed(params, ids, positions) * self.hidden_size**0.5

    def precompute(self, index: int, positions: Positions) -> Rotation:
        return (self.local_rope if self.windows[index] else self.rope).rotation(positions)


class Gemma3(Gemma):
    normalizes_heads = norms_add_one = True
    defaults = _DEFAULTS

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("use_bidirectional_attention", False)
        settings.require("attn_logit_softcapping", None)
        fields = super()._read_fields(settings)
        layers, period = fields["layers"], settings.size("sliding_window_pattern", PERIOD)
        # Newer files have RoPE's parameters by layer type. Older ones have keys at the top level.
        full = settings.number("rope_theta", 1e6), settings.get("rope_scaling", dict, {})
        sliding: Any = settings.number("rope_local_base_freq", 1e4), {}
        usual = {"full_attention": full, "sliding_attention": sliding}
        rope, local_rope = read_ropes(settings, fields["head_size"], usual)
        return fields | {
            "rope": rope,
            "local_rope": local_rope,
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
