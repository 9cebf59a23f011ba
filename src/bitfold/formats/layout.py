"""Where each bit of a packed matrix lies.

A column's codes are cut into blocks of 32, and a block of `bits`-wide codes fills `bits` 32-bit
words. Codes are split, lowest bits first, into planes 8, 4, 2 or 1 bits wide, so that no field
straddles a byte. A plane of width `p` takes `p` words. Codes `4q` to `4q + 3` lie in the four
bytes of word `q % p`, from bit `q // p * p` of each byte: a shift and a mask give the four bytes
that a dot-product instruction takes. At 4 bits this is the order of GGUF's Q4_0.

Files hold the columns one after another. In memory, tiles of 16 columns are interleaved word by
word, so that one vector instruction serves 16 outputs.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 32
TILE = 16


def next_power_of_two(n: int) -> int:
    """Returns the smallest that is at least `n`."""
    return 1 << int(n - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pad_last(x: Any, multiple: int) -> Any:
    """Pads the last axis of a NumPy or JAX array with zeros, to a multiple of so many."""
    return _library(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])


def split_last(x: Any, size: int) -> Any:
    """Reshapes `[..., n]` to `[..., ceil(n / size), size]`, padding with zeros."""
    *lead, n = x.shape
    return pad_last(x, size).reshape(*lead, ceil_div(n, size), size)


def to_words(codes: Any, bits: int) -> Any:
    """Packs uint8 codes `[..., depth]` into uint32 words `[..., blocks * bits]`, also in NumPy."""
    blocks = split_last(np.ascontiguousarray(codes) if _library(codes) is np else codes, BLOCK)
    quads = blocks.view(np.uint32)
    words = []
    for low, width in planes(bits):
        fields = (quads >> low) & _byte_mask(width)
        for word in range(width):
            words.append(sum(fields[..., q] << (q - word) for q in range(word, 8, width)))
    return _library(codes).stack(words, -1).reshape(*codes.shape[:-1], blocks.shape[-2] * bits)


def from_words(words: jax.Array, bits: int, depth: int) -> jax.Array:
    """Undoes `to_words`."""
    blocks = split_last(words, bits)
    quads = jnp.zeros((*blocks.shape[:-1], 8), jnp.uint32)
    for low, width in planes(bits):
        shifts = np.arange(0, 8, width, dtype=np.uint32).reshape(*[1] * (blocks.ndim - 1), -1, 1)
        fields = (blocks[..., None, low : low + width] >> shifts) & _byte_mask(width)
        quads |= fields.reshape(quads.shape) << low
    if any(map(jax.export.is_symbolic_dim, quads.shape)):  # XLA cannot size that bitcast later.
        codes = jnp.stack([quads >> shift for shift in (0, 8, 16, 24)], -1).astype(jnp.uint8)
    else:
        codes = jax.lax.bitcast_convert_type(quads, jnp.uint8)
    return codes.reshape(*words.shape[:-1], blocks.shape[-2] * BLOCK)[..., :depth]


def interleave(columns: Any) -> Any:
    """Turns a NumPy or JAX array `[..., columns, n]` into `[..., tiles, n, TILE]`."""
    *stack, count, n = columns.shape
    if count % TILE:
        columns = _library(columns).pad(
            columns, [(0, 0)] * len(stack) + [(0, -count % TILE), (0, 0)]
        )
    return columns.reshape(*stack, ceil_div(count, TILE), TILE, n).swapaxes(-1, -2)


def deinterleave(tiles: Any, columns: int) -> Any:
    """Undoes `interleave`."""
    *stack, count, n, _ = tiles.shape
    return tiles.swapaxes(-1, -2).reshape(*stack, count * TILE, n)[..., :columns, :]


def planes(bits: int) -> Iterator[tuple[int, int]]:
    """Yields each plane's lowest bit, which is also its first word, and its width."""
    low = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield low, width
            low += width


def _library(x: Any) -> Any:
    return np if isinstance(x, np.ndarray) else jnp


def _byte_mask(width: int) -> np.uint32:
    return np.uint32((2**width - 1) * 0x01010101)
