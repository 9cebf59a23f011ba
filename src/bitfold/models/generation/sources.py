"""The sources of an encoder-decoder's sequences. Each slot has its own pages for their keys."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.layout import ceil_div, next_power_of_two
from bitfold.models import network
from bitfold.models.families.building_blocks import Params, positions_of
from bitfold.models.families.kv_cache import KvCache, attend
from bitfold.models.families.protocol import EncoderDecoderFamily
from bitfold.models.families.sources import PagedSource
from bitfold.ops.backends.pages import PAGE, Placement, page_shapes


class Sources(NamedTuple):
    caches: list[KvCache]  # Of each layer's cross-attention.
    lengths: Any  # int32 [slots]: the positions of each source.

    @classmethod
    def shapes(cls, config: EncoderDecoderFamily, dtype: str, slots: int, positions: int) -> Self:
        count = slots * ceil_div(positions, PAGE)
        caches = [KvCache(page_shapes(count, *config.source_heads, dtype), 0)] * config.layers
        return cls(caches, jax.ShapeDtypeStruct((slots,), np.int32))

    def as_read_by(self, slots: jax.Array) -> list[PagedSource]:
        """Returns each layer's source, for tokens of these slots `[rows, width]`."""
        last = self.lengths[slots] - 1
        return [PagedSource(cache, last) for cache in self._placed(slots, 0)]

    def with_source(
        self, config: EncoderDecoderFamily, params: Params, source: Any, length: Any, slot: Any
    ) -> Self:
        """Encodes a `padded` source `[1, ...]` of `length` positions into a slot."""

        def store(params: Params, own: Self, source: Any, length: Any, slot: Any) -> Any:
            positions = positions_of(source[:, :: config.source_stride])
            mask = positions < length
            caches = own._placed(jnp.where(mask, slot, -1), length)
            found = network.source_keys(config, params, source, None if source.ndim > 2 else mask)
            # Paged attention is what writes pages. Over a window of 1 it does little else.
            return [
                attend(k, k, v, cache, positions, window=1)[1]
                for (k, v), cache in zip(found, caches, strict=True)
            ]

        written = network.run(store, params, self, source, length, slot)
        caches = [dataclasses.replace(cache, placement=None) for cache in written]
        return type(self)(caches, self.lengths.at[slot].set(length))

    def _placed(self, slots: jax.Array, prompt_length: Any) -> list[KvCache]:
        table = jnp.arange(len(self.caches[0].pages.data), dtype=jnp.int32)
        prompt_lengths = jnp.full_like(self.lengths, prompt_length)
        placement = Placement(table.reshape(len(self.lengths), -1), slots.ravel(), prompt_lengths)
        return [dataclasses.replace(cache, placement=placement) for cache in self.caches]


def padded(config: EncoderDecoderFamily, source: np.ndarray) -> np.ndarray:
    """Returns a source as a batch of one, in one of few shapes."""
    if config.source_features:
        return source[None]
    return np.pad(source, (0, padded_length(config, len(source)) - len(source)))[None]


def padded_length(config: EncoderDecoderFamily, positions: int) -> int:
    return min(max(next_power_of_two(positions), PAGE), config.source_context)
