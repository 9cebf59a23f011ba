"""Phi-3 (Abdin et al., 2024) and Phi-4: Llama with each sublayer's input projections joined."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import Params, Shapes, linear
from bitfold.models.families.llama_like import ATTENTION, MLP, LlamaLike, read_window
from bitfold.models.families.protocol import Sublayer
from bitfold.models.metadata.settings import Settings

_QKV, _GATE_UP = "self_attn.qkv_proj", "mlp.gate_up_proj"
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


class Phi3(LlamaLike):
    sublayers = Sublayer((_QKV,), ATTENTION.output), Sublayer((_GATE_UP,), MLP.output)
    keeps_tokenizer_file = True
    defaults = _DEFAULTS
    bias_keys: ClassVar = {}
    rope_may_be_partial = True

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("lm_head_bias", False)
        settings.ignore("auto_map full_attn_mod interpolate_factor")
        fields = super()._read_fields(_with_current_names(settings))
        return fields | {"windows": (read_window(settings),) * fields["layers"]}

    def _qkv_shapes(self) -> Shapes:
        return {_QKV: (self.hidden_size, (self.heads + 2 * self.kv_heads) * self.head_size)}

    def _mlp_shapes(self, index: int) -> Shapes:
        hidden, inner = self.hidden_size, self.intermediate_size
        return self._linear_shapes({_GATE_UP: (hidden, 2 * inner), MLP.output: (inner, hidden)})

    def _qkv(self, params: Params, h: jax.Array) -> Sequence[jax.Array]:
        ends = [heads * self.head_size for heads in (self.heads, self.heads + self.kv_heads)]
        return jnp.split(linear(params, _QKV, h), ends, axis=-1)

    def _mlp(self, params: Params, h: jax.Array, name: str = "mlp") -> jax.Array:
        return self._gating(linear(params, _GATE_UP, h))


def _with_current_names(settings: Settings) -> Settings:
    """The first checkpoints call LongRoPE "su" or "yarn"."""
    scaling = settings.get("rope_scaling", dict, {})
    if scaling.get("rope_type", scaling.get("type")) not in ("su", "yarn"):
        return settings
    renamed = {"rope_scaling": scaling | {"rope_type": "longrope"}}
    return dataclasses.replace(settings, values=settings.values | renamed)
