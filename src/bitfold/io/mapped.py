"""Reads files through memory maps, so that a checkpoint need not fit in memory."""

import json
import math
import mmap
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from bitfold.caller import warn
from bitfold.errors import InputError

FLOATS = {"F16": np.float16, "BF16": jnp.bfloat16, "F32": np.float32, "F64": np.float64}
DTYPES = FLOATS | {
    "I8": np.int8,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
    "F8_E4M3": jnp.float8_e4m3fn,
}
_LEAST_SUSPECT = 1 << 15  # Bytes. A smaller file may well end in a bias of zeros.


def warn_of_zeros(path: Path) -> None:
    """For a file without checksums. A copy that is cut short can leave its end as zeros."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(size - size // 10)
        blocks = iter(lambda: file.read(1 << 16), b"")
        if size >= _LEAST_SUSPECT and not any(block.strip(b"\0") for block in blocks):
            warn(
                f"The last tenth of {path} is all zeros. If a copy was interrupted, copy it again."
            )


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
        warn_of_zeros(path)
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

        return {name: view(entry) for name, entry in header.items()}
