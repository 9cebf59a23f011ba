"""Addresses the columns of a QArray, across its whole stack, by flat index."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.arrays import Arrays
from bitfold.formats.channels import activations_in_stored_basis
from bitfold.formats.layout import TILE, from_words
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray, arrays_of, levels_and_scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """For each entry of `first`, `count` adjacent columns of `weight` from that flat index.

    As in `dynamic_slice`, a span that would overhang the weight is moved back inside it. It
    uses the channel scales of its first column, so with channel scales it must stay in one matrix.

    Two optional hints save communication if the weight is sharded: `whole`, that each entry is
    a whole matrix, and `along`, that entry `i` lies at index `i` of that axis of the stack.

    A product by the span is summed in float32, and returned in `dtype`.
    """

    weight: QArray
    first: jax.Array  # int32 [batch]
    count: int = dataclasses.field(metadata={"static": True})
    whole: bool = dataclasses.field(default=False, metadata={"static": True})
    along: int | None = dataclasses.field(default=None, metadata={"static": True})
    dtype: np.dtype = dataclasses.field(default=np.dtype(np.float32), metadata={"static": True})

    def replace(self, **changes: Any) -> "Span":
        return dataclasses.replace(self, **changes)

    def without_channel_scales(self) -> "Span":
        plain = dataclasses.replace(self.weight.format, channels="plain")
        return self.replace(weight=dataclasses.replace(self.weight, gains=None, format=plain))

    @property
    def starts_at_zero(self) -> bool:
        """Whether that is known without reading `first`."""
        return self.whole and not self.weight.stack

    def starts(self) -> jax.Array:
        return jnp.clip(self.first, 0, flat_columns(self.weight) - self.count)

    def for_rows(self, leaf: jax.Array, sizes: jax.Array | None, rows: int) -> jax.Array:
        """Picks each entry's matrix from a leaf `[*stack, 1, n]`, and `spread`s the result."""
        return self.spread(of_matrix(leaf, self.starts() // self.weight.pitch), sizes, rows)

    @staticmethod
    def spread(own: jax.Array, sizes: jax.Array | None, rows: int) -> jax.Array:
        """Turns `[batch, n]` into `[batch, 1, n]`, or over runs into `[1, rows, n]`."""
        if sizes is None:
            return own[:, None]
        return jnp.repeat(own, jnp.clip(sizes, 0, rows), axis=0, total_repeat_length=rows)[None]


Spans = tuple[Span, ...]


def flat_columns(w: QArray) -> int:
    """Returns how many flat indices there are, the padding of each matrix included."""
    return math.prod(w.stack) * w.pitch


def in_stored_basis(x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    """Scales and rotates `x`, in float32, for the span's columns `without_channel_scales`."""
    w = span.weight
    channel_scales = None if w.gains is None else span.for_rows(w.gains, sizes, x.shape[1])
    return activations_in_stored_basis(x.astype(jnp.float32), channel_scales, w.format)


def decode_columns(w: QArray, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the levels and scales, each `[*ids.shape, depth]`, of the columns at `ids`."""

    def column_of(leaf: jax.Array, back: int = 0) -> jax.Array:
        return jax.lax.collapse(jnp.asarray(leaf), 0, -2)[ids // TILE, :, (ids - back) % TILE]

    def codes_of(back: int) -> jax.Array:
        return from_words(column_of(w.codes, back), w.format.bits, w.depth)

    arrays: Arrays = {n: column_of(leaf) for n, leaf in arrays_of(w, per_column=True).items()}
    for name, leaf in arrays_of(w, per_column=False).items():
        arrays[name] = of_matrix(leaf, ids // w.pitch)
    earlier = [codes_of(1), codes_of(2)] if LEVEL_SETS[w.format.grid].is_trellis else []
    return levels_and_scales(arrays | {"codes": codes_of(0)}, w.format, earlier)


def of_matrix(leaf: jax.Array, matrices: jax.Array) -> jax.Array:
    """Returns the rows of a leaf `[*stack, 1, n]` for these matrices of the stack."""
    return jnp.reshape(leaf, (-1, leaf.shape[-1]))[matrices]


def dot_columns(x: jax.Array, columns: jax.Array, sizes: jax.Array | None) -> jax.Array:
    """As `span_matmul`, or with `sizes` as `ragged_matmul`, by float `[batch, count, depth]`."""
    if sizes is None:
        return jnp.einsum("bmk,bnk->bmn", x, columns, precision="highest")
    runs = jnp.clip(sizes, 0, x.shape[1])
    return jax.lax.ragged_dot(x[0], columns.mT, runs, precision=jax.lax.Precision.HIGHEST)[None]
