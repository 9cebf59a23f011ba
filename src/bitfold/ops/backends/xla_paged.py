"""Paged attention in plain XLA, at a cost that follows the longest sequence of a step.

The tokens are dealt into tiles, each of one sequence. All tiles then pass together through blocks
of their own pages, with a running softmax.
"""

import jax
import jax.numpy as jnp
from jax import lax

from bitfold.ops.backends import xla_attention
from bitfold.ops.backends.paged_reference import finish, gather, key_ranges, prepare
from bitfold.ops.backends.pages import PAGE, PagedOperands, PagedOptions, Pages
from bitfold.ops.backends.reference import AttentionOperands
from bitfold.ops.backends.xla_attention import RunningSums

_CPU_BLOCK, _MIN_BLOCK = 4, 16  # Pages that each tile takes at once.
_PAGES_AT_ONCE = 128  # On an accelerator, the least for all tiles together.


def on_cpu(options: PagedOptions, operands: PagedOperands) -> tuple[jax.Array, Pages]:
    """A turn of a loop is cheap here, but a tile of one token would not reach a fast matmul."""
    size = max(2, len(operands.q) // len(operands.placement.table))
    return _in_blocks(options, operands, size, _CPU_BLOCK)


def on_accelerator(options: PagedOptions, operands: PagedOperands) -> tuple[jax.Array, Pages]:
    """Blocks are long, since each turn of a loop may wait for the host.

    Codes are decoded to bfloat16, for the tensor cores.
    """
    size = max(1, len(operands.q) // len(operands.placement.table))
    block = max(_MIN_BLOCK, _PAGES_AT_ONCE // _most_tiles(operands, size))
    return _in_blocks(options, operands, size, block, narrows_codes=True)


def _most_tiles(operands: PagedOperands, size: int) -> int:
    """Each sequence may leave one tile of `size` tokens nearly empty."""
    tokens = len(operands.q)
    return (tokens + min(tokens, len(operands.placement.table)) * (size - 1)) // size


def _deal(sequences: jax.Array, is_placed: jax.Array, size: int) -> jax.Array:
    """Returns each token's place, counted through tiles of `size`, or -1 for padding."""
    index = jnp.arange(len(sequences), dtype=jnp.int32)
    if size > 1:
        own = jnp.where(is_placed, sequences, -1)
        lane = (index - lax.cummax(jnp.where(own != jnp.roll(own, 1), index, 0))) % size
        index = (jnp.cumsum(is_placed & (lane == 0), dtype=jnp.int32) - 1) * size + lane
    return jnp.where(is_placed, index, -1)


def _in_blocks(
    options: PagedOptions,
    operands: PagedOperands,
    size: int,
    block: int,
    narrows_codes: bool = False,
) -> tuple[jax.Array, Pages]:
    q, pages = prepare(options, operands)
    (table, sequences, _), ranges = operands.placement, key_ranges(options, operands)
    tiles, places = _most_tiles(operands, size), _deal(sequences, ranges[:, 1] > 0, size)

    def to_tiles(x: jax.Array) -> jax.Array:
        if size > 1:
            empty = jnp.zeros_like(x, shape=(tiles * size, *x.shape[1:]))
            x = empty.at[places].set(x, mode="drop", wrap_negative_indices=False)
        return x.reshape(tiles, size, *x.shape[1:])

    q, ranges, rows = to_tiles(q), to_tiles(ranges), to_tiles(sequences)[:, :1]
    bias = jax.tree.map(to_tiles, operands.bias)
    first = ranges[:, :1, 0] // PAGE  # The first page that each tile sees.
    # From the start of that page, a tile's keys span its window and its other tokens.
    most_keys = min((PAGE - 1) + options.window + (size - 1), table.shape[1] * PAGE)
    most_pages = -(-most_keys // PAGE)
    block = min(block, most_pages)

    def operands_of(turn: jax.Array | int) -> AttentionOperands:
        start = first + turn * block
        listed = table.at[rows, start + jnp.arange(block, dtype=jnp.int32)[None]].get(mode="clip")
        keys = start * PAGE + jnp.arange(block * PAGE, dtype=jnp.int32)[None]
        own = jax.tree.map(
            lambda x: jnp.take_along_axis(x, keys[:, None, None], axis=3, mode="clip"), bias
        )
        found = gather(pages, listed, q, ranges - start[..., None] * PAGE, operands.sinks, own)
        if narrows_codes and pages.centre is not None:
            return found._replace(k=found.k.astype(jnp.bfloat16), v=found.v.astype(jnp.bfloat16))
        return found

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
    return finish(y, pages)
