"""Rules for operations that only move a weight's elements about: each turns views into views."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.ops.lookup import widened
from bitfold.transform.views.view import PICKS, Piece, Unsupported, Value, View, simplify


def _identity(*views: Value) -> list[Value]:
    return list(views)


def _cast(view: View, *, dtype: np.dtype) -> list[View]:
    if not jnp.issubdtype(dtype, jnp.floating) or dtype.itemsize < 2:
        raise Unsupported(f"cast to {dtype}")
    return [view.replace(dtype=dtype)]


def _transpose(view: View, *, order: Sequence[int]) -> list[View]:
    return [view.replace(dims=tuple(view.dims[dim] for dim in order))]


def _reshape(view: View, *, shape: Sequence[int], order: Sequence[int] | None) -> list[View]:
    return [(view.group(order) if order else view).reshape(shape)]


def _broadcast(view: View, *, shape: Sequence[int], places: Sequence[int]) -> list[View]:
    if 0 in shape:
        raise Unsupported
    kept = dict(zip(places, view.dims, strict=True))
    dims = (kept.get(place) or simplify([Piece(0, 0, size)]) for place, size in enumerate(shape))
    return [view.replace(dims=tuple(dims))]


def _reverse(view: View, *, dims: Sequence[int]) -> list[View]:
    for dim in dims:
        view = view.reverse(dim)
    return [view]


def _slice(
    view: View, *, starts: Sequence[int], sizes: Sequence[int], strides: Sequence[int]
) -> list[View]:
    for dim, (start, size, stride) in enumerate(zip(starts, sizes, strides, strict=True)):
        view = view.window(dim, int(start), size, int(stride))
    return [view]


def _split(view: View, *, dim: int, sizes: Sequence[int]) -> list[Value]:
    empty = jax.ShapeDtypeStruct((*view.shape[:dim], 0, *view.shape[dim + 1 :]), view.dtype)
    parts = zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)
    return [view.window(dim, int(at), int(n)) if n else jnp.zeros_like(empty) for at, n in parts]


def _unstack(view: View, *, dim: int) -> list[View]:
    return [view.select(dim, index) for index in range(view.shape[dim])]


def _select(which: jax.Array, first: Value, *others: Value) -> list[View]:
    # `vmap` turns a `cond` or a `while_loop` into a choice between copies of one weight.
    if not isinstance(first, View) or not all(map(first.same_as, others)):
        raise Unsupported
    return [first]


def _dynamic_slice(view: View, *starts: Any, sizes: Sequence[int]) -> list[View]:
    # A table of positions is sliced whole for the longest input, which is still a lookup.
    is_whole_table = len(sizes) == 2 and tuple(sizes) == view.shape
    for dim, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if (last := view.shape[dim] - size) or (is_whole_table and dim == 0):
            view = view.window(dim, _clamp(start, last), size)
    return [view]


def _gather(
    view: View,
    indices: jax.Array,
    *,
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[int],
    fill: float | None,
) -> list[View]:
    batch = indices.shape[:-1]
    count = math.prod(batch)
    if view.picked_axes or view.in_range is not None or count == 0:
        raise Unsupported
    indices = widened(jnp.asarray(indices)).reshape((count, -1) if batch else -1)
    starts = {dim: indices[..., column] for column, dim in enumerate(numbers.start_index_map)}
    lasts = [full - size for full, size in zip(view.shape, sizes, strict=True)]
    if fill is not None and starts:
        inside = [(start >= 0) & (start <= lasts[dim]) for dim, start in starts.items()]
        view = view.replace(in_range=jnp.stack(inside).all(axis=0), fill=jnp.float32(fill))
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {dim: lax.broadcasted_iota(np.int32, batch, place).ravel() for dim, place in paired}
    for dim, size in enumerate(sizes):
        if lasts[dim]:
            view = view.window(dim, _clamp(starts[dim], lasts[dim]) if dim in starts else 0, size)

    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = [pieces for dim, pieces in enumerate(view.dims) if dim not in dropped]
    # If every index picks the same elements, the batch is a broadcast, and may be gathered again.
    axis, stride = (PICKS, 1) if view.picked_axes or view.in_range is not None else (0, 0)
    dims = [
        simplify([Piece(axis, stride * math.prod(batch[i + 1 :]), n)]) for i, n in enumerate(batch)
    ]
    for place, pieces in zip(numbers.offset_dims, windows, strict=True):
        dims.insert(place, pieces)
    return [view.replace(dims=tuple(dims))]


def _clamp(index: Any, last: int) -> jax.Array:
    return jnp.clip(widened(jnp.asarray(index)), 0, last).astype(np.int32)


RULES: dict[str | None, Callable[..., list[Value]]] = {
    "identity": _identity,
    "cast": _cast,
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast": _broadcast,
    "reverse": _reverse,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "select": _select,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
}
