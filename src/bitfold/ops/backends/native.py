"""Registers a library of kernels with XLA's FFI, and calls them."""

import collections
import ctypes
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bitfold._compat.tracers import all_varying_axes, vary_over
from bitfold.formats.format import CHANNELS, Format, zero_dtype
from bitfold.formats.layout import BLOCK
from bitfold.formats.levels import E4M3, E8M0, LEVEL_SETS
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import check_dtypes
from bitfold.ops.spans import Spans

_SCALES = (np.dtype(np.float16), E8M0, E4M3)  # In the order of `Scales` in kernels/weight.h.
_MAX_LEVELS = 64  # `kMaxLevels` in the same file.

_loaded: list[tuple[ctypes.CDLL, Sequence[str]]] = []


def register(path: str | None, ops: Sequence[str], suffix: str, platform: str) -> ctypes.CDLL:
    """Loads a library whose handlers are named `bitfold_<op><suffix>`."""
    library = ctypes.CDLL(path)
    library.bitfold_calls.restype = ctypes.c_int64
    for name in (f"bitfold_{op}{suffix}" for op in ops):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform)
    _loaded.append((library, ops))
    return library


def kernel_calls() -> collections.Counter[str]:
    """Counts the native calls that have run so far, by operation."""
    counts: collections.Counter[str] = collections.Counter()
    for library, ops in _loaded:
        counts.update({op: library.bitfold_calls(index) for index, op in enumerate(ops)})
    return counts


def format_obstacle(format: Format) -> str | None:
    """Returns the reason why no kernel can read this format, or None."""
    if (format.grid, format.group, format.zero_point) == ("int6", BLOCK // 2, False):
        return None  # The one format with two scales per block. It holds GGUF's Q6_K.
    is_readable = format.group is None or format.group % LEVEL_SETS[format.grid].group == 0
    return None if is_readable else f"the kernels need groups that are a multiple of {BLOCK}"


def matmul_obstacle(_: Any, options: Any, x: Any, sizes: Any, spans: Spans) -> str | None:
    return next(filter(None, (format_obstacle(span.weight.format) for span in spans)), None)


def call(
    name: str,
    shapes: Sequence[Any],
    *operands: Any,
    in_place: Any = None,
    **attributes: Any,
) -> list[jax.Array]:
    """Calls a handler whose results have the given shapes. A bare shape means float32.

    `in_place` maps an operand's index to that of the result which takes over its memory.
    """
    types = [jax.ShapeDtypeStruct(s, np.float32) if isinstance(s, tuple) else s for s in shapes]
    results = jax.ffi.ffi_call(name, types, input_output_aliases=in_place)(*operands, **attributes)
    # Inside shard_map, a foreign call forgets which mesh axes its operands vary over.
    varying = all_varying_axes(operands)
    return [vary_over(y, varying) for y in results]


def ids_and_floats(shape: tuple[int, ...]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.int32, np.float32)]


def describe(weights: Sequence[QArray]) -> dict[str, np.ndarray]:
    """Returns the attributes from which `ReadWeight` in kernels/operands.h learns formats."""
    formats, tables = [], []
    for w in weights:
        check_dtypes(w)
        level_set = LEVEL_SETS[w.format.grid]
        levels = 3 if level_set.is_trellis else 2 if level_set.is_float8 else bool(level_set.table)
        zero_bytes = zero_dtype(w.format).itemsize if w.format.zero_point else 0
        formats += [level_set.bits, min(w.format.group or 0, 2**30), zero_bytes, levels]
        formats += [_SCALES.index(level_set.scale_type), CHANNELS.index(w.format.channels)]
        tables += [level_set.unit, *np.resize(level_set.levels, _MAX_LEVELS)]
    return {"formats": np.array(formats, np.int32), "tables": np.array(tables, np.float32)}
