"""Loads the native kernels, chooses among their instruction sets, and calls them."""

import collections
import ctypes
import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bitfold.formats import Format, QArray
from bitfold.formats.format import CHANNELS
from bitfold.formats.grids import E4M3, E8M0, GRIDS

_OPS = ("matmul", "lookup", "attention", "nearest")  # As `Op` in kernels/cpu/ffi.cc.
_SCALES = (np.dtype(np.float16), E8M0, E4M3)  # In the order of `Scales` in kernels/cpu/kernels.h.
_MAX_THREADS = 256


def kernels() -> str:
    """Names the path in use: an instruction set, or "jax" for the plain definitions."""
    forced = os.environ.get("BITFOLD_KERNELS", "").strip().lower()
    if forced == "jax" or (not forced and jax.default_backend() != "cpu"):
        return "jax"
    if forced and forced not in targets():
        raise ValueError(
            f"BITFOLD_KERNELS is {forced!r}, but this machine runs {', '.join(targets())} and jax."
        )
    return forced or targets()[0]


@functools.cache
def targets() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU runs, fastest first."""
    return tuple(_library().bitfold_targets().decode().split())


def threads() -> int:
    """Returns how many threads a kernel uses, the caller's included."""
    return _library().bitfold_threads()


def kernel_calls() -> collections.Counter[str]:
    """Counts the native calls that have run so far, by operation."""
    return collections.Counter({op: _library().bitfold_calls(i) for i, op in enumerate(_OPS)})


def reads(format: Format) -> bool:
    """Whether the kernels can read this format: but for nvfp4, a block has one scale."""
    return format.group is None or format.group % GRIDS[format.grid].group == 0


def call(
    op: str, target: str, shapes: Sequence[Any], *operands: Any, **attributes: Any
) -> list[jax.Array]:
    """Calls a kernel whose results have the given shapes. A bare shape means float32."""
    _library()
    types = [jax.ShapeDtypeStruct(s, np.float32) if isinstance(s, tuple) else s for s in shapes]
    results = jax.ffi.ffi_call(f"bitfold_{op}", types)(*operands, target=target, **attributes)
    # Inside shard_map, a foreign call forgets which mesh axes its operands vary over.
    varying = frozenset().union(*(jax.typeof(operand).mat.varying for operand in operands))
    return [
        jax.lax.pcast(y, tuple(missing), to="varying")
        if (missing := varying - jax.typeof(y).mat.varying)
        else y
        for y in results
    ]


def describe(weights: Sequence[QArray]) -> dict[str, np.ndarray]:
    """Returns the attributes from which `ReadWeight` in kernels/cpu/ffi.cc learns formats."""
    formats, tables = [], []
    for w in weights:
        grid = GRIDS[w.format.grid]
        levels = 2 if grid.is_float8 else 1 if grid.table else 0  # `Levels` in kernels.h.
        formats += [grid.bits, min(w.format.group or 0, 2**30), w.format.zero_point, levels]
        formats += [_SCALES.index(grid.scale_type), CHANNELS.index(w.format.channels)]
        tables += [*(grid.levels if levels == 1 else [0] * 16), grid.unit]
    return {"formats": np.array(formats, np.int32), "tables": np.array(tables, np.float32)}


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("bitfold._kernels")
    if spec is None:
        raise ImportError("bitfold's kernels are not built. Install it with `pip install .`.")
    library = ctypes.CDLL(spec.origin)
    library.bitfold_targets.restype = ctypes.c_char_p
    library.bitfold_calls.restype = ctypes.c_int64
    if count := os.environ.get("BITFOLD_THREADS", "").strip():
        if not count.isdecimal() or not 1 <= int(count) <= _MAX_THREADS:
            raise ValueError(f"BITFOLD_THREADS is {count!r}. Give it 1 to {_MAX_THREADS}.")
        library.bitfold_set_threads(int(count))
    for op in _OPS:
        handler = jax.ffi.pycapsule(getattr(library, f"bitfold_{op}"))
        jax.ffi.register_ffi_target(f"bitfold_{op}", handler, platform="cpu")
    return library
