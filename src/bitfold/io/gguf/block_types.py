"""Turns packed weights into GGUF's blocks, and back.

A block holds 32 weights of one output: its scale, then any offset and fifth bits, and then the
codes. Below 8 bits, byte `j` has code `j` in its low half and code `j + 16` in its high half.
"""

import dataclasses
from collections.abc import Callable, Iterator

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from bitfold.errors import InputError
from bitfold.formats.arrays import Arrays
from bitfold.formats.format import Format, has_float_zeros, weight_spelling
from bitfold.formats.layout import BLOCK
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import to_codes
from bitfold.formats.strips import join_strips, strip_slices
from bitfold.io.export_targets import GGUF_TWINS
from bitfold.io.gguf import k_quants

TYPES = {format: Type[name] for format, name in GGUF_TWINS.items()}
_FORMATS = {kind: Format.parse(format) for format, kind in TYPES.items()} | k_quants.FORMATS
_WITH_OFFSETS, _WITH_FIFTH_BITS = (Type.Q4_1, Type.Q5_1), (Type.Q5_0, Type.Q5_1)
_MAX_ZERO = 2**15
_FLOATS = {Type.F16: np.float16, Type.BF16: jnp.bfloat16, Type.F32: np.float32}


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor as it lies in a file. `rows` is uint8 `[*experts, *outputs, bytes]`."""

    kind: Type
    rows: np.ndarray

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOATS

    @property
    def shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_from_byte_shape(self.rows.shape, self.kind)

    @property
    def becomes_int8(self) -> bool:
        """Whether it is a matrix or a stack whose codes no format holds."""
        return self.rows.ndim in (2, 3) and not self.is_float and self.kind not in _FORMATS

    def decode(self, release: Callable[[], None] = lambda: None) -> np.ndarray | QArray:
        """Returns a vector or `[*experts, inputs, outputs]`.

        `release` is called after each strip, to free the pages that it was read from.
        """
        if self.is_float or self.rows.ndim not in (2, 3):
            floats = _dequantize(self.rows, self.kind)
            return floats.mT if floats.ndim > 1 else floats
        kind = Type.Q8_0 if self.becomes_int8 else self.kind
        format = _FORMATS[kind]
        if kind == Type.Q4_1:
            is_asym = all(map(_has_whole_zeros, self._strips(release)))
            format = Format.parse("int4/asym" if is_asym else "int4/affine")
        strips = (
            _from_blocks(_to_q8_0(rows, self.kind) if self.becomes_int8 else rows, kind, format)
            for rows in self._strips(release)
        )
        *stack, outputs, inputs = self.shape
        with np.errstate(all="ignore"):  # `join_strips` refuses scales that are not finite.
            return join_strips(format, (*stack, inputs, outputs), strips)

    def as_int8(self) -> "Stored":
        rows = np.concatenate([_to_q8_0(rows, self.kind) for rows in self._strips(lambda: None)])
        return Stored(Type.Q8_0, rows.reshape(*self.rows.shape[:-1], -1))

    def _strips(self, release: Callable[[], None]) -> Iterator[np.ndarray]:
        for index in np.ndindex(self.rows.shape[:-2]):
            for part in strip_slices(*self.shape[-2:]):
                yield self.rows[index][part]
                release()


def to_blocks(w: QArray) -> np.ndarray:
    """Returns uint8 `[*experts, outputs, bytes]` for a weight whose format has a twin."""
    kind, (codes, scales, zeros) = TYPES[weight_spelling(w.format)], to_codes(w)
    codes = codes.reshape(*codes.shape[:-1], -1, BLOCK)
    fields = [scales] if zeros is None else [scales, -scales * zeros]
    fields = [np.ascontiguousarray(field)[..., None].view(np.uint8) for field in fields]
    if kind == Type.Q8_0:
        fields.append(codes ^ 0x80)  # From an offset of 128 to two's complement.
    else:
        if kind in _WITH_FIFTH_BITS:
            fields.append(np.packbits(codes >> 4, axis=-1, bitorder="little"))
        low, high = np.split(codes & 0xF, 2, axis=-1)
        fields.append(low | high << 4)
    return np.concatenate(fields, axis=-1).reshape(*codes.shape[:-2], -1)


def _to_q8_0(rows: np.ndarray, kind: Type) -> np.ndarray:
    with np.errstate(all="ignore"):  # Scales that are not finite are refused when decoded.
        return gguf.quantize(np.asarray(_dequantize(rows, kind), np.float32), Type.Q8_0)


def _from_blocks(rows: np.ndarray, kind: Type, format: Format) -> Arrays:
    blocks = rows.reshape(len(rows), -1, gguf.GGML_QUANT_SIZES[kind][1])
    read = k_quants.read_blocks if kind in k_quants.FORMATS else _read_blocks
    codes, scales, offsets = read(blocks, kind)
    scales, zeros = scales.reshape(len(rows), -1), None
    codes = codes.reshape(*scales.shape, -1)
    if offsets is not None and has_float_zeros(format):
        scales, zeros = _as_float_zeros(codes, scales, offsets.reshape(scales.shape))
    elif offsets is not None:
        zeros = _whole_zeros(scales, offsets)
    return {"codes": codes.reshape(len(rows), -1), "scales": scales, "zeros": zeros}


def _read_blocks(blocks: np.ndarray, kind: Type) -> k_quants.BlockFields:
    """Undoes `to_blocks`."""
    if kind == Type.Q8_0:
        codes = blocks[..., 2:] ^ 0x80
    else:
        codes = k_quants.bit_fields(blocks[..., -16:], 4, 16)
        if kind in _WITH_FIFTH_BITS:
            codes |= np.unpackbits(blocks[..., -20:-16], axis=-1, bitorder="little") << 4
    scales = blocks[..., 0] if kind == Type.MXFP4 else k_quants.half_at(blocks, 0)
    return codes, scales, k_quants.half_at(blocks, 2) if kind in _WITH_OFFSETS else None


def _has_whole_zeros(rows: np.ndarray) -> bool:
    """Whether these Q4_1 blocks are exactly int4/asym."""
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[Type.Q4_1][1])
    scales, offsets = k_quants.half_at(blocks, 0), k_quants.half_at(blocks, 2)
    with np.errstate(all="ignore"):
        return np.array_equal(-scales.astype(np.float32) * _whole_zeros(scales, offsets), offsets)


def _whole_zeros(scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    return np.nan_to_num(-offsets / scales.astype(np.float32)).clip(0, 15).astype(np.uint8)


def _as_float_zeros(
    codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Turns `scale * code + offset` into `scale * (code - zero)`. It may overwrite `codes`."""
    steps = scales.astype(np.float32)
    zeros = -offsets / steps
    is_flat = np.isfinite(steps) & ~(np.abs(zeros) < _MAX_ZERO)  # Such a group is its offset.
    codes[is_flat] = 1
    scales, zeros = np.where(is_flat, offsets, scales), np.where(is_flat, 0, zeros)
    return scales.astype(np.float16), zeros.astype(np.float16)


def _dequantize(rows: np.ndarray, kind: Type) -> np.ndarray:
    if kind in _FLOATS:
        return rows.view(_FLOATS[kind])
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(rows, kind)
    except NotImplementedError:
        raise InputError(f"The gguf package cannot decode {kind.name}. Use another type.") from None
