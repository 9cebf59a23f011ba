"""Writes a GGUF file, a tensor at a time."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator, Sequence

import gguf
import jax
import numpy as np
from gguf import GGMLQuantizationType as Type

from bitfold.formats.format import weight_spelling
from bitfold.formats.qarray import QArray
from bitfold.formats.strips import split_strips
from bitfold.io.atomic import atomic_file
from bitfold.io.export_targets import GGUF, as_rows, check_weight
from bitfold.io.gguf.block_types import TYPES, to_blocks
from bitfold.io.paths import StrPath

# Any other type of tensor gives its name to a file that mostly has it.
_FILE_TYPES = {Type.F32: "ALL_F32", Type.MXFP4: "MOSTLY_MXFP4_MOE"}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A vector, an `[inputs, outputs]` matrix or a stack of them, to be written.

    Attributes:
      names: those of its tensors in the file, which share its outputs equally, in turn.
      source: what errors call it.
      order: the index in `weight` of each output in the file.
      float_type: its type if it is not packed.
    """

    names: tuple[str, ...]
    source: str
    weight: QArray | jax.Array | np.ndarray
    order: np.ndarray | None = None
    float_type: Type = Type.F32

    @property
    def shape(self) -> tuple[int, ...]:
        """Of each part in the file, where outputs come before inputs."""
        *others, outputs = self.weight.shape
        return *others[:-1], outputs // len(self.names), *others[-1:]


def write_gguf(
    path: StrPath,
    writer: gguf.GGUFWriter,
    tensors: Sequence[Tensor],
    progress: Callable[[int, int], None] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Writes the file atomically, with the metadata that `writer` has been given."""
    types = [_type_of(tensor) for tensor in tensors]
    usual = statistics.mode(
        kind for t, kind in zip(tensors, types, strict=True) if len(t.shape) > 1
    )
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual.name}")])
    for tensor, kind in zip(tensors, types, strict=True):
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        for name in tensor.names:
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), int(np.prod(shape)), kind)
    size = sum(info.nbytes for info in writer.tensors[0].values())
    with atomic_file(path, overwrite, size=size) as draft:
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            [file] = writer.fout or []
            writer.write_padding(file, file.tell())
            for done, (tensor, kind) in enumerate(zip(tensors, types, strict=True), start=1):
                order = np.arange(tensor.weight.shape[-1]) if tensor.order is None else tensor.order
                for outputs in np.split(order, len(tensor.names)):
                    # The writer's own method goes through NumPy, whose errors omit what failed.
                    file.writelines(rows.tobytes() for rows in _encode(tensor, kind, outputs))
                    writer.write_padding(file, file.tell())
                if progress:
                    progress(done, len(tensors))
        finally:
            writer.close()


def _encode(tensor: Tensor, kind: Type, outputs: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the rows of these outputs, a strip at a time."""
    w, dtype = tensor.weight, np.float16 if kind == Type.F16 else np.float32
    for strip in split_strips(w, outputs) if w.ndim > 1 else [np.asarray(w)[outputs]]:
        yield to_blocks(strip) if isinstance(w, QArray) else as_rows(tensor.source, strip, dtype)


def _type_of(tensor: Tensor) -> Type:
    w = tensor.weight
    if not isinstance(w, QArray):
        return tensor.float_type
    check_weight(GGUF, tensor.source, w)
    return TYPES[weight_spelling(w.format)]
