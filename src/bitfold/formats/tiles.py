"""Unpacks weights in memory order, in steps that XLA can fuse."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.formats import trellis
from bitfold.formats.arrays import Arrays
from bitfold.formats.format import Format, group_size
from bitfold.formats.layout import TILE, ceil_div, planes
from bitfold.formats.levels import LEVEL_SETS


def decode_tiles(tiles: Arrays, format: Format, depth: int, byte: int | None = None) -> jax.Array:
    """Turns arrays `[tiles, n, TILE]` into float32 `[tiles, depth, TILE]`, in the stored basis.

    With `byte`, it pads the depth to a multiple of 4, and returns only the channels `byte::4`.
    They lie in that byte of each word.
    """
    level_set, words, size = LEVEL_SETS[format.grid], tiles["codes"], group_size(format, depth)
    channels = range(depth) if byte is None else range(byte, depth + -depth % 4, 4)

    def by_channel(by_group: jax.Array) -> jax.Array:
        if size % channels.step and size < depth:
            return by_group[:, np.minimum(channels, depth - 1) // size]
        return jnp.repeat(by_group, ceil_div(size, channels.step), axis=1)[:, : len(channels)]

    def codes_of(words: jax.Array, first_plane: int = 0) -> jax.Array:
        return _codes(words, format.bits, byte, first_plane)[:, : len(channels)]

    def path_before(steps: int) -> jax.Array:
        if format.bits % 2:  # Roll after unpacking: XLA would materialize the rolled words.
            return _rolled(codes_of(words, -1), steps)
        return codes_of(_rolled(words, steps), -1)

    if level_set.is_trellis:
        levels = trellis.decode(level_set, codes_of(words), path_before(1), path_before(2))
    else:
        levels = level_set.decode(codes_of(words), jax.tree.map(by_channel, tiles.get("zeros")))
    scales = level_set.decode_scales(tiles["scales"])
    if (matrix_scale := tiles.get("matrix_scale")) is not None:
        scales *= matrix_scale
    return levels * by_channel(scales)


def _codes(words: jax.Array, bits: int, byte: int | None, first_plane: int) -> jax.Array:
    """Turns `[tiles, blocks * bits, TILE]` into a uint32 for each code, in their order."""
    count, blocks = len(words), words.shape[1] // bits
    words, codes = words.reshape(count, blocks, 1, bits, 1, TILE), jnp.zeros((), jnp.uint32)
    for low, width in list(planes(bits))[first_plane:]:
        # Within a block, the axes are: the field in the byte, the word, and the byte in the word.
        shape = (count, blocks, 8 // width, width, 4 if byte is None else 1, TILE)
        field, place = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in (2, 4))
        own = words[:, :, :, low : low + width] >> width * field
        own >>= 8 * (place if byte is None else byte)
        codes |= lax.collapse(own & (2**width - 1), 1, 5) << low
    return codes


def _rolled(x: jax.Array, steps: int) -> jax.Array:
    """As `jnp.roll` of the last axis, which XLA would materialize instead of fusing."""
    shifts = ([(0, 0, 0), (0, 0, 0), (by, -by, 0)] for by in (steps, steps - TILE))
    return jnp.bitwise_or(*(lax.pad(x, jnp.zeros_like(x, shape=()), by) for by in shifts))
