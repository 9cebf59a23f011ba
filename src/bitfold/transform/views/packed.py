"""Reading and multiplying views of a `QArray`, in terms of the ops on its columns."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from bitfold.formats.layout import TILE
from bitfold.formats.qarray import QArray, column_axes
from bitfold.formats.tiers import Tiered
from bitfold.ops.backends.dispatch import activation_mode
from bitfold.ops.lookup import take_columns
from bitfold.ops.matmul import ragged_matmul, span_matmul
from bitfold.ops.spans import Span
from bitfold.transform.hooks.hooked import Hooked, Packed, without_hooks
from bitfold.transform.hooks.low_rank import LowRank
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.hooks.training import TrainingWeight
from bitfold.transform.views.uses import product_use
from bitfold.transform.views.view import PICKS, Dim, Piece, View, length, simplify


def read(weight: Packed, view: View) -> jax.Array:
    """The view's values. Only the columns that it covers are unpacked."""
    is_whole = view.same_as(View.whole(view.source, weight).replace(dtype=view.dtype))
    if is_whole and not isinstance(weight, Observed):  # Calibration sees columns being read.
        return weight.dequantize(view.dtype)
    pieces = [piece for dim in view.dims for piece in dim]
    ids = jnp.asarray(view.locate(pieces, _column_strides(weight)))
    columns = take_columns(without_hooks(weight), ids)
    if isinstance(weight, Hooked):
        columns = weight.after_lookup(columns, ids)
    values = _take_last(columns, view.locate(pieces, _depth_strides(weight)))
    if view.in_range is not None and view.fill is not None:
        values = jnp.where(view.spread(view.in_range, pieces), values, view.fill)
    values = jnp.broadcast_to(values, [piece.size for piece in pieces])
    return values.reshape(view.shape).astype(view.dtype)


def multiply(
    x: jax.Array, factors: Sequence[tuple[Packed, View]], dtype: DTypeLike
) -> list[jax.Array]:
    """Multiplies `x` `[B, M, K]` by each `[B, K, N]` view, in as few kernel calls as possible."""
    results: dict[int, jax.Array] = {}
    calls: dict[Hashable, dict[int, KernelCall]] = collections.defaultdict(dict)
    for index, (weight, view) in enumerate(factors):
        if product_use("matmul", view).miss(weight.axes):
            results[index] = jnp.matmul(x.astype(np.float32), read(weight, _as_float32(view)))
        else:
            product = KernelCall.plan(weight, view)
            # Other hooks may change the activation, which a call's products share.
            can_share = isinstance(weight, QArray | LowRank)
            calls[product.feed_key if can_share else index][index] = product
    for products in calls.values():
        first, *_ = products.values()
        fed, spans = first.feed(x), [product.span for product in products.values()]
        if any(isinstance(product.weight, Hooked) for product in products.values()):
            sums = _with_hooks([product.weight for product in products.values()], fed, spans, None)
        else:
            sums = span_matmul(fed, *(span.replace(dtype=np.dtype(dtype)) for span in spans))
        for (index, product), y in zip(products.items(), sums, strict=True):
            results[index] = product.finish(x, y)
    return [results[index] for index in range(len(factors))]


def multiply_ragged(x: jax.Array, weight: Packed, view: View, sizes: jax.Array) -> jax.Array:
    """Multiplies runs of `sizes[g]` rows of `x` `[M, K]` by matrix `g` of a `[G, K, N]` view."""
    if not product_use("experts", view).miss(weight.axes):
        product = KernelCall.plan(weight, view)
        if not product.outer:
            (y,) = _with_hooks([weight], product.feed(x[None]), [product.span], sizes)
            return product.finish(x[None], y)[0]
    return lax.ragged_dot(x.astype(np.float32), read(weight, _as_float32(view)), sizes)


def direct_product(weight: object, view: View) -> "KernelCall | None":
    """Plans the product with a `[1, K, N]` view, if `fused.matmul` gives it just as it is."""
    if not isinstance(weight, QArray) or isinstance(weight, Tiered):
        return None
    if view.dims[0] or view.in_range is not None or product_use("matmul", view).miss(weight.axes):
        return None
    call = KernelCall.plan(lax.stop_gradient(weight), view)
    is_direct = call.inner == tuple(range(len(view.dims[2]))) and call.count == view.shape[2]
    return call if is_direct else None


