"""Loops over blocks of an axis, which keep nothing for the backward pass but their inputs.

The axis is divided into one contiguous run for each possible shard, and a block takes a piece of
every run. So if the axis is sharded, all devices work on each block, and no data has to move.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bitfold.formats.layout import ceil_div


class Blocks(NamedTuple):
    """Cuts an axis into `number` blocks, each a piece of every run."""

    runs: int
    length: int  # The length of one run.
    piece: int
    number: int

    @staticmethod
    def of(total: int, size: int) -> "Blocks":
        runs = math.gcd(total, _possible_shards())
        length, count = total // runs, min(total // runs, ceil_div(total, size))
        count = next((n for n in range(count, 2 * count) if length % n == 0), count)
        piece = ceil_div(length, count)
        return Blocks(runs, length, piece, ceil_div(length, piece))

    def start(self, block: jax.Array) -> jax.Array:
        return jnp.minimum(block * self.piece, self.length - self.piece)

    def in_runs(self, x: jax.Array, axis: int) -> jax.Array:
        return x.reshape(*x.shape[:axis], self.runs, -1, *x.shape[axis + 1 :])

    def take(self, block: jax.Array, x: jax.Array, axis: int) -> jax.Array:
        pieces = lax.dynamic_slice_in_dim(x, self.start(block), self.piece, axis + 1)
        return lax.collapse(pieces, axis, axis + 2)

    def add(self, block: jax.Array, x: jax.Array, update: jax.Array, axis: int) -> jax.Array:
        pieces = self.in_runs(self.take(block, x, axis) + update, axis)
        return lax.dynamic_update_slice_in_dim(x, pieces, self.start(block), axis + 1)

    def indices(self, block: jax.Array) -> tuple[jax.Array, Any]:
        """Returns a block's indices, and which are new: the last may overlap those before it."""
        run, place = jnp.indices((self.runs, self.piece), jnp.int32).reshape(2, -1)
        place += self.start(block)
        return (
            run * self.length + place,
            self.length % self.piece == 0 or place >= block * self.piece,
        )


def _possible_shards() -> int:
    """Returns a multiple of every likely shard count, since an inactive mesh cannot be seen."""
    mesh, devices = jax.sharding.get_abstract_mesh(), jax.device_count()
    return math.lcm(devices, *range(1, min(devices, 5))) if mesh.empty else mesh.size


def map_rows(function: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """Returns `function(rows)` for a function that treats each index of the leading axis alone."""
    total = jax.tree.leaves(rows)[0].shape[0]
    if jax.export.is_symbolic_dim(total) or total <= size:
        return function(rows)
    runs, length, piece, count = Blocks.of(total, size)

    def split(x: jax.Array) -> jax.Array:
        x = x.reshape(runs, length, *x.shape[1:])
        x = jnp.concatenate([x, x[:, : count * piece - length]], axis=1)
        return lax.collapse(x.reshape(runs, count, piece, *x.shape[2:]).swapaxes(0, 1), 1, 3)

    def join(y: jax.Array) -> jax.Array:
        y = y.reshape(count, runs, piece, *y.shape[2:]).swapaxes(0, 1)
        return lax.collapse(lax.collapse(y, 1, 3)[:, :length], 0, 2)

    blocks = lax.map(jax.checkpoint(function, prevent_cse=False), jax.tree.map(split, rows))
    return jax.tree.map(join, blocks)


def map_columns(
    function: Callable[[Any, list[jax.Array], jax.Array, Any], Any],
    shared: Any,
    arrays: list[jax.Array],
    axes: list[int],
    size: int,
) -> Any:
    """Stacks `function(shared, blocks of arrays, their indices, which of those count)`.

    The arrays are never copied, and their gradients are written a block at a time.
    """
    blocks = Blocks.of(arrays[0].shape[axes[0]], size)
    return _map_columns(function, blocks, tuple(axes), shared, arrays)


def _cut(blocks: Blocks, axes: tuple[int, ...], block: jax.Array, runs: Any) -> list[jax.Array]:
    return list(map(functools.partial(blocks.take, block), runs, axes))


def _forward(function: Any, blocks: Blocks, axes: Any, shared: Any, arrays: Any) -> Any:
    runs = list(map(blocks.in_runs, arrays, axes))

    def one(block: jax.Array) -> Any:
        return function(shared, _cut(blocks, axes, block, runs), *blocks.indices(block))

    return lax.map(one, jnp.arange(blocks.number, dtype=jnp.int32))


def _backward(function: Any, blocks: Blocks, axes: Any, inputs: Any, cotangents: Any) -> Any:
    shared, arrays = inputs
    runs = list(map(blocks.in_runs, arrays, axes))

    def accumulate(total: Any, part: Any) -> Any:
        return None if total is None else total + part

    def one(totals: Any, step: Any) -> Any:
        block, cotangent = step
        own = shared, _cut(blocks, axes, block, runs)
        _, backward = jax.vjp(lambda *own: function(*own, *blocks.indices(block)), *own)
        of_shared, of_blocks = backward(cotangent)
        return (
            jax.tree.map(accumulate, totals[0], of_shared, is_leaf=lambda x: x is None),
            list(map(functools.partial(blocks.add, block), totals[1], of_blocks, axes)),
        ), None

    def zero(x: jax.Array) -> jax.Array | None:
        return jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.floating) else None

    steps = jnp.arange(blocks.number, dtype=jnp.int32), cotangents
    (of_shared, of_runs), _ = lax.scan(one, jax.tree.map(zero, (shared, runs)), steps)
    return of_shared, [total.reshape(x.shape) for total, x in zip(of_runs, arrays, strict=True)]


_map_columns = jax.custom_vjp(_forward, nondiff_argnums=(0, 1, 2))
_map_columns.defvjp(lambda *args: (_forward(*args), args[3:]), _backward)


def map_runs(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    sizes: jax.Array,
    height: int,
) -> jax.Array:
    """Calls `multiply` on each block of `height` rows of `x`, with the index of their run.

    Each run is padded to whole blocks. Rows after the last run give zeros.
    """
    rows, sizes = x.shape[0], sizes.astype(jnp.int32)
    count = rows // height + len(sizes) * (height > 1)  # Enough blocks for any sizes.
    # Each run moves down by the padding of those before it.
    padding, ends = -sizes % height, jnp.cumsum(sizes)
    row, shifts = jnp.arange(rows, dtype=ends.dtype), jnp.cumsum(padding) - padding
    run_of = functools.partial(jnp.searchsorted, side="right", method="compare_all")
    places = row + shifts.at[run_of(ends, row)].get(mode="fill", fill_value=count * height)
    owners = run_of(ends + shifts + padding, height * jnp.arange(count, dtype=ends.dtype))
    blocks = jnp.zeros_like(x, shape=(count * height, x.shape[1]))
    blocks = blocks.at[places].set(x, mode="drop", unique_indices=True)
    # Without the checkpoint, the backward pass would keep a matrix for each block.
    one = jax.checkpoint(lambda each: multiply(*each))
    ys = lax.collapse(lax.map(one, (blocks.reshape(count, height, -1), owners)), 0, 2)
    return ys.at[places].get(mode="fill", fill_value=0, unique_indices=True)
