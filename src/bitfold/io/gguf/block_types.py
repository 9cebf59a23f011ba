"""Turns packed weights into GGUF's blocks, and back.

A block holds 32 weights of one output: its scale, then Q4_1's offset or Q5_0's fifth bits, and then
the codes. Below 8 bits, byte `j` has code `j` in its low half and code `j + 16` in its high half.
"""

import dataclasses

import gguf
import jax.numpy as jnp
import numpy as np
from gguf import GGMLQuantizationType as Type

from bitfold.formats import BLOCK, Format, QArray
from bitfold.formats.format import weight_spelling
from bitfold.formats.stored import from_codes, to_codes
from bitfold.io.export_targets import GGUF_TWINS

TYPES = {format: Type[name] for format, name in GGUF_TWINS.items()}
_FORMATS = {kind: Format.parse(format) for format, kind in TYPES.items()}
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
        """Returns a vector or `[*experts, inputs, outputs]`, and whether it is exactly as stored.

        A matrix that no format holds is rounded to int8.
        """
        if self.is_float or self.rows.ndim not in (2, 3):
            floats = (
                self.rows.view(_FLOATS[self.kind])
                if self.is_float
                else _dequantize(self.rows, self.kind)
            )
            return floats.mT if floats.ndim > 1 else floats, True
        if self.kind in _FORMATS and (twin := _from_blocks(self.rows, self.kind)) is not None:
            return twin, True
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
        if kind == Type.Q5_0:
            fields.append(np.packbits(codes >> 4, axis=-1, bitorder="little"))
        low, high = np.split(codes & 0xF, 2, axis=-1)
        fields.append(low | high << 4)
    return np.concatenate(fields, axis=-1).reshape(*codes.shape[:-2], -1)


def _from_blocks(rows: np.ndarray, kind: Type) -> QArray | None:
    """Undoes `to_blocks`, or gives None for Q4_1 whose offsets are not whole steps."""
    blocks = rows.reshape(*rows.shape[:-1], -1, gguf.GGML_QUANT_SIZES[kind][1])

    def half(start: int) -> np.ndarray:
        return np.ascontiguousarray(blocks[..., start : start + 2]).view(np.float16)[..., 0]

    scales, zeros = blocks[..., 0] if kind == Type.MXFP4 else half(0), None
    if kind == Type.Q4_1:
        steps, offsets = scales.astype(np.float32), half(2)
        with np.errstate(all="ignore"):
            zeros = np.nan_to_num(-offsets / steps).clip(0, 15).astype(np.uint8)
            if not np.array_equal(-steps * zeros, offsets):
                return None
    if kind == Type.Q8_0:
        codes = blocks[..., 2:] ^ 0x80
    else:
        codes = np.concatenate([blocks[..., -16:] & 0xF, blocks[..., -16:] >> 4], axis=-1)
        if kind == Type.Q5_0:
            codes |= np.unpackbits(blocks[..., 2:6], axis=-1, bitorder="little") << 4
    return from_codes(
        _FORMATS[kind], codes.reshape(*rows.shape[:-1], -1), scales=scales, zeros=zeros
    )


def _dequantize(rows: np.ndarray, kind: Type) -> np.ndarray:
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(rows, kind)
    except NotImplementedError:
        raise ValueError(f"The gguf package cannot decode {kind.name}. Use another type.") from None
