"""Phi-3 (Abdin et al., 2024) and Phi-4: Llama with each sublayer's input projections joined."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import ACTIVATIONS, Params, Shapes, linear
from bitfold.models.families.capabilities import GgufHeader
from bitfold.models.families.llama_base import ATTENTION, MLP, read_window
from bitfold.models.families.llama_like import LlamaLike, read_divisors
from bitfold.models.families.protocol import Sublayer
from bitfold.models.metadata.settings import Settings

_QKV, _GATE_UP = "self_attn.qkv_proj", "mlp.gate_up_proj"
_DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}
_FACTORS = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("short", "long")}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phi3(LlamaLike):
    sublayers = Sublayer((_QKV,), ATTENTION.output), Sublayer((_GATE_UP,), MLP.output)
    keeps_tokenizer_file = True
    defaults = _DEFAULTS
    rope_may_be_partial = True
    gguf_architecture = "phi3"
    gguf_interleaves_heads = False
    gguf_holds_windows = gguf_holds_long_rope = True

    @classmethod
    def _read_fields(cls, settings: Settings) -> dict[str, Any]:
        settings.require("lm_head_bias", False)
        settings.ignore("auto_map full_attn_mod interpolate_factor")
        return super()._read_fields(_with_current_names(settings))

    @staticmethod
    def _read_windows(settings: Settings, layers: int) -> tuple[int | None, ...]:
        return (read_window(settings),) * layers

    @staticmethod
    def _read_biases(settings: Settings) -> tuple[str, ...]:
        return ()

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

    def gguf_obstacle(self) -> str | None:
        if self.heads * self.head_size != self.hidden_size:
            return "a head_dim of its own: llama.cpp derives it from the hidden size"
        if self.rope.kind not in ("default", "longrope"):
            return f"{self.rope.kind} RoPE: the export holds default and longrope"
        return self._gguf_obstacle(*self.gguf_activations)

    def gguf_changes(self) -> list[str]:
        changes = super().gguf_changes()
        if (window := self.windows[0]) and window < self.context:
            changes += [f"llama.cpp ignores its sliding window, and differs past {window} tokens"]
        return changes

    def to_gguf(self) -> GgufHeader:
        return super().to_gguf() | {
            "attention.sliding_window": self.windows[0] or 0,
            "rope.scaling.original_context_length": self.rope.context or self.context,
            "rope.scaling.attn_factor": self.rope.amplitude,
        }

    def gguf_extra_tensors(self) -> dict[str, np.ndarray]:
        if self.rope.kind != "longrope":
            return {}
        short = self.rope.divisors
        factors = np.array([short, self.rope.long_divisors or short], np.float32)
        return dict(zip(_FACTORS.values(), factors, strict=True))

    @classmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        values = super().from_gguf(header, tensors)
        rope, context = values["rope_parameters"], values["max_position_embeddings"]
        if tensors.keys() & _FACTORS.values():
            if rope["rope_type"] != "default":
                raise InputError("It has LongRoPE beside other scaling, which is not supported.")
            pairs = header.size("rope.dimension_count", values["head_dim"]) // 2
            rope |= {key: read_divisors(tensors, name, pairs) for key, name in _FACTORS.items()}
            rope["rope_type"] = "longrope"
            rope["attention_factor"] = header.number("rope.scaling.attn_factor", 1)
        original = header.size("rope.scaling.original_context_length", context)
        return values | {
            "original_max_position_embeddings": original,
            "sliding_window": header.get("attention.sliding_window", int, 0) or None,
        }


def _with_current_names(settings: Settings) -> Settings:
    """The first checkpoints call LongRoPE "su" or "yarn"."""
    scaling = settings.get("rope_scaling", dict, {})
    if scaling.get("rope_type", scaling.get("type")) not in ("su", "yarn"):
        return settings
    renamed = {"rope_scaling": scaling | {"rope_type": "longrope"}}
    return dataclasses.replace(settings, values=settings.values | renamed)
