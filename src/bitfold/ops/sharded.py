"""Runs products and lookups on each device's part of a packed weight."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from bitfold._compat.partitioning import Splits, partitioned
from bitfold.formats.layout import BLOCK
from bitfold.formats.qarray import QArray
from bitfold.formats.shards import depth_units, leaf_specs
from bitfold.meshes import Axes
from bitfold.ops.activations import round_activations
from bitfold.ops.spans import Span, Spans, flat_columns, in_stored_basis

Multiply = Callable[..., list[jax.Array]]
_ENTRY = "entry"


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sharding labels of a weight's dimensions, and its global sizes."""

    stack: tuple[str, ...]
    columns: str
    depth: str
    shape: tuple[int, ...]  # Flat indices unravel to this: the stack, then the pitch.
    whole_depth: int

    @staticmethod
    def of(w: QArray, index: int, along: int | None) -> "Layout":
        stack = (_ENTRY if a == along else f"stack{index}_{a}" for a in range(len(w.stack)))
        labels = tuple(stack), f"columns{index}", f"depth{index}"
        return Layout(*labels, (*w.stack, w.pitch), w.depth)

    def specs(self, w: QArray) -> Any:
        return leaf_specs(w, self.stack, self.columns, self.depth)

    def local(self, w: QArray, splits: Splits) -> QArray:
        """Makes this device's leaves a stack of plain matrices."""
        held = w.codes.shape[-2] // w.format.bits * BLOCK
        depth = held if splits[self.depth] else self.whole_depth
        return dataclasses.replace(w, _dims=(w.pitch, depth), _axes=(1,))

    def local_span(self, span: Span, splits: Splits) -> Span | None:
        """Returns this device's columns of a span, unless their products need other devices."""
        labels = *self.stack, self.depth, *([] if span.whole else [self.columns])
        if any(splits[label] for label in labels):
            return None
        w, (matrix, column) = self.local(span.weight, splits), divmod(span.first, self.shape[-1])
        count = w.pitch if span.whole else span.count
        return span.replace(weight=w, first=matrix * w.pitch + column, count=count)

    def locate(self, ids: jax.Array, w: QArray, splits: Splits) -> tuple[jax.Array, jax.Array]:
        """Returns the local indices of global flat `ids`, and whether this device holds each."""
        places, held = jnp.zeros_like(ids), jnp.ones(ids.shape, bool)
        coordinates = jnp.unravel_index(ids, self.shape)
        parts = zip((*self.stack, self.columns), coordinates, (*w.stack, w.pitch), strict=True)
        for label, coordinate, size in parts:
            places = places * size + coordinate % size
            held &= coordinate // size == shard_index(splits[label])
        return places, held

    def owners(self, splits: Splits, *, by_column: bool) -> Axes:
        """The mesh axes along which only one device has a result, the others having zeros."""
        labels = [label for label in self.stack if label != _ENTRY] + [self.columns] * by_column
        return tuple(itertools.chain(*(splits[label] for label in labels)))


