"""Named arrays, packed or plain, in one safetensors file.

The header's metadata has one key, `bitfold`, so that equal contents give equal bytes. It holds
JSON: the format `version`, the caller's `metadata`, and an entry under `tensors` for each name. A
packed weight's arrays are stored as `<name>:<part>`. `crc32` has a checksum for each stored array.
Files from before there were checksums lack it.

Version 2 adds LoRA factors, as two more parts of a packed weight, and tiers, whose parts are
`<index>.<part>` and `means`. A file without either is version 1.
"""

import errno
import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from bitfold import meshes
from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import from_stored, to_stored
from bitfold.formats.tiers import Tiered
from bitfold.io.atomic import atomic_file
from bitfold.io.mapped import MappedFiles
from bitfold.io.paths import StrPath, expanded
from bitfold.transform.hooks.hooked import refuse_hooks
from bitfold.transform.hooks.low_rank import LowRank, check_finite

VERSION = 2
_FACTORS = "lora_a", "lora_b"


def write_tensors(
    path: StrPath, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None
) -> None:
    """Writes arrays and `QArray`s by name, atomically.

    An existing file is replaced only if bitfold wrote it.
    If they span processes, all must call this, and the first one writes.
    """
    refuse_hooks([w for w in tensors.values() if not isinstance(w, LowRank)])
    arrays: dict[str, np.ndarray] = {}
    entries: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, QArray | LowRank):
            parts, description = _to_parts(name, tensor)
            entries[name] = {"packed": description, "parts": list(parts)}
            stored = {f"{name}:{part}": array for part, array in parts.items()}
        else:
            array = meshes.to_host(tensor)
            entries[name] = {"dtype": array.dtype.name}
            stored = {name: array.view(np.uint8) if _is_narrow(array.dtype) else array}
        if clash := arrays.keys() & stored.keys():
            raise InputError(f"Two tensors would be stored as {min(clash)}. Rename one of them.")
        # safetensors writes an array's memory as it lies, whatever its strides.
        arrays.update({key: np.asarray(array, order="C") for key, array in stored.items()})
    version = VERSION if any(isinstance(w, LowRank | Tiered) for w in tensors.values()) else 1
    header = {"version": version, "metadata": dict(metadata or {}), "tensors": entries}
    header["crc32"] = {key: _checksum(array) for key, array in arrays.items()}

    def write() -> None:
        if (old := expanded(path)).is_file() and old.stat().st_size and read_metadata(old) is None:
            raise FileExistsError(
                f"{path} exists, and is not an intact file of bitfold's, so it is not replaced. "
                "Choose another name, or remove it."
            )
        with atomic_file(path, size=sum(array.nbytes for array in arrays.values())) as draft:
            try:
                safetensors.numpy.save_file(arrays, draft, {"bitfold": json.dumps(header)})
            except safetensors.SafetensorError as error:
                raise OSError(errno.EIO, str(error).rpartition(": ")[2], str(draft)) from None

    meshes.write_once(write, tensors)


def read_tensors(path: StrPath) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns what `write_tensors` wrote: NumPy arrays and `QArray`s by name, and the metadata."""
    if not (path := expanded(path)).is_file():
        raise FileNotFoundError(f"There is no file at {path}.")
    try:
        # Mapping the file instead would keep its pages resident beside the arrays made from them.
        with safetensors.safe_open(path, "np", backend="pread") as file:
            header = _read_header(path, file)
            if "crc32" not in header:
                MappedFiles().read_safetensors(path)  # Looks for an interrupted copy.
            tensors = {
                name: _read_tensor(path, file, name, entry, header.get("crc32"))
                for name, entry in header["tensors"].items()
            }
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{path} is truncated or is not a safetensors file ({error}). Copy or save it again."
        ) from None
    return tensors, header["metadata"]


def read_metadata(path: Path) -> dict[str, str] | None:
    """Returns only the metadata that `write_tensors` wrote, or None for any other file."""
    try:
        with safetensors.safe_open(path, "np") as file:
            return dict(_read_header(path, file)["metadata"])
    except (safetensors.SafetensorError, InputError):
        return None


def _to_parts(name: str, w: QArray | LowRank) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if isinstance(w, QArray):
        return to_stored(w)
    (parts, description), factors = to_stored(w.weight), [*map(meshes.to_host, w.factors())]
    check_finite(name, factors)
    return parts | dict(zip(_FACTORS, factors, strict=True)), description


def _read_header(path: StrPath, file: Any) -> dict[str, Any]:
    text = (file.metadata() or {}).get("bitfold")
    if text is None:
        raise InputError(f"{path} was not written by bitfold. Quantize the model and save it.")
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    match header:
        case {"version": int(version)} if version > VERSION:
            raise InputError(
                f"{path} has format version {version}, and this bitfold reads up to {VERSION}. "
                "Upgrade bitfold."
            )
        case {"version": int(), "metadata": dict(), "tensors": dict()}:
            return header
    raise InputError(f"{path} has a damaged header. Copy or save it again.")


def _read_tensor(
    path: StrPath, file: Any, name: str, entry: Any, checksums: Any
) -> np.ndarray | QArray | LowRank:
    def read(key: str) -> np.ndarray:
        array = file.get_tensor(key)
        if checksums is not None and checksums[key] != _checksum(array):
            raise InputError("Its checksum is wrong, as after an interrupted copy. Copy it again.")
        return array

    try:
        if "packed" in entry:
            parts = {part: read(f"{name}:{part}") for part in entry["parts"]}
            factors = [parts.pop(part) for part in _FACTORS if part in parts]
            w = from_stored(parts, entry["packed"])
            return LowRank.of(w, *factors) if factors else w
        array, dtype = read(name), jnp.dtype(entry["dtype"])
        return array.view(dtype) if _is_narrow(dtype) else array
    except (KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{name} in {path} is damaged: {error}") from None


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _is_narrow(dtype: np.dtype) -> bool:
    """Whether this is a type such as float8 or int4, which safetensors cannot read into NumPy."""
    return dtype.itemsize == 1 and dtype.name not in ("bool", "int8", "uint8")
