"""Codes packed densely into int32 words, lowest bits first, as PyTorch's checkpoints have them."""

import numpy as np

from bitfold.formats.layout import ceil_div


def stream_words(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def to_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """Packs each row of uint8 `[rows, count]` into int32 words."""
    rows, count = codes.shape
    octets = np.pad(codes, ((0, 0), (0, -count % 32))).reshape(rows, -1, 8)
    fields = np.zeros((*octets.shape[:2], 1), "<u8")  # Eight codes fill `bits` bytes of each.
    for place in range(8):
        fields |= octets[..., place, None].astype("<u8") << place * bits
    stream = np.ascontiguousarray(fields.view(np.uint8)[..., :bits]).reshape(rows, -1)
    return np.ascontiguousarray(stream.view("<i4")[:, : stream_words(count, bits)])


def from_stream(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Undoes `to_stream`."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    stream = np.pad(stream, ((0, 0), (0, -stream.shape[1] % bits))).reshape(len(words), -1, bits)
    fields = np.pad(stream, ((0, 0), (0, 0), (0, 8 - bits))).view("<u8")
    codes = [(fields >> place * bits).astype(np.uint8) & 2**bits - 1 for place in range(8)]
    return np.concatenate(codes, axis=-1).reshape(len(words), -1)[:, :count]