def multiply(
    kernel: Multiply, mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    """As `kernel`. Whole matrices give results that are split as their columns are."""
    is_paired = sizes is None and all(span.along is not None for span in spans)
    layouts = [Layout.of(s.weight, i, s.along if is_paired else None) for i, s in enumerate(spans)]
    # Several weights may split their depths in different ways.
    depth = layouts[0].depth if len(spans) == 1 else None
    rows = (_ENTRY, "row") if sizes is None else (None, None)

    def labels() -> tuple[Any, Any]:
        pairs, each = list(zip(spans, layouts, strict=True)), PartitionSpec(rows[0])
        weights = [layout.specs(span.weight) for span, layout in pairs]
        results = [PartitionSpec(*rows, own.columns if s.whole else None) for s, own in pairs]
        runs = None if sizes is None else each
        return (weights, PartitionSpec(*rows, depth), runs, [each] * len(spans)), results

    def join(weights: Sequence[QArray], firsts: Sequence[jax.Array]) -> Spans:
        return tuple(map(Span, weights, firsts, counts, wholes, itertools.repeat(None), dtypes))

    def on_one(weights: Any, x: jax.Array, sizes: jax.Array | None, firsts: Any) -> list[jax.Array]:
        return kernel(mode, x, sizes, join(weights, firsts))

    def on_shard(splits: Splits, weights: Any, x: jax.Array, sizes: Any, firsts: Any) -> Any:
        given = join(weights, firsts)
        local = tuple(own.local_span(s, splits) for own, s in zip(layouts, given, strict=True))
        if all(local):
            return kernel(mode, x, sizes, local)
        run = functools.partial(multiply_shard, kernel, mode, splits, x, sizes)
        return list(map(run, given, layouts))

    wholes, dtypes = [span.whole for span in spans], [span.dtype for span in spans]
    counts = [span.weight.pitch if span.whole else span.count for span in spans]
    operands = [s.weight for s in spans], x, sizes, [s.starts() for s in spans]
    units = {own.depth: depth_units(s.weight) for s, own in zip(spans, layouts, strict=True)}
    units |= {own.columns: s.weight.codes.shape[-3] for s, own in zip(spans, layouts, strict=True)}
    ys = partitioned(on_one, operands, labels, on_shard=on_shard, weights=1, units=units)
    return [y[..., : span.count] for y, span in zip(ys, spans, strict=True)]


def multiply_shard(
    kernel: Multiply,
    mode: str,
    splits: Splits,
    x: jax.Array,
    sizes: jax.Array | None,
    span: Span,
    layout: Layout,
) -> jax.Array:
    """Returns this device's part of a product, given its part of the span's weight."""
    w, summed = layout.local(span.weight, splits), splits[layout.depth]
    owners = layout.owners(splits, by_column=not span.whole)
    if x.shape[2] > w.depth:
        x = lax.dynamic_slice_in_dim(x, shard_index(summed) * w.depth, w.depth, axis=2)
    offsets = jnp.arange(span.count, dtype=jnp.int32)
    if span.whole:
        offsets = (shard_index(splits[layout.columns]) * w.pitch + offsets)[:1]
    places, held = layout.locate(span.first[:, None] + offsets[None], w, splits)

    # The columns of a span that one device holds are also adjacent in its shard.
    reach = w.pitch if span.whole or w.gains is not None else flat_columns(w)
    count = min(span.count, reach)
    first = places.min(1, where=held, initial=flat_columns(w) - 1)
    local = Span(w, jnp.minimum(first, (first // reach + 1) * reach - count), count)
    if mode == "int8/row" and summed:  # The row has one scale, however it is split.
        codes, steps = round_activations(in_stored_basis(x, sizes, local), mode, summed)
        bare = local.without_channel_scales()
        y = kernel("fixed", codes, sizes, (bare,))[0] * steps[..., :1]
    else:
        (y,) = kernel(mode, x, sizes, (local if summed else local.replace(dtype=span.dtype),))

    def by_row(each: jax.Array) -> jax.Array:
        return local.spread(each, sizes, x.shape[1])

    if owners and not span.whole:
        y = jnp.take_along_axis(y, by_row(places - local.first[:, None]), axis=2, mode="clip")
    y = lax.psum(jnp.where(by_row(held), y, 0) if owners else y, owners + summed)
    return y.astype(span.dtype)


def take(
    kernel: Callable[[QArray, jax.Array], jax.Array],
    w: QArray,
    ids: jax.Array,
    whole: bool = False,
    along: int | None = None,
) -> jax.Array:
    """As `kernel`. `whole` and `along` are as in a `Span`, of `ids` `[entries, spread columns]`."""
    layout, total = Layout.of(w, 0, along), flat_columns(w)
    dims = [f"id{dim}" for dim in range(ids.ndim)]
    if whole:
        dims[1] = layout.columns
    if along is not None:
        dims[0] = _ENTRY

    def labels() -> tuple[Any, Any]:
        return (layout.specs(w), PartitionSpec(*dims)), PartitionSpec(*dims, layout.depth)

    def on_shard(splits: Splits, w: QArray, ids: jax.Array) -> jax.Array:
        w = layout.local(w, splits)
        places, held = layout.locate(ids, w, splits)
        columns = kernel(w, jnp.where(held & (ids >= 0) & (ids < total), places, -1))
        return lax.psum(columns, layout.owners(splits, by_column=not whole))

    units = {layout.depth: depth_units(w)}
    return partitioned(kernel, (w, ids), labels, on_shard=on_shard, weights=1, units=units)


def shard_index(axes: Axes) -> Any:
    return lax.axis_index(axes) if axes else 0
