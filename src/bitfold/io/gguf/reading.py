"""Parses a GGUF file's header, trusting none of its sizes.

The gguf package's reader has no limits, and takes seconds over a vocabulary.
"""

import math
import struct
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value

from bitfold.errors import InputError
from bitfold.io.gguf.block_types import Stored
from bitfold.io.mapped import refuse_zeroed

MAX_HEADER_BYTES, MAX_STRINGS, MAX_ENTRIES = 64 << 20, 2**21, 2**16
_DAMAGED = "Download or write it again."


def read_gguf(data: np.ndarray) -> tuple[dict[str, Any], dict[str, Stored]]:
    """Returns the metadata and the tensors in a file's bytes, of which they are views."""
    header = _Header(data)
    if bytes(data[:4]) != b"GGUF":
        raise InputError("It is a file, but not GGUF. Give the folder that holds config.json.")
    header.take(4)
    if (version := header.number("<I")) not in (2, 3):
        raise InputError(f"It has GGUF version {version}. Only little-endian 2 and 3 are read.")
    tensor_count, key_count = header.number("<Q"), header.number("<Q")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise InputError(f"It claims over {MAX_ENTRIES} tensors or keys. {_DAMAGED}")
    pairs = [(header.string(), header.value()) for _ in range(key_count)]
    entries = [(header.string(), header.tensor()) for _ in range(tensor_count)]
    metadata, places = dict(pairs), dict(entries)
    if (len(metadata), len(places)) != (key_count, tensor_count):
        raise InputError(f"It names a key or a tensor twice. {_DAMAGED}")

    alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 8 or alignment.bit_count() != 1:
        raise InputError(f"Its general.alignment is not a power of two from 8 up. {_DAMAGED}")
    body = data[header.position + -header.position % alignment :]
    tensors, end = {}, 0
    for name, (offset, kind, shape) in sorted(places.items(), key=lambda item: item[1]):
        if offset < end or offset % alignment:
            raise InputError(f"Its tensor {name} is misaligned or overlaps another. {_DAMAGED}")
        if (end := offset + math.prod(shape)) > len(body):
            raise InputError(f"It is truncated: {name} reaches past its end. {_DAMAGED}")
        tensors[name] = Stored(kind, body[offset:end].reshape(shape))
    refuse_zeroed("It", {name: tensor.rows for name, tensor in tensors.items()})
    return metadata, tensors


class _Header:
    def __init__(self, data: np.ndarray) -> None:
        self._data, self._strings = data.data, 0
        self.position = 0

    def take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise InputError(f"It is truncated, or its header has a wrong size. {_DAMAGED}")
        if self.position > MAX_HEADER_BYTES:
            raise InputError(f"Its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB.")
        return self._data[start : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack(code, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return str(self.take(self.number("<Q")), "utf-8", "replace")

    def array(self, kind: Value, count: int) -> np.ndarray:
        if (dtype := gguf.GGUFReader.gguf_scalar_to_np.get(kind)) is None:
            raise InputError(f"Its header has a value of the unsupported type {kind}. {_DAMAGED}")
        return np.frombuffer(self.take(count * np.dtype(dtype).itemsize), dtype)

    def value(self) -> Any:
        """Returns a number, a string, a list of strings, or a NumPy array."""
        if (kind := self.number("<I")) != Value.ARRAY:
            return self.string() if kind == Value.STRING else self.array(kind, 1).item()
        kind, count = self.number("<I"), self.number("<Q")
        if kind != Value.STRING:
            return self.array(kind, count)
        self._strings += count
        if self._strings > MAX_STRINGS:
            raise InputError(f"Its header claims over the limit of {MAX_STRINGS} strings.")
        return [self.string() for _ in range(count)]

    def tensor(self) -> tuple[int, Type, tuple[int, ...]]:
        """Returns the offset, the type, and the shape of the bytes."""
        if not 1 <= (rank := self.number("<I")) <= 4:
            raise InputError(f"It has a tensor of {rank} dimensions. {_DAMAGED}")
        in_features, *others = (self.number("<Q") for _ in range(rank))
        kind, offset = self.number("<I"), self.number("<Q")
        if kind not in gguf.GGML_QUANT_SIZES:
            raise InputError(
                f"It has a tensor of the unknown type {kind}. Try a newer gguf package."
            )
        block, size = gguf.GGML_QUANT_SIZES[kind]
        if in_features % block or 0 in (in_features, *others):
            raise InputError(f"It has a tensor that is not made of whole blocks. {_DAMAGED}")
        return offset, Type(kind), (*others[::-1], in_features // block * size)
