"""Reads GGUF's blocks of 256 weights, whose groups have integer scales under a float16 one.

The layouts are those of ggml's `block_q4_K`, `block_q5_K` and `block_q6_K`. Each group gets the
product of its two scales, rounded to float16.
"""

import numpy as np
from gguf import GGMLQuantizationType as Type

from bitfold.formats.format import Format

FORMATS = {
    Type.Q4_K: Format.parse("int4/affine"),
    Type.Q5_K: Format.parse("int5/affine"),
    Type.Q6_K: Format.parse("int6/g16"),
}

BlockFields = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # Codes, scales, offsets to add.


def read_blocks(blocks: np.ndarray, kind: Type) -> BlockFields:
    """Reads uint8 `[..., bytes]`, each of which is one block."""
    if kind == Type.Q6_K:
        codes = bit_fields(blocks[..., :128], 4, 64) | bit_fields(blocks[..., 128:192], 2, 32) << 4
        return codes, _scaled(blocks[..., 192:208].view(np.int8), blocks, 208).astype("f2"), None
    codes = bit_fields(blocks[..., -128:], 4, 32)
    if kind == Type.Q5_K:
        codes |= bit_fields(blocks[..., 16:48], 1, 32) << 4
    # Of eight 6-bit numbers, the first four have a byte each, and lend the others its top bits.
    steps, minima, nibbles = np.split(blocks[..., 4:16], 3, axis=-1)
    steps = np.concatenate([steps & 63, nibbles & 15 | steps >> 6 << 4], axis=-1)
    minima = np.concatenate([minima & 63, nibbles >> 4 | minima >> 6 << 4], axis=-1)
    return codes, _scaled(steps, blocks, 0).astype("f2"), -_scaled(minima, blocks, 2)


def bit_fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Unpacks bytes. Each `run` of them holds `run` fields in its lowest bits, then the next."""
    runs = data.reshape(*data.shape[:-1], -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields &= 2**bits - 1
    return fields.reshape(*data.shape[:-1], -1)


def half_at(blocks: np.ndarray, start: int) -> np.ndarray:
    return np.ascontiguousarray(blocks[..., start : start + 2]).view(np.float16)[..., 0]


def _scaled(integers: np.ndarray, blocks: np.ndarray, start: int) -> np.ndarray:
    return integers * half_at(blocks, start).astype(np.float32)[..., None]
