"""Loads the native kernels, chooses among their instruction sets, and calls them."""

import collections
import ctypes
import functools
import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bitfold._compat.tracers import exporting, vary_over, varying_axes
from bitfold.formats import Format, QArray
from bitfold.formats.format import CHANNELS
from bitfold.formats.levels import E4M3, E8M0, LEVEL_SETS
from bitfold.formats.stored import check_dtypes

CUDA = "cuda"
_MODULE, _CUDA_MODULE = "bitfold._kernels", "bitfold._cuda"
_CUDA_OPS = ("matmul", "rotation", "nearest")  # As `Op` in kernels/cuda/ffi.cc.
_OPS = ("matmul", "lookup", "attention", "nearest")  # As `Op` in kernels/cpu/ffi.cc.
_SCALES = (np.dtype(np.float16), E8M0, E4M3)  # In the order of `Scales` in kernels/weight.h.
_MAX_THREADS = 256
_NOT_BUILT = (
    "bitfold was installed without its kernels, so it is on the slow path: models are smaller, but "
    "run in plain JAX. Unset CXX or name a working C++17 compiler in it, and install bitfold again."
)

_loaded: list[tuple[ctypes.CDLL, Sequence[str]]] = []


def kernels() -> str:
    """Names the path in use: an instruction set, "cuda", or "jax" for the plain definitions."""
    forced = os.environ.get("BITFOLD_KERNELS", "").strip().lower()
    if exporting.value or forced == "jax" or (not forced and jax.default_backend() != "cpu"):
        return "jax"
    if forced == CUDA:
        _cuda_library()
        return CUDA
    if not forced and not is_built():
        _say_slow()
        return "jax"
    if forced and forced not in targets():
        known = ", ".join(targets()) or "no kernels"
        raise ValueError(f"BITFOLD_KERNELS is {forced!r}, but this machine runs {known} and jax.")
    return forced or targets()[0]


def cpu_kernels() -> str:
    """As `kernels`, for an operation that has none on a GPU."""
    return "jax" if (target := kernels()) == CUDA else target


@functools.cache
def is_built() -> bool:
    """Whether the kernels were compiled. Installing without a compiler leaves them out."""
    return importlib.util.find_spec(_MODULE) is not None


def is_bare() -> bool:
    """Whether XLA has to do without kernels, and so is fastest with float activations."""
    return exporting.value or not is_built()


@functools.cache
def targets() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU runs, fastest first."""
    return tuple(_library().bitfold_targets().decode().split()) if is_built() else ()


def threads() -> int:
    """Returns how many threads a kernel uses, the caller's included, or 0 if there are none."""
    return _library().bitfold_threads() if is_built() else 0


def kernel_calls() -> collections.Counter[str]:
    """Counts the native calls that have run so far, by operation."""
    counts: collections.Counter[str] = collections.Counter()
    for library, ops in _loaded:
        counts.update({op: library.bitfold_calls(index) for index, op in enumerate(ops)})
    return counts


def reads(format: Format) -> bool:
    """Whether the kernels can read this format: but for nvfp4, a block has one scale."""
    return format.group is None or format.group % LEVEL_SETS[format.grid].group == 0


def call(
    op: str, target: str, shapes: Sequence[Any], *operands: Any, **attributes: Any
) -> list[jax.Array]:
    """Calls a kernel whose results have the given shapes. A bare shape means float32."""
    if target == CUDA:
        name = f"bitfold_{op}_cuda"
    else:
        _library()
        name, attributes = f"bitfold_{op}", {"target": target, **attributes}
    types = [jax.ShapeDtypeStruct(s, np.float32) if isinstance(s, tuple) else s for s in shapes]
    results = jax.ffi.ffi_call(name, types)(*operands, **attributes)
    # Inside shard_map, a foreign call forgets which mesh axes its operands vary over.
    varying = frozenset().union(*(varying_axes(jax.typeof(operand)) for operand in operands))
    return [vary_over(y, varying) for y in results]


def describe(weights: Sequence[QArray]) -> dict[str, np.ndarray]:
    """Returns the attributes from which `ReadWeight` in kernels/operands.h learns formats."""
    formats, tables = [], []
    for w in weights:
        check_dtypes(w)
        level_set = LEVEL_SETS[w.format.grid]
        levels = 2 if level_set.is_float8 else 1 if level_set.table else 0  # `Levels` in weight.h.
        formats += [level_set.bits, min(w.format.group or 0, 2**30), w.format.zero_point, levels]
        formats += [_SCALES.index(level_set.scale_type), CHANNELS.index(w.format.channels)]
        tables += [*(level_set.levels if levels == 1 else [0] * 16), level_set.unit]
    return {"formats": np.array(formats, np.int32), "tables": np.array(tables, np.float32)}


@functools.cache
def _say_slow() -> None:
    warnings.warn(_NOT_BUILT, stacklevel=1)


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(_MODULE)
    assert spec is not None
    count = os.environ.get("BITFOLD_THREADS", "").strip()
    if count and not (count.isdecimal() and 1 <= int(count) <= _MAX_THREADS):
        raise ValueError(f"BITFOLD_THREADS is {count!r}. Give it 1 to {_MAX_THREADS}.")
    library = _register(spec.origin, _OPS, "", "cpu")
    library.bitfold_targets.restype = ctypes.c_char_p
    if count:
        library.bitfold_set_threads(int(count))
    return library


@functools.cache
def _cuda_library() -> ctypes.CDLL:
    if jax.default_backend() != "gpu":
        raise ValueError(
            f"BITFOLD_KERNELS is 'cuda', but JAX runs on the {jax.default_backend()}. "
            "It needs an NVIDIA GPU, and bitfold's `cuda` extra."
        )
    if (spec := importlib.util.find_spec(_CUDA_MODULE)) is None:
        raise ValueError(
            "BITFOLD_KERNELS is 'cuda', but those kernels were not built. Put nvcc on the path, "
            "and install bitfold again."
        )
    return _register(spec.origin, _CUDA_OPS, "_cuda", "CUDA")


def _register(path: str | None, ops: Sequence[str], suffix: str, platform: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library.bitfold_calls.restype = ctypes.c_int64
    for name in (f"bitfold_{op}{suffix}" for op in ops):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform)
    _loaded.append((library, ops))
    return library
