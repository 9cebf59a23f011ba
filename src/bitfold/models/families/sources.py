"""What cross-attention reads: one layer's keys and values of an encoder-decoder's source."""

from typing import Any, NamedTuple

import jax

from bitfold.models.families.building_blocks import full_attention
from bitfold.models.families.kv_cache import KvCache, attend


class WholeSource(NamedTuple):
    """The sources of whole sequences, one for each."""

    keys: jax.Array  # [B, S, heads, H], like the values.
    values: jax.Array
    mask: jax.Array | None  # bool [B, S], false on padding.
    bias: jax.Array | None = None  # [1, heads, T, S], for the scores.

    def attend(self, q: jax.Array, scale: float | None = None) -> jax.Array:
        """Returns `[B, T, heads * H]` for queries `[B, T, heads, H]`."""
        mask = None if self.mask is None else self.mask[:, None, None]
        y = full_attention(q, self.keys, self.values, self.bias, mask, scale)
        return y.reshape(*q.shape[:2], -1)


class PagedSource(NamedTuple):
    """The sources of an engine's sequences. Each query stands at the last position of its own."""

    cache: KvCache
    last: Any  # int32 [B, T]

    def attend(self, q: jax.Array, scale: float | None = None) -> jax.Array:
        return attend(q, None, None, self.cache, self.last, scale=scale)[0]


Source = WholeSource | PagedSource
