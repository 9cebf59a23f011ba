"""Addresses the columns of a QArray, across its whole stack, by flat index."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from bitfold.formats import TILE, QArray
from bitfold.formats.layout import from_words
from bitfold.formats.qarray import levels_and_scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """For each entry of `first`, `count` adjacent columns of `weight` from that flat index.

    As in `dynamic_slice`, a span that would overhang the weight is moved back inside it. It
    takes the gains of its first column, so if there are any, it must keep to one matrix.
    """

    weight: QArray
    first: jax.Array  # int32 [batch]
    count: int = dataclasses.field(metadata={"static": True})

    def starts(self) -> jax.Array:
        return jnp.clip(self.first, 0, flat_columns(self.weight) - self.count)

    def for_rows(self, leaf: jax.Array, sizes: jax.Array | None, rows: int) -> jax.Array:
        """Spreads a leaf `[*stack, 1, n]` as `[batch, 1, n]`, or over runs as `[1, rows, n]`."""
        own = jnp.reshape(leaf, (-1, leaf.shape[-1]))[self.starts() // self.weight.pitch]
        if sizes is None:
            return own[:, None]
        return jnp.repeat(own, jnp.clip(sizes, 0, rows), axis=0, total_repeat_length=rows)[None]

    def decode(self) -> tuple[jax.Array, jax.Array]:
        """Returns the levels and scales of the columns, each `[batch, count, depth]`."""
        offsets = jnp.arange(self.count, dtype=jnp.int32)
        return decode_columns(self.weight, self.starts()[:, None] + offsets[None])


def flat_columns(w: QArray) -> int:
    """Returns how many flat indices there are, the padding of each matrix included."""
    return math.prod(w.stack) * w.pitch


def decode_columns(w: QArray, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the levels and scales, each `[*ids.shape, depth]`, of the columns at `ids`."""
    words, scales, zeros = jax.tree.map(
        lambda leaf: jax.lax.collapse(jnp.asarray(leaf), 0, -2)[ids // TILE, :, ids % TILE],
        (w.codes, w.scales, w.zeros),
    )
    parts = from_words(words, w.format.bits, w.depth), scales, zeros
    return levels_and_scales(parts, w.format, _of_matrix(w.matrix_scale, ids // w.pitch))


def gains_of(w: QArray, ids: jax.Array) -> jax.Array | None:
    """Returns the gains `[*ids.shape, depth]` of the columns at `ids`, if the weight has any."""
    return _of_matrix(w.gains, ids // w.pitch)


def _of_matrix(leaf: jax.Array | None, matrices: jax.Array) -> jax.Array | None:
    """Returns the rows of a leaf `[*stack, 1, n]` for these matrices of the stack."""
    return None if leaf is None else jnp.reshape(leaf, (-1, leaf.shape[-1]))[matrices]
