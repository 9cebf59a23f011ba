"""Reads files through memory maps, so that a checkpoint need not fit in memory."""

import itertools
import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from bitfold.errors import InputError

FLOATS = {"F16": np.float16, "BF16": jnp.bfloat16, "F32": np.float32, "F64": np.float64}
DTYPES = FLOATS | {
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": jnp.float8_e4m3fn,
}
_MAX_ZERO_MATRICES = 3  # At the end of a file. An MLP that was switched off has three.
_MIN_DENSE_ROWS, _ROW_END_BYTES = 8, 16


def refuse_zeroed(file: Path | str, tensors: Mapping[str, np.ndarray]) -> None:
    """Refuses a file without checksums in which an interrupted copy has left zeros.

    `tensors` are its bytes, `[*rows, bytes]`, in the file's order. Zeros that are meant, as in
    padded vocabularies and zero-initialized layers, fill whole rows or a few whole tensors.
    """
    padded = {name: x for name, x in tensors.items() if x.size and not _rows(x)[-1].any()}
    tail = itertools.takewhile(padded.__contains__, reversed(list(tensors)))
    matrices = [name for name in tail if tensors[name].ndim > 1]  # The last one comes first.
    damaged = [name for name, x in padded.items() if _stops_inside_a_row(_rows(x))]
    # Zeros that begin in one matrix and fill the next are no padding either.
    runs_on = len(matrices) > 1 and not padded[matrices[0]].any() and padded[matrices[-1]].any()
    if runs_on or len(matrices) > _MAX_ZERO_MATRICES:
        damaged.append(matrices[-1])
    if damaged:
        raise InputError(
            f"{file} is damaged: its data turns to zeros at {damaged[0]}, as after an interrupted "
            "copy. Download or copy it again."
        )


def _rows(tensor: np.ndarray) -> np.ndarray:
    """A convolution's kernel has a row for each filter, since its last axis is too short."""
    return tensor.reshape((len(tensor), -1) if tensor.ndim == 4 else (-1, tensor.shape[-1]))


def _stops_inside_a_row(rows: np.ndarray) -> bool:
    """Whether the last row with any data ends in zeros, though no row before it does."""
    ends = rows[rows.any(axis=1), -_ROW_END_BYTES:].max(axis=1, initial=0)
    return len(ends) > _MIN_DENSE_ROWS and bool(ends[:-1].all() and not ends[-1])


class MappedFiles:
    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def release(self) -> None:
        """Lets go of the pages read so far, which would otherwise add up to the whole files."""
        for mapping in self._maps:
            mapping.madvise(mmap.MADV_DONTNEED)

    def read_bytes(self, path: Path) -> np.ndarray:
        if not path.stat().st_size:
            raise InputError(f"{path} is empty. Download or write it again.")
        with path.open("rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.frombuffer(self._maps[-1], np.uint8)

    def read_safetensors(self, path: Path) -> dict[str, Any]:
        """Returns views of the tensors of `DTYPES`, and for any other the name of its dtype."""
        try:
            with safetensors.safe_open(path, "np"):
                pass  # Opening checks the header against the file. Reading would copy tensors.
        except safetensors.SafetensorError as error:
            raise InputError(
                f"{path} is truncated or is not a safetensors file ({error}). Download it again."
            ) from None
        data = self.read_bytes(path)
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        header = json.loads(data[8:start].tobytes())
        header.pop("__metadata__", None)

        def view(entry: dict[str, Any]) -> np.ndarray | str:
            if entry["dtype"] not in DTYPES:
                return str(entry["dtype"])
            count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
            flat = np.frombuffer(data, DTYPES[entry["dtype"]], count, offset)
            return flat.reshape(entry["shape"])

        in_order = sorted(header, key=lambda name: header[name]["data_offsets"])
        views = {name: view(header[name]) for name in in_order}
        arrays = {n: x for n, x in views.items() if isinstance(x, np.ndarray) and x.ndim}
        refuse_zeroed(path, {name: x.view(np.uint8) for name, x in arrays.items()})
        return {name: views[name] for name in header}
