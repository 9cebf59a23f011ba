"""Computes a node's value without its broadcasts: an axis along which it is constant has size 1.

So a bias stays a vector, and a mask that is built from positions can be built a block at a time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.transform.fusion.graph import Node

_MAX_STEPS = 48  # Elementwise ones that are computed anew for one value.
Getter = Callable[[Node], Any]  # Returns a node's whole value, as a JAX array.
AxisMap = tuple[int | None, ...]  # For each axis of a value, that of another which it runs along.


class AxisSlice(NamedTuple):
    """`size` positions along an axis, from a traced `start`."""

    axis: int
    start: Any
    size: int


def compact(
    node: Node, get: Getter, large: float = math.inf, block: AxisSlice | None = None
) -> Any:
    """Computes elementwise values of `large` elements or more anew, and takes others from `get`."""

    opened = itertools.count()

    def cut(x: Any, axis: int | None) -> Any:
        if block is None or axis is None or x.shape[axis] == 1:
            return x
        return lax.dynamic_slice_in_dim(x, block.start, block.size, axis)

    @functools.cache
    def walk(node: Node, axis: int | None) -> Any:
        root, axes = origin(node)
        if root is not node:  # One transpose for all moves: XLA would not cancel a longer chain.
            x = walk(root, None if axis is None else axes[axis])
            # It also places the axes of size 1, since XLA cancels no transposes across a reshape.
            ones = iter(sorted({*range(x.ndim)} - {*axes}))
            placed = [next(ones, None) if dim is None else dim for dim in axes]
            shape = [1 if dim is None else x.shape[dim] for dim in axes]
            x = x.transpose([*(dim for dim in placed if dim is not None), *ones]).reshape(shape)
            return x if isinstance(x, np.ndarray) else x.astype(node.dtype)
        if node.op == "reshape":
            return reshape(node, axis)
        if node.op == "iota" and node.size >= large:
            along = node.options["dim"]
            shape = [size if dim == along else 1 for dim, size in enumerate(node.shape)]
            return cut(lax.broadcasted_iota(node.dtype, shape, along), axis)
        if node.eqn and node.is_elementwise and node.size >= large and next(opened) < _MAX_STEPS:
            operands = [walk(x, axis if x.shape else None) for x in node.inputs]
            common = np.broadcast_shapes(*(x.shape for x in operands))
            return node.eqn.bind(*(jnp.broadcast_to(x, common) for x in operands))[0]
        return cut(get(node), axis)

    def reshape(node: Node, axis: int | None) -> Any:
        source = node.inputs[0]
        while source.op == "reshape":  # Axes that are merged and then split again stay apart.
            source = source.inputs[0]
        groups = list(_groups(source.shape, node.shape))
        kept = next((old[0] for old, new in groups if new == [axis] and len(old) == 1), None)
        x = walk(source, kept)
        before, after = list(x.shape), [1] * len(node.shape)
        for old, new in groups:
            if len(old) == len(new) == 1:
                after[new[0]] = x.shape[old[0]]
            elif any(x.shape[dim] > 1 for dim in old):  # Axes that mix cannot stay apart.
                for dim in old:
                    before[dim] = source.shape[dim]
                for dim in new:
                    after[dim] = node.shape[dim]
        x = (np if isinstance(x, np.ndarray) else jnp).broadcast_to(x, before).reshape(after)
        return cut(x, axis) if kept is None else x

    return walk(node, block and block.axis)


def compact_shape(node: Node) -> tuple[int, ...]:
    """Returns the shape of `compact(node, get)`, and needs no values."""
    # These NumPy arrays take no memory, as long as they are not cast.
    return compact(node, lambda leaf: np.broadcast_to(np.False_, leaf.shape)).shape


def origin(node: Node) -> tuple[Node, AxisMap]:
    """Looks through broadcasts, transposes, merges that are undone, and casts that change no value.

    Returns the node behind them, and which of its axes each of this node's is, if any.
    """
    found, source = (node, full_axes(node)), node
    runs = [[] if dim is None else [dim] for dim in full_axes(node)]
    while (earlier := _runs_of_input(source, runs, node.shape)) is not None:
        source, runs = source.inputs[0], earlier
        if all(len(run) < 2 for run in runs):
            places = {run[0]: place for place, run in enumerate(runs) if run}
            found = source, tuple(map(places.get, range(len(node.shape))))
    return found


def memory_order(node: Node) -> list[int]:
    """Returns the place of each axis in the array behind a node, and 0 for a broadcast one.

    A constant factor on the way costs no copy, since a product's kernel applies it.
    """
    source, runs = node, [[] if dim is None else [dim] for dim in full_axes(node)]
    while True:
        varying = [x for x in source.inputs if not x.is_scalar]
        if source.op in ("mul", "div") and [x.shape for x in varying] == [source.shape]:
            (source,) = varying
        elif (earlier := _runs_of_input(source, runs, node.shape)) is not None:
            source, runs = source.inputs[0], earlier
        else:
            places = {dim: place for place, dim in enumerate(itertools.chain(*runs), 1)}
            return [places.get(dim, 0) for dim in range(len(node.shape))]


def _runs_of_input(
    node: Node, runs: list[list[int]], sizes: Sequence[int]
) -> list[list[int]] | None:
    """Each of a node's axes is a run of axes that have these `sizes`. Returns its input's runs."""
    if node.op == "cast":
        given = node.inputs[0]
        is_exact = given.dtype in (bool, node.dtype) or (
            node.dtype == jnp.float32 and given.is_float
        )
        return runs if is_exact else None
    if node.op == "transpose":
        return [runs[dim] for dim in np.argsort(node.options["order"])]
    if node.op == "broadcast":
        pairs = zip(node.options["places"], node.inputs[0].shape, strict=True)
        return [runs[place] if size > 1 else [] for place, size in pairs]
    if node.op != "reshape":
        return None
    dims, regrouped = [dim for run in runs for dim in run], []
    for size in node.inputs[0].shape:
        run: list[int] = []
        while dims and math.prod(sizes[dim] for dim in run) < size:
            run.append(dims.pop(0))
        if math.prod(sizes[dim] for dim in run) != size:
            return None
        regrouped.append(run)
    return regrouped


def unmerged(node: Node) -> list[list[int]]:
    """Returns, for each axis, the sizes of those that reshapes have just merged into it."""
    source, sizes = node, [[size] for size in node.shape]
    while source.op == "reshape" and source.size:
        source = source.inputs[0]
        for old, new in _groups(source.shape, node.shape):
            if len(new) == 1 and len(old) > len(sizes[new[0]]):
                sizes[new[0]] = [source.shape[dim] for dim in old]
    return sizes


def full_axes(node: Node) -> AxisMap:
    return tuple(dim if size > 1 else None for dim, size in enumerate(node.shape))


def source_axes(node: Node) -> Sequence[int | None] | None:
    """Returns the axis of its input that each axis is, if the node only moves or adds axes."""
    if node.op == "transpose":
        return node.options["order"]
    if node.op == "broadcast":
        places = list(node.options["places"])
        return [places.index(dim) if dim in places else None for dim in range(len(node.shape))]
    if node.op == "reshape":
        groups = list(_groups(node.inputs[0].shape, node.shape))
        if all(len(old) == len(new) == 1 for old, new in groups):
            sources = {new[0]: old[0] for old, new in groups}
            return [sources.get(dim) for dim in range(len(node.shape))]
    return None


def transposed(node: Node, order: Sequence[int]) -> Node:
    shape = tuple(node.shape[dim] for dim in order)
    return Node(shape, node.dtype, "transpose", [node], {"order": tuple(map(int, order))})


def reshaped(node: Node, shape: Sequence[int]) -> Node:
    return Node(tuple(shape), node.dtype, "reshape", [node])


def broadcast(node: Node, shape: Sequence[int], places: Sequence[int] | None = None) -> Node:
    """Without `places`, the node is a scalar or has the rank of `shape`."""
    places = range(len(node.shape)) if places is None else places
    return Node(tuple(shape), node.dtype, "broadcast", [node], {"places": tuple(places)})


def follow(node: Node, moves: Sequence[Node]) -> Node:
    """Transposes and reshapes a node as `moves` do. It may have more axes, which come last."""
    for move in moves:
        rank = len(move.inputs[0].shape)
        if move.op == "transpose":
            node = transposed(node, [*move.options["order"], *range(rank, len(node.shape))])
        else:
            node = reshaped(node, move.shape + node.shape[rank:])
    return node


def retrace(node: Node, moves: Sequence[Node]) -> Node:
    """Undoes `follow`."""
    for move in reversed(moves):
        if move.op == "transpose":
            node = transposed(node, np.argsort(move.options["order"]).tolist())
        else:
            node = reshaped(node, move.inputs[0].shape)
    return node


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of axes with equal sizes in two shapes, less those of size 1."""
    olds, news = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while excess := math.prod(old[d] for d in left) - math.prod(new[d] for d in right):
            right.append(news.pop(0)) if excess > 0 else left.append(olds.pop(0))
        yield left, right
