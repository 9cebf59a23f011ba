"""Multiplies one row on a CPU without kernels, working on the four codes of a word at once.

XLA does not vectorize a gather from a table of levels, or the joining of bit planes along an axis.
Here each step of a loop takes one quad of codes from every block (see formats/layout.py), and all
that it does to them is elementwise.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold._compat.tracers import all_varying_axes, vary_over
from bitfold.formats.arrays import Arrays
from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK, TILE, ceil_div, planes, split_last
from bitfold.formats.levels import LEVEL_SETS, LevelSet

_ONES = np.uint32(0x01010101)
_OFFSET = 128  # Is added to a table's levels, so that each is an unsigned byte.


def gains(format: Format) -> bool:
    """Whether this is the way to take a format. XLA needs no help with one plane of integers."""
    level_set = LEVEL_SETS[format.grid]
    if format.group is not None and format.group % BLOCK:
        return False
    if level_set.table is None:
        return level_set.bits.bit_count() > 1
    return all(isinstance(level, int) for level in level_set.table)


def block_sums(x: jax.Array, tiles: Arrays, format: Format) -> jax.Array:
    """Returns `[tiles, blocks, TILE]`: the product of one row with each block of each column."""
    level_set, x = LEVEL_SETS[format.grid], split_last(x.astype(jnp.float32), BLOCK)
    blocks = len(x)
    words = tiles["codes"].reshape(-1, blocks, format.bits, TILE)
    earlier = [jnp.roll(_highest_bits(words), by, -1) for by in (1, 2) if level_set.is_trellis]

    def by_block(by_group: jax.Array) -> jax.Array:
        repeats = blocks if format.group is None else min(blocks, ceil_div(format.group, BLOCK))
        return jnp.repeat(by_group.astype(jnp.float32), repeats, axis=1)[:, :blocks]

    origin = _OFFSET if level_set.table else 2 ** (format.bits - 1)
    origins = by_block(tiles["zeros"]) if format.zero_point else origin

    def add_quad(sums: jax.Array, quad: tuple[Any, jax.Array]) -> tuple[jax.Array, None]:
        index, inputs = quad
        paths = (_quad(each, index, 1) << format.bits - 1 for each in earlier)
        levels = _levels(level_set, _quad(words, index, format.bits), *paths)
        for byte in range(4):
            level = (levels >> 8 * byte & 255).astype(jnp.int32).astype(jnp.float32)
            sums += (level - origins) * inputs[byte][None, :, None]
        return sums, None

    zeros = jnp.zeros((len(words), blocks, TILE), jnp.float32)
    quads = np.arange(BLOCK // 4, dtype=np.uint32), split_last(x, 4).transpose(1, 2, 0)
    sums, _ = lax.scan(add_quad, vary_over(zeros, all_varying_axes((x, tiles))), quads)
    return sums * by_block(level_set.decode_scales(tiles["scales"]))


def _quad(words: jax.Array, index: jax.Array, bits: int) -> jax.Array:
    """Returns `[tiles, blocks, TILE]`, with a code in each byte."""

    def field(low: int, width: int) -> jax.Array:
        word = lax.dynamic_index_in_dim(words, low + index % width, 2, keepdims=False)
        return (word >> index // width * width & _ONES * np.uint32(2**width - 1)) << low

    return functools.reduce(jnp.bitwise_or, (field(*plane) for plane in planes(bits)))


def _highest_bits(words: jax.Array) -> jax.Array:
    """Returns the highest bit of each code as a plane of its own, since rolling words is slow."""
    *_, (low, width) = planes(words.shape[2])
    lowest_bits = _ONES * np.uint32(255 // (2**width - 1))
    bits = (words[:, :, low + word, None] >> width - 1 & lowest_bits for word in range(width))
    return functools.reduce(jnp.bitwise_or, (each << word for word, each in enumerate(bits)))


def _levels(level_set: LevelSet, codes: jax.Array, *earlier: jax.Array) -> jax.Array:
    if level_set.table is None:
        return codes
    if not level_set.is_trellis:
        return _look_up(level_set.levels, codes)
    # Only the even places are looked up. An odd one is the mirror image of an even one.
    top, (previous, before_that) = level_set.bits - 1, earlier
    high, rest = np.indices((2, 2**top)).reshape(2, -1)
    codes ^= (previous ^ before_that) & _ONES << top
    is_odd = previous >> top & _ONES
    mirrored = _look_up(level_set.levels[4 * rest + 2 * high], codes) ^ _as_mask(is_odd)
    return mirrored if 0 in level_set.table else mirrored + is_odd  # A complement is -level - 1.


def _look_up(levels: np.ndarray, codes: jax.Array) -> jax.Array:
    """Returns each byte's level plus `_OFFSET`. Each bit of a code halves the candidates."""
    candidates: list[Any] = [_ONES * np.uint32(level + _OFFSET) for level in levels]
    for bit in range(len(levels).bit_length() - 1):
        mask = _as_mask(codes >> bit & _ONES)
        pairs = zip(candidates[::2], candidates[1::2], strict=True)
        candidates = [even ^ (even ^ odd) & mask for even, odd in pairs]
    return candidates[0]


def _as_mask(flags: jax.Array) -> jax.Array:
    """Turns each byte that is 1 into 255."""
    return (flags << 8) - flags
