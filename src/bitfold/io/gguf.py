"""Writes GGUF, llama.cpp's file format. Packed weights keep their codes and scales exactly."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import gguf
import jax
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType as FileType

from bitfold.formats import QArray
from bitfold.io.atomic import StrPath, atomic_file

_BLOCK = 32
_TYPES = {
    "int4": Type.Q4_0,
    "int5": Type.Q5_0,
    "int8": Type.Q8_0,
    "nl4": Type.IQ4_NL,
    "mxfp4": Type.MXFP4,
}
_FILE_TYPES = {
    Type.F32: FileType.ALL_F32,
    Type.F16: FileType.MOSTLY_F16,
    Type.Q4_0: FileType.MOSTLY_Q4_0,
    Type.Q5_0: FileType.MOSTLY_Q5_0,
    Type.Q8_0: FileType.MOSTLY_Q8_0,
    Type.IQ4_NL: FileType.MOSTLY_IQ4_NL,
    Type.MXFP4: FileType.MOSTLY_MXFP4_MOE,
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A vector or an `[inputs, outputs]` matrix, to be written under `name`.

    Attributes:
      source: what errors call it.
      order: for each output in the file, the output of `weight` that it is.
      float_type: its type if it is not packed.
    """

    name: str
    source: str
    weight: QArray | jax.Array | np.ndarray
    order: np.ndarray | None = None
    float_type: Type = Type.F32


def write_gguf(
    path: StrPath,
    architecture: str,
    describe: Callable[[gguf.GGUFWriter], None],
    tensors: Sequence[Tensor],
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Writes the file atomically, encoding a tensor at a time. `describe` adds the metadata."""
    types = [_type_of(tensor) for tensor in tensors]
    usual = collections.Counter(
        kind for tensor, kind in zip(tensors, types, strict=True) if tensor.weight.ndim == 2
    )
    writer = gguf.GGUFWriter(None, architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_file_type(_FILE_TYPES[max(usual, key=usual.__getitem__, default=Type.F32)])
    describe(writer)
    for tensor, kind in zip(tensors, types, strict=True):
        shape = gguf.quant_shape_to_byte_shape(tensor.weight.shape[::-1], kind)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    with atomic_file(path) as draft:
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for done, (tensor, kind) in enumerate(zip(tensors, types, strict=True), start=1):
                w = tensor.weight
                rows = _blocks(w, kind) if isinstance(w, QArray) else _floats(tensor, kind)
                writer.write_tensor_data(rows if tensor.order is None else rows[tensor.order])
                if progress:
                    progress(done, len(tensors))
        finally:
            writer.close()


def _type_of(tensor: Tensor) -> Type:
    w = tensor.weight
    if not isinstance(w, QArray):
        return tensor.float_type
    if str(w.format) not in _TYPES:
        raise ValueError(
            f"{tensor.source} is {w.format}, which GGUF cannot hold. "
            f"Quantize to one of {', '.join(_TYPES)}."
        )
    if w.format.fixed_bits:
        raise ValueError(
            f"{tensor.source} has {w.format.activations} activations, whose step GGUF cannot hold. "
            'Train with activations="int8".'
        )
    if type(w) is not QArray:
        raise TypeError(f"{tensor.source} has LoRA factors. Export the model without them.")
    if w.ndim != 2 or w.axes != (0,):
        raise ValueError(f"{tensor.source} must be a matrix packed along axis 0, not {w}.")
    if w.depth % _BLOCK:
        raise ValueError(
            f"{tensor.source} has {w.depth} inputs, and GGUF's blocks need a multiple of {_BLOCK}. "
            "Export the float model."
        )
    return _TYPES[str(w.format)]


def _floats(tensor: Tensor, kind: Type) -> np.ndarray:
    dtype = np.float16 if kind == Type.F16 else np.float32
    with np.errstate(over="ignore"):
        rows = np.asarray(tensor.weight).T.astype(dtype, order="C")
    if not np.isfinite(rows).all():
        raise ValueError(
            f"{tensor.source} is not finite in {kind.name}: it holds NaN, infinity or too large a "
            "value. Check the checkpoint."
        )
    return rows


def _blocks(w: QArray, kind: Type) -> np.ndarray:
    """Returns uint8 `[outputs, blocks, bytes]`: in each block the scale, then the codes."""
    codes, scales, _ = jax.device_get(_unpack(w))
    codes = codes.reshape(len(codes), -1, _BLOCK)
    fields = [np.ascontiguousarray(scales)[..., None].view(np.uint8)]
    if kind == Type.Q8_0:
        fields.append(codes ^ 0x80)  # From an offset of 128 to two's complement.
    else:
        if kind == Type.Q5_0:
            fields.append(np.packbits(codes >> 4, axis=-1, bitorder="little"))
        low, high = np.split(codes & 0xF, 2, axis=-1)
        fields.append(low | high << 4)
    return np.concatenate(fields, axis=-1)


_unpack = jax.jit(QArray.unpack)
