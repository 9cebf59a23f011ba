"""What a model does with a weight, and what follows for how to pack it."""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

from bitfold.transform.views.view import PICKS, View, stored_axes

# A loop that takes one row at a time from fewer rows than this is reading its layers' biases or
# norms, which are small and suffer from rounding. From more rows, it is reading an embedding.
_MANY_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Use:
    """One use of a weight, in terms of its stored axes."""

    kind: str  # "matmul", "convolution", "experts", "lookup", or the name of a primitive.
    along: frozenset[int] = frozenset()  # The axes summed over, or those of a looked-up row.
    across: frozenset[int] = frozenset()  # The axes that tell outputs, or rows, apart.
    obstacle: str | None = None  # Why no kernel could serve this use, however packed.
    against_packing: str | None = None  # Why this use does not justify packing the weight.

    def miss(self, axes: Collection[int]) -> str | None:
        """Why this use must dequantize a weight packed along `axes`, or None if it need not."""
        if self.obstacle:
            return self.obstacle
        if self.across.intersection(axes) or (
            self.kind != "lookup" and self.along.difference(axes)
        ):
            return f"a {self.kind} runs across the packed axes"
        return None


def float_use(kind: str, reason: str) -> Use:
    return Use(kind, obstacle=reason, against_packing=reason)


OVERWRITE = float_use("assignment", "overwritten by the call")


def product_use(kind: str, view: View) -> Use:
    """The use of multiplying by a `[batch, depth, columns]` view."""
    batch, depth, columns = view.dims
    along, across = stored_axes(depth), stored_axes(batch + columns) | view.picked_axes
    if not depth:
        return float_use(kind, "multiplied without a sum")
    if along & across or any(piece.axis == PICKS or not piece.stride for piece in depth):
        return float_use(kind, "summed over part of a reshaped, gathered or broadcast axis")
    return Use(kind, frozenset(along), frozenset(across))


def reading_use(view: View, shape: Sequence[int], reader: str, reason: str) -> Use:
    """The use of needing the float values of a view on a weight of the given shape."""
    indexed = {axis for axis, shift in enumerate(view.shifts[:PICKS]) if shift is not None}
    row = [axes for dim in view.dims if (axes := stored_axes(dim) - indexed)]
    along = frozenset().union(*row)
    if view.picked_axes:
        # Taking part of each row, as `w[ids, 3:20]` does, indexes the row's own axis too.
        along = along or frozenset(stored_axes(piece for dim in view.dims for piece in dim))
        return Use("lookup", along, frozenset(indexed - along))
    if len(row) > 1 or len(along) == len(shape):
        return float_use(reader, reason)
    across = indexed or {axis for axis, size in enumerate(shape) if size > 1} - along
    rows = math.prod(shape) // math.prod(view.shape)
    is_embedding = indexed and (not view.in_loop or rows >= _MANY_ROWS)
    return Use("lookup", along, frozenset(across), against_packing=None if is_embedding else reason)


def choose_axes(uses: Sequence[Use], shape: Sequence[int]) -> tuple[int, ...] | None:
    """The axes to pack along: those most products sum over, else those of looked-up rows."""
    voters = [use for use in uses if not use.against_packing and 0 < len(use.along) < len(shape)]
    products = [use for use in voters if use.kind != "lookup"]
    votes = collections.Counter(use.along for use in products or voters)
    # Of equally popular choices, take the one that leaves the fewest uses without a kernel.
    best = max(votes, key=lambda a: (votes[a], sum(not u.miss(a) for u in uses)), default=None)
    if best is None:
        return None
    # An axis of size 1 must not be the last one left: `[out, in, 1, 1]` would be stored as a stack
    # of single columns, each padded to a tile.
    padded = best | {axis for axis, size in enumerate(shape) if size == 1}
    return tuple(sorted(padded if len(padded) < len(shape) else best))
