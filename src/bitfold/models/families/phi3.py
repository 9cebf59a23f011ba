"""Phi-3 (Abdin et al., 2024) and Phi-4: Llama with each sublayer's input projections joined."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes, linear
from bitfold.models.families.llama_base import ATTENTION, MLP, LlamaBase, read_sizes, read_window
from bitfold.models.families.protocol import Sublayer
from bitfold.models.families.rope import Rope
from bitfold.models.metadata.settings import Settings

_QKV, _GATE_UP = "self_attn.qkv_proj", "mlp.gate_up_proj"
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phi3(LlamaBase):
    sublayers = Sublayer((_QKV,), ATTENTION.output), Sublayer((_GATE_UP,), MLP.output)
    keeps_tokenizer_file = True

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings = settings.with_defaults(_DEFAULTS)
        settings.require("lm_head_bias", False)
        settings.ignore("auto_map full_attn_mod interpolate_factor")
        sizes = read_sizes(settings)
        return cls(
            **sizes,
            activation=settings.choice("hidden_act", ACTIVATIONS, "silu"),
            tied=settings.get("tie_word_embeddings", bool, False),
            windows=(read_window(settings),) * sizes["layers"],
            rope=Rope.read(_with_current_names(settings), sizes["head_size"], may_be_partial=True),
            attention_scales=(sizes["head_size"] ** -0.5,) * sizes["layers"],
        )

    def _qkv_shapes(self) -> Shapes:
        return {_QKV: (self.hidden_size, (self.heads + 2 * self.kv_heads) * self.head_size)}

    def _mlp_shapes(self, index: int) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        return self._linear_shapes({_GATE_UP: (hidden, 2 * inner), MLP.output: (inner, hidden)})

    def _qkv(self, params: Params, h: jax.Array) -> Sequence[jax.Array]:
        ends = [heads * self.head_size for heads in (self.heads, self.heads + self.kv_heads)]
        return jnp.split(linear(params, _QKV, h), ends, axis=-1)

    def _mlp(self, params: Params, h: jax.Array, name: str = "mlp") -> jax.Array:
        gate, up = jnp.split(linear(params, _GATE_UP, h), 2, axis=-1)
        return ACTIVATIONS[self.activation](gate) * up


def _with_current_names(settings: Settings) -> Settings:
    """The first checkpoints call LongRoPE "su" or "yarn"."""
    scaling = settings.get("rope_scaling", dict, {})
    if scaling.get("rope_type", scaling.get("type")) not in ("su", "yarn"):
        return settings
    renamed = {"rope_scaling": scaling | {"rope_type": "longrope"}}
    return dataclasses.replace(settings, values=settings.values | renamed)