def span_in_order(weight: object, view: View) -> Span | None:
    """As `direct_product`, if the activation needs no rearranging either."""
    call = direct_product(weight, view)
    return call.span if call and call.is_in_order else None


def rounded_input(x: jax.Array, weight: TrainingWeight, view: View) -> jax.Array | None:
    """Rounds `x` as a product with the view does. None if its matrices' activation steps differ."""
    if product_use("matmul", view).miss(weight.axes):
        return x
    span = KernelCall.plan(weight, view).span
    if len(span.first) > 1:
        return None
    return weight.rounded_input(x.reshape(1, 1, -1), span, None).reshape(x.shape).astype(x.dtype)


def _with_hooks(
    weights: Sequence[Packed], x: jax.Array, spans: Sequence[Span], sizes: jax.Array | None
) -> list[jax.Array]:
    x = weights[0].before_product(x, spans[0], sizes) if isinstance(weights[0], Hooked) else x
    ys = span_matmul(x, *spans) if sizes is None else [ragged_matmul(x[0], spans[0], sizes)[None]]
    return [
        weight.after_product(y, x, span, sizes) if isinstance(weight, Hooked) else y
        for weight, span, y in zip(weights, spans, ys, strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class KernelCall:
    """How a `[B, K, N]` view maps onto a kernel call.

    The weight stays as it is stored. The activation is moved into its order, and padded with zeros
    where the view skips some of the depth. Of the pieces of N, the `inner` ones lie within a window
    of adjacent columns, and the `outer` ones repeat the activation along the batch.
    """

    weight: Packed
    view: View
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    count: int

    @staticmethod
    def plan(weight: Packed, view: View) -> "KernelCall":
        strides = _column_strides(weight)
        # Matrices with their own channel scales, input steps, tiers or hooks cannot share a window.
        is_plain = type(weight) is QArray and weight.gains is None and weight.input_grid is None
        apart = range(PICKS, 0 if is_plain else len(weight.stack))
        steps = {
            place: piece.stride * strides[piece.axis]
            for place, piece in enumerate(view.dims[2])
            if piece.stride > 0 and piece.axis not in apart
        }
        inner: tuple[int, ...] = ()
        count = 1
        for place in sorted(steps, key=steps.__getitem__):
            if steps[place] - count >= TILE:  # Smaller gaps cost less to compute than to skip.
                break
            inner, count = (place, *inner), count + steps[place] * (view.dims[2][place].size - 1)
        outer = tuple(place for place in range(len(view.dims[2])) if place not in inner)
        return KernelCall(weight, view, outer, inner, count)

    @property
    def is_in_order(self) -> bool:
        """Whether the kernel takes the activation as it is."""
        return self._depth == simplify([Piece(0, 1, self.weight.depth)])

    @functools.cached_property
    def span(self) -> Span:
        pieces = self.view.dims[0] + self._columns(self.outer)
        first = self.view.locate(pieces, _column_strides(self.weight))
        library = np if isinstance(first, np.ndarray | np.generic) else jnp
        first = library.broadcast_to(first, [piece.size for piece in pieces]).ravel()
        w, along = without_hooks(self.weight), None
        match pieces:
            case [Piece(axis, 1, size)] if 0 <= axis < len(w.stack) and size == w.stack[axis]:
                along = axis
        is_whole = self.count == length(self._columns(self.inner)) == w.columns
        is_whole &= all(piece.axis >= len(w.stack) for piece in self._columns(self.inner))
        return Span(w, jnp.asarray(first), self.count, is_whole, along)

    @functools.cached_property
    def feed_key(self) -> Hashable:
        """Products with equal keys can share one activation, and so one kernel call."""
        weight, view = self.weight, self.view
        starts = [(view.starts[axis], id(view.shifts[axis])) for axis in weight.axes]
        strides = _depth_strides(weight).values()
        repeats = length(self._columns(self.outer))
        mode = activation_mode(weight.format)
        return (weight.depth, mode, repeats, self._depth, *starts, *strides)

    def feed(self, x: jax.Array) -> jax.Array:
        """Arranges `x` `[B, M, K]` as the kernel's `[B * outer, M, depth]`."""
        batch, rows, _ = x.shape
        pieces, depth = self._depth, self.weight.depth
        order = sorted(range(len(pieces)), key=lambda place: -abs(pieces[place].stride))
        x = x.reshape(batch, rows, *(piece.size for piece in pieces))
        x = jnp.flip(x, [2 + place for place, piece in enumerate(pieces) if piece.stride < 0])
        x = x.transpose(0, 1, *(2 + place for place in order)).reshape(batch, rows, -1)
        if x.shape[2] < depth:
            start = self.view.locate((), _depth_strides(self.weight))
            places = np.sort(_positions(pieces), axis=None)
            zeros = jnp.zeros((batch, rows, depth), x.dtype)
            if places[-1] - places[0] < len(places):
                x = lax.dynamic_update_slice_in_dim(zeros, x, start + places[0], axis=2)
            else:
                x = zeros.at[:, :, start + places].set(x, unique_indices=True)
        repeats = length(self._columns(self.outer))
        return x if repeats == 1 else jnp.repeat(x, repeats, axis=0)

    def finish(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """Arranges the kernel's `[B * outer, M, count]` as `[B, M, N]`."""
        view, (batch, rows, _) = self.view, x.shape
        outer, inner = self._columns(self.outer), self._columns(self.inner)
        if self.count != length(inner):
            y = y[:, :, _positions(_flatten(inner, _column_strides(self.weight))).ravel()]
        y = y.reshape(batch, *(p.size for p in outer), rows, *(p.size for p in inner))
        # Axes are labelled by their place in N, with the batch and the rows before them.
        y = y.transpose(np.argsort([-2, *self.outer, -1, *self.inner]).tolist())
        y = y.reshape(batch, rows, -1)
        if view.in_range is not None and view.fill is not None:
            pieces = view.dims[0] + view.dims[2]
            in_range = jnp.broadcast_to(
                view.spread(view.in_range, pieces), [p.size for p in pieces]
            )
            filled = view.fill * x.sum(axis=2, keepdims=True, dtype=np.float32)
            y = jnp.where(in_range.reshape(batch, 1, -1), y, filled.astype(y.dtype))
        return y

    @property
    def _depth(self) -> Dim:
        return _flatten(self.view.dims[1], _depth_strides(self.weight))

    def _columns(self, places: Sequence[int]) -> Dim:
        return tuple(self.view.dims[2][place] for place in places)


def _as_float32(view: View) -> View:
    return view.replace(dtype=np.dtype(np.float32))


def _row_major(weight: Packed, axes: Sequence[int], unit: int = 1) -> dict[int, int]:
    sizes = [weight.shape[axis] for axis in axes]
    return {axis: unit * math.prod(sizes[place + 1 :]) for place, axis in enumerate(axes)}


def _depth_strides(weight: Packed) -> dict[int, int]:
    return _row_major(weight, weight.axes)


def _column_strides(weight: Packed) -> dict[int, int]:
    stack = range(len(weight.stack))
    return _row_major(weight, stack, weight.pitch) | _row_major(weight, column_axes(weight))


def _flatten(pieces: Dim, strides: dict[int, int]) -> Dim:
    """The same pieces on a single axis, along which stored axes lie `strides` apart."""
    return simplify(Piece(0, stride * strides[axis], size) for axis, stride, size in pieces)


def _positions(pieces: Dim) -> np.ndarray:
    """The offsets that pieces of a single axis reach, with an array axis for each."""
    grids = np.ix_(*(stride * np.arange(size, dtype=np.int32) for _, stride, size in pieces))
    return sum(grids, np.zeros((), np.int32))


def _take_last(columns: jax.Array, places: np.ndarray | jax.Array) -> jax.Array:
    """`columns[..., places]`, with the leading axes broadcast. Whole columns need no gather."""
    *grid, depth = columns.shape
    if isinstance(places, np.ndarray) and places.size == depth:
        inner = [axis for axis, size in enumerate(places.shape) if size > 1]
        inner.sort(key=lambda axis: -int(np.diff(places, axis=axis).flat[0]))
        outer = [axis for axis in range(len(grid)) if axis not in inner]
        in_order = np.array_equal(places.transpose(outer + inner).ravel(), np.arange(depth))
        if in_order and all(grid[axis] == 1 for axis in inner):
            values = columns.reshape([grid[a] for a in outer] + [places.shape[a] for a in inner])
            return values.transpose(np.argsort(outer + inner).tolist())
    return jnp.take_along_axis(columns, jnp.asarray(places)[..., None], axis=-1, mode="clip")[
        ..., 0
    ]
