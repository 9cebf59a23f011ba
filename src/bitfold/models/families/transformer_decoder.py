"""What the built-in decoders share: layers of causal attention and an MLP, with a KV cache."""

import dataclasses
from collections.abc import Hashable
from typing import ClassVar

import jax

from bitfold.models.families.building_blocks import Shapes
from bitfold.models.families.capabilities import GgufHeader
from bitfold.models.families.kv_cache import KvCache, attend, empty_kv_cache
from bitfold.models.families.protocol import DecoderFamily, Positions


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerDecoder(DecoderFamily):
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    activation: str
    windows: tuple[int | None, ...]  # For each layer, how many keys a query sees. None is all.
    attention_scales: tuple[float, ...]  # For each layer.
    gguf_holds_attention_scale: ClassVar[bool] = False

    def initial_state(self, index: int, capacity: int, dtype: str) -> KvCache:
        capacity = min(capacity, self.windows[index] or capacity)
        return empty_kv_cache(capacity, self.kv_heads, self.head_size, dtype)

    def layer_kind(self, index: int) -> Hashable:
        return self.windows[index], self.attention_scales[index]

    def _attend(
        self,
        index: int,
        qkv: list[jax.Array],
        cache: KvCache | None,
        positions: Positions,
        sinks: jax.Array | None = None,
    ) -> tuple[jax.Array, KvCache | None]:
        (q, k, v), scale, window = qkv, self.attention_scales[index], self.windows[index]
        ids, mask = positions.ids, positions.mask
        return attend(q, k, v, cache, ids, scale=scale, window=window, mask=mask, sinks=sinks)

    def _for_each_layer(self, block: Shapes) -> Shapes:
        layers = (f"{self.layers_name}.{index}." for index in range(self.layers))
        return {layer + name: shape for layer in layers for name, shape in block.items()}

    def _gguf_obstacle(self, *activations: str) -> str | None:
        if self.activation not in activations:
            return f"the activation {self.activation}: llama.cpp always uses {activations[0]}"
        if not self.gguf_holds_attention_scale and set(self.attention_scales) != {
            self.head_size**-0.5
        }:
            return "its scaling of attention: llama.cpp has no setting for it"
        return None

    def _gguf_sizes(self) -> GgufHeader:
        return {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.intermediate_size,
            "attention.head_count": self.heads,
        }
