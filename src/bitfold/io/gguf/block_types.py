"""Turns packed weights into GGUF's blocks, and back.

A block holds 32 weights of one output: its scale, then any offset and fifth bits, and then the
codes. Below 8 bits, byte `j` has code `j` in its low half and code `j + 16` in its high half.
"""

import dataclasses

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from bitfold.errors import InputError
from bitfold.formats import BLOCK, Format, QArray
from bitfold.formats.format import weight_spelling
from bitfold.formats.stored import from_codes, to_codes
from bitfold.io.export_targets import GGUF_TWINS
from bitfold.io.gguf import k_quants

TYPES = {format: Type[name] for format, name in GGUF_TWINS.items()}
_FORMATS = {kind: Format.parse(format) for format, kind in TYPES.items()} | k_quants.FORMATS
_WITH_OFFSETS, _WITH_FIFTH_BITS = (Type.Q4_1, Type.Q5_1), (Type.Q5_0, Type.Q5_1)
_LARGEST_ZERO = 2**15
_FLOATS = {Type.F16: np.float16, Type.BF16: jnp.bfloat16, Type.F32: np.float32}
_WEIGHTS_AT_ONCE = 2**22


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

    def decode(self) -> tuple[np.ndarray | QArray, bool]:
        """Returns a vector or `[*experts, inputs, outputs]`, and whether it keeps its codes.

        A matrix that no format holds is rounded to int8.
        """
        if self.is_float or self.rows.ndim not in (2, 3):
            floats = (
                self.rows.view(_FLOATS[self.kind])
                if self.is_float
                else _dequantize(self.rows, self.kind)
            )
            return floats.mT if floats.ndim > 1 else floats, True
        if self.kind in _FORMATS:
            return _from_blocks(self.rows, self.kind), True
        return self.as_int8().decode()[0], False

    def as_int8(self) -> "Stored":
        rows = self.rows.reshape(-1, self.rows.shape[-1])
        step = max(1, _WEIGHTS_AT_ONCE // self.shape[-1])
        with np.errstate(all="ignore"):  # Scales that are not finite are refused when decoded.
            pieces = [
                gguf.quantize(_dequantize(rows[start : start + step], self.kind), Type.Q8_0)
                for start in range(0, len(rows), step)
            ]
        return Stored(Type.Q8_0, np.concatenate(pieces).reshape(*self.rows.shape[:-1], -1))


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


def _from_blocks(rows: np.ndarray, kind: Type) -> QArray:
    blocks = rows.reshape(*rows.shape[:-1], -1, gguf.GGML_QUANT_SIZES[kind][1])
    read = k_quants.read_blocks if kind in k_quants.FORMATS else _read_blocks
    format, zeros = _FORMATS[kind], None
    with np.errstate(all="ignore"):  # `from_codes` refuses scales that are not finite.
        codes, scales, offsets = read(blocks, kind)
        scales = scales.reshape(*rows.shape[:-1], -1)
        codes = codes.reshape(*scales.shape, -1)
        if offsets is not None:
            scales, zeros = _as_zero_points(codes, scales, offsets.reshape(scales.shape), format)
            format = dataclasses.replace(format, zero_point=zeros.dtype == np.uint8 or "float")
    return from_codes(format, codes.reshape(*rows.shape[:-1], -1), scales=scales, zeros=zeros)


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


def _as_zero_points(
    codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray, format: Format
) -> tuple[np.ndarray, np.ndarray]:
    """Turns `scale * code + offset` into `scale * (code - zero)`. It may overwrite `codes`."""
    steps = scales.astype(np.float32)
    zeros = -offsets / steps
    whole = np.nan_to_num(zeros).clip(0, 2**format.bits - 1).astype(np.uint8)
    if format.bits == 4 and np.array_equal(-steps * whole, offsets):  # It was int4/asym.
        return scales, whole
    is_flat = np.isfinite(steps) & ~(np.abs(zeros) < _LARGEST_ZERO)  # Such a group is its offset.
    codes[is_flat] = 1
    scales, zeros = np.where(is_flat, offsets, scales), np.where(is_flat, 0, zeros)
    return scales.astype(np.float16), zeros.astype(np.float16)


def _dequantize(rows: np.ndarray, kind: Type) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(rows, kind)
    except NotImplementedError:
        raise InputError(f"The gguf package cannot decode {kind.name}. Use another type.") from None
