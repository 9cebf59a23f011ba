"""Paged attention in plain XLA, at a cost that follows the longest sequence of a step.

The tokens are dealt into tiles, each of one sequence. All tiles then pass together through blocks
of their own pages, with a running softmax.
"""

import jax
import jax.numpy as jnp
from jax import lax

from bitfold.ops.backends import xla_attention
from bitfold.ops.backends.paged_reference import gather, key_ranges, prepare
from bitfold.ops.backends.pages import PAGE, PagedOperands, PagedOptions, Pages
from bitfold.ops.backends.reference import AttentionOperands
from bitfold.ops.backends.xla_attention import RunningSums

_SHORT_BLOCK = 4  # Pages for each tile.
_LONG_BLOCK, _PAGES_AT_ONCE = 16, 128  # The second is for all tiles together, if that is more.


def in_short_blocks(options: PagedOptions, operands: PagedOperands) -> tuple[jax.Array, Pages]:
    """For a CPU, where a turn of a loop is cheap, and keys that nobody sees are not."""
    return _in_blocks(options, operands, _SHORT_BLOCK)


def in_long_blocks(options: PagedOptions, operands: PagedOperands) -> tuple[jax.Array, Pages]:
    """For an accelerator, where each turn of a loop may wait for the host."""
    tiles, _ = _tile_shape(len(operands.q), len(operands.placement.table))
    return _in_blocks(options, operands, max(_LONG_BLOCK, _PAGES_AT_ONCE // tiles))


def _tile_shape(tokens: int, sequences: int) -> tuple[int, int]:
    """Returns how many tiles any step may fill, at most `2 * sequences`, and their tokens."""
    size = max(1, tokens // sequences)
    return (tokens + sequences * (size - 1)) // size, size


def _deal(sequences: jax.Array, is_placed: jax.Array, size: int) -> jax.Array:
    """Returns each token's place, counted through tiles of `size`, or -1 for padding."""
    index = jnp.arange(len(sequences), dtype=jnp.int32)
    if size > 1:
        own = jnp.where(is_placed, sequences, -1)
        lane = (index - lax.cummax(jnp.where(own != jnp.roll(own, 1), index, 0))) % size
        index = (jnp.cumsum(is_placed & (lane == 0), dtype=jnp.int32) - 1) * size + lane
    return jnp.where(is_placed, index, -1)


def _in_blocks(
    options: PagedOptions, operands: PagedOperands, block: int
) -> tuple[jax.Array, Pages]:
    q, pages = prepare(options, operands)
    (table, sequences, _), ranges = operands.placement, key_ranges(options, operands)
    tiles, size = _tile_shape(len(q), len(table))
    places = _deal(sequences, ranges[:, 1] > 0, size)

    def to_tiles(x: jax.Array) -> jax.Array:
        if size > 1:
            empty = jnp.zeros_like(x, shape=(tiles * size, *x.shape[1:]))
            x = empty.at[places].set(x, mode="drop", wrap_negative_indices=False)
        return x.reshape(tiles, size, *x.shape[1:])

    q, ranges, rows = to_tiles(q), to_tiles(ranges), to_tiles(sequences)[:, :1]
    first = ranges[:, :1, 0] // PAGE  # The first page that each tile sees.
    most_keys = min(options.window + size + PAGE - 2, table.shape[1] * PAGE)
    most_pages = -(-most_keys // PAGE)
    block = min(block, most_pages)

    def operands_of(turn: jax.Array | int) -> AttentionOperands:
        start = first + turn * block
        listed = table.at[rows, start + jnp.arange(block, dtype=jnp.int32)[None]].get(mode="clip")
        return gather(pages, listed, q, ranges - start[..., None] * PAGE, operands.sinks)

    def add_block(turn: jax.Array | int, sums: RunningSums) -> RunningSums:
        return xla_attention.add_keys(options.scale, operands_of(turn), block * PAGE, 0, sums)

    sums = xla_attention.no_keys(operands_of(0))
    if block == most_pages:
        sums = add_block(0, sums)
    else:
        longest = (ranges[..., 1] - first * PAGE).max()
        sums = lax.fori_loop(0, (longest + block * PAGE - 1) // (block * PAGE), add_block, sums)
    y = lax.collapse(sums.result(), 0, 2)
    if size > 1:
        y = y.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return y, pages
