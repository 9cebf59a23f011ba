"""What the built-in decoders share: layers of causal attention and an MLP, with a KV cache."""

import dataclasses
from collections.abc import Hashable

import jax

from bitfold.models.families.kv_cache import HeadNorms, KvCache, attend, empty_kv_cache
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
        norms: HeadNorms | None = None,
    ) -> tuple[jax.Array, KvCache | None]:
        (q, k, v), scale, window = qkv, self.attention_scales[index], self.windows[index]
        ids, mask = positions.ids, positions.mask
        return attend(
            q,
            k,
            v,
            cache,
            ids,
            scale=scale,
            window=window,
            mask=mask,
            sinks=sinks,
            rotation=positions.shared,
            norms=norms,
        )
