"""A weight as the model currently sees it: transposed, reshaped or sliced, but never unpacked."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

Index = Any  # An int, or an integer array that may be traced.

PICKS = -1
"""A pseudo-axis that runs over the indices of a gather. It is the last entry of a view's starts."""


class Unsupported(Exception):
    """An operation needs the weight's float values. The message, if any, says why."""


class Piece(NamedTuple):
    """`size` positions, `stride` apart, along a stored axis. A stride of 0 is a broadcast."""

    axis: int
    stride: int
    size: int


Dim = tuple[Piece, ...]
"""One dimension of a view: pieces from major to minor, none of size 1."""

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """Maps each element of an array to an element of a stored weight.

    An element's coordinate on a stored axis is `starts[axis] + shifts[axis]`, plus `stride * i` for
    each piece on that axis. A shift is None, a traced scalar, or, after a gather, a vector that is
    indexed by the element's coordinate on `PICKS`.
    """

    source: int = dataclasses.field(metadata=_STATIC)  # Which of the replay's weights.
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    dims: tuple[Dim, ...] = dataclasses.field(metadata=_STATIC)
    starts: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    shifts: tuple[Index, ...]
    in_range: jax.Array | None = None  # Indexed like a shift. Elsewhere the value is `fill`.
    fill: jax.Array | None = None
    in_loop: bool = dataclasses.field(default=False, metadata=_STATIC)
    frozen: bool = dataclasses.field(default=False, metadata=_STATIC)  # By `stop_gradient`.

    @staticmethod
    def whole(source: int, weight: Any) -> "View":
        dims = tuple(simplify([Piece(axis, 1, size)]) for axis, size in enumerate(weight.shape))
        axes = len(dims) + 1
        return View(source, weight.dtype, dims, (0,) * axes, (None,) * axes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(length, self.dims))

    @property
    def picked_axes(self) -> set[int]:
        """The stored axes that a gather indexed with a vector."""
        return {axis for axis, shift in enumerate(self.shifts) if np.ndim(shift)}

    def replace(self, **changes: Any) -> "View":
        return dataclasses.replace(self, **changes)

    def same_as(self, other: object) -> bool:
        """Whether `other` is known to hold the same values."""
        if not isinstance(other, View):
            return False
        ours, theirs = (jax.tree.map(id, view) for view in (self, other))
        return vars(ours) == vars(theirs)

    def group(self, *groups: Iterable[int]) -> "View":
        """Makes one dimension of each group of dimensions: a transpose, then a merge."""
        dims = (simplify(piece for dim in group for piece in self.dims[dim]) for group in groups)
        return self.replace(dims=tuple(dims))

    def reshape(self, shape: Sequence[int]) -> "View":
        (pieces,) = self.group(range(len(self.dims))).dims
        return self.replace(dims=divide(pieces, shape))

    def window(self, dim: int, start: Index, size: int, step: int = 1) -> "View":
        """Keeps `size` positions of a dimension, `step` apart. `start` must be in range."""
        view, pieces = self, self.dims[dim]
        if size == 0:
            raise Unsupported
        while pieces:
            major, inner = pieces[0], length(pieces[1:])
            is_static = isinstance(start, int)
            if inner == 1 or (is_static and step == 1 and start % inner == size % inner == 0):
                view = view._advance(major, start if inner == 1 else start // inner)
                pieces = (Piece(major.axis, major.stride * step, size // inner), *pieces[1:])
                break
            if size > 1 and not (is_static and start % inner + (size - 1) * step < inner):
                raise Unsupported("sliced across the axes of a reshape")
            view, start, pieces = view._advance(major, start // inner), start % inner, pieces[1:]
        return view.replace(dims=_with(view.dims, dim, simplify(pieces)))

    def select(self, dim: int, index: Index) -> "View":
        """Takes one position of a dimension, and drops the dimension."""
        view = self.window(dim, index, 1)
        return view.replace(dims=view.dims[:dim] + view.dims[dim + 1 :])

    def reverse(self, dim: int) -> "View":
        view = self
        for piece in self.dims[dim]:
            view = view._advance(piece, piece.size - 1)
        pieces = tuple(piece._replace(stride=-piece.stride) for piece in self.dims[dim])
        return view.replace(dims=_with(view.dims, dim, pieces))

    def trace_start(self, axis: int) -> "View":
        """The same view, with the start on a stored axis as data rather than structure."""
        view = self._advance(Piece(axis, 1, 1), np.int32(self.starts[axis]))
        return view.replace(starts=_with(view.starts, axis, 0))

    def locate(self, pieces: Sequence[Piece], strides: Mapping[int, int]) -> Index:
        """Flat positions, `sum(coordinate * strides[axis])`, over the grid that `pieces` span.

        The result has an axis for each piece, of size 1 where the piece makes no difference. It is
        a NumPy array unless something about it is traced.
        """
        position = _offsets(pieces, strides) + sum(self.starts[a] * s for a, s in strides.items())
        position = position.astype(np.int32)
        for axis, stride in strides.items():
            if (shift := self.shifts[axis]) is not None:
                position = position + self.spread(shift * stride, pieces)
        return position

    def spread(self, values: Any, pieces: Sequence[Piece]) -> Any:
        """Lays a scalar, or a vector with an entry per pick, over the grid that `pieces` span."""
        if not np.ndim(values):
            return values
        picks = self.locate(pieces, {PICKS: 1})
        is_all = isinstance(picks, np.ndarray) and values.shape == (picks.size,)
        if is_all and np.array_equal(picks.ravel(), range(picks.size)):
            return values.reshape(picks.shape)
        return jnp.asarray(values)[picks]

    def _advance(self, piece: Piece, count: Index) -> "View":
        axis, distance = piece.axis, count if piece.stride == 1 else count * piece.stride
        if piece.stride == 0:
            return self
        if isinstance(distance, int):
            return self.replace(starts=_with(self.starts, axis, self.starts[axis] + distance))
        shift = distance if self.shifts[axis] is None else self.shifts[axis] + distance
        return self.replace(shifts=_with(self.shifts, axis, shift))


Value = Any  # An array or a View.


def length(pieces: Iterable[Piece]) -> int:
    return math.prod(piece.size for piece in pieces)


def stored_axes(pieces: Iterable[Piece]) -> set[int]:
    return {piece.axis for piece in pieces if piece.stride and piece.axis != PICKS}


def simplify(pieces: Iterable[Piece]) -> Dim:
    """Drops pieces of size 1, and joins neighbours that continue each other."""
    kept: list[Piece] = []
    for axis, stride, size in pieces:
        if size == 1:
            continue
        if kept and kept[-1].axis == axis and kept[-1].stride == stride * size:
            size *= kept.pop().size
        kept.append(Piece(axis, _plain(stride), _plain(size)))
    return tuple(kept)


def divide(pieces: Dim, shape: Sequence[int]) -> tuple[Dim, ...]:
    """Assigns pieces to dimensions of the given sizes, cutting them where needed."""
    left, dims = list(pieces), []
    for size in shape:
        dim = []
        while size > 1:
            axis, stride, available = left.pop(0)
            taken = min(size, available)
            if size % taken or available % taken:
                raise Unsupported("reshaped in a way that mixes its axes")
            dim.append(Piece(axis, stride * (available // taken), taken))
            if taken < available:
                left.insert(0, Piece(axis, stride, available // taken))
            size //= taken
        dims.append(simplify(dim))
    return tuple(dims)


def _offsets(pieces: Sequence[Piece], strides: Mapping[int, int]) -> Index:
    offsets: Index = np.zeros((1,) * len(pieces), np.int64)
    for place, (axis, stride, size) in enumerate(pieces):
        if (step := stride * strides.get(axis, 0)) != 0:
            library = jnp if is_symbolic_dim(step) or is_symbolic_dim(size) else np
            positions = library.arange(size).reshape(-1, *[1] * (len(pieces) - place - 1))
            offsets = offsets + positions * step
    return offsets


def _plain(number: Any) -> Any:
    """Makes a size a Python integer, to be compared and hashed, unless it is symbolic."""
    return number if is_symbolic_dim(number) else int(number)


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    changed = list(items)
    changed[index] = item
    return tuple(changed)
