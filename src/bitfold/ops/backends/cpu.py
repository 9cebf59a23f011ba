"""Loads the CPU kernels, and calls them. Each is compiled for several instruction sets."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.levels import LevelSet
from bitfold.formats.qarray import QArray
from bitfold.ops.backends import native
from bitfold.ops.backends.reference import AttentionOperands, AttentionOptions
from bitfold.ops.scores import EDIT_KINDS, ScoreEdit

_MODULE = "bitfold._kernels"
_OPS = (  # As `Op` in kernels/cpu/handlers/handle.h.
    "matmul",
    "lookup",
    "attention",
    "paged_attention",
    "nearest",
    "depthwise",
    "norm",
    "delta_rule",
    "trellis",
    "sample",
    "route",
    "sum_rows",
    "uninitialized",
)
_MAX_HEAD = 512  # `kMaxHead` in kernels/cpu/kernels.h.
_MAX_THREADS = 256
_MIN_CHANNELS = 256
AMX_STAND_IN = "amx-loops"  # For tests: the AMX path, with plain loops for its instructions.


@functools.cache
def is_built() -> bool:
    """Whether the kernels were compiled. Installing without a compiler leaves them out."""
    return importlib.util.find_spec(_MODULE) is not None


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU runs, fastest first."""
    return tuple(_library().bitfold_targets().decode().split()) if is_built() else ()


@functools.cache
def fastest_set() -> str:
    """Returns the first of `instruction_sets`, or "jax". Warns once if the CPU has better."""
    if not is_built():
        warn(
            "bitfold was installed without its kernels, so it is on the slow path: models are "
            "smaller, but run in plain JAX. Unset CXX or name a working C++17 compiler in it, and "
            "install bitfold again."
        )
        return "jax"
    if reason := _library().bitfold_notice().decode():
        warn(f"bitfold steps down to {instruction_sets()[0]}, and is slower, because {reason}.")
    return instruction_sets()[0]


def threads() -> int:
    """Returns how many threads a kernel uses, the caller's included, or 0 if there are none."""
    return _library().bitfold_threads() if is_built() else 0


def time_jobs(*, on: bool) -> float:
    """Starts or stops timing the work that the threads could share. Returns its seconds so far."""
    return _library().bitfold_time_jobs(on)


def call(
    op: str, instruction_set: str, shapes: Sequence[Any], *operands: Any, **attributes: Any
) -> list[jax.Array]:
    _library()
    return native.call(f"bitfold_{op}", shapes, *operands, target=instruction_set, **attributes)


def lookup(instruction_set: str, w: QArray, ids: jax.Array) -> jax.Array:
    shapes, operands = [(*ids.shape, w.depth)], jax.tree.leaves((ids, w))
    return call("lookup", instruction_set, shapes, *operands, **native.describe([w]))[0]


def attention(
    instruction_set: str, options: AttentionOptions, operands: AttentionOperands
) -> jax.Array:
    q, k, v, key_range, mask, key_scale, value_scale, sinks, edits = operands
    edits = edits if mask is None else (ScoreEdit("mask", -np.inf, mask), *edits)
    arrays = q.astype(jnp.float32), k, v, key_range, key_scale, value_scale, edits, sinks
    return call(
        "attention",
        instruction_set,
        [q.shape],
        *jax.tree.leaves(arrays),
        scale=np.float32(options.scale),
        empty=np.float32(options.empty),
        rounds=np.bool_(options.rounds),
        edits=np.array([EDIT_KINDS.index(edit.kind) for edit in edits], np.int32),
        constants=np.array([edit.constant for edit in edits], np.float32),
    )[0]


def attention_obstacle(_: Any, options: Any, operands: Any) -> str | None:
    is_wide = operands.q.shape[-1] > _MAX_HEAD
    return f"heads wider than {_MAX_HEAD} have no kernel" if is_wide else None


def delta_rule(
    instruction_set: str, state: jax.Array, *per_token: jax.Array
) -> tuple[jax.Array, jax.Array]:
    q, k, v, g, beta = per_token
    operands, shapes = (state, v, q, k, jnp.exp(g), beta), [v.shape, state.shape]
    y, state = call("delta_rule", instruction_set, shapes, *operands, in_place={0: 1})
    return y, state


def nearest(instruction_set: str, metric: str, x: jax.Array, codes: jax.Array) -> Any:
    types, is_dot = native.ids_and_floats(x.shape[:2]), np.bool_(metric == "dot")
    return tuple(call("nearest", instruction_set, types, x, codes, dot=is_dot))


def round_to_trellis(instruction_set: str, level_set: LevelSet, *operands: jax.Array) -> Any:
    types = native.ids_and_floats(operands[0].shape)
    return tuple(call("trellis", instruction_set, types, *operands, levels=level_set.levels))


def add_outer_products(
    instruction_set: str, sums: np.ndarray, x: np.ndarray, is_last: bool
) -> None:
    if not _library().bitfold_add_outer_products(
        instruction_set.encode(), np.ascontiguousarray(x, np.float32), *x.shape, sums, is_last
    ):
        raise MemoryError("bitfold: out of memory")


def outer_products_obstacle(_: Any, sums: np.ndarray, *others: Any) -> str | None:
    return "so few channels do not repay rounding" if len(sums) < _MIN_CHANNELS else None


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(_MODULE)
    assert spec is not None
    count = os.environ.get("BITFOLD_THREADS", "").strip()
    if count and not (count.isdecimal() and 1 <= int(count) <= _MAX_THREADS):
        raise InputError(f"BITFOLD_THREADS is {count!r}. Give it 1 to {_MAX_THREADS}.")
    library = native.register(spec.origin, _OPS, "", "cpu")
    library.bitfold_targets.restype = library.bitfold_notice.restype = ctypes.c_char_p
    library.bitfold_time_jobs.restype = ctypes.c_double
    matrix, size = np.ctypeslib.ndpointer(np.float32, 2, flags="C"), ctypes.c_int64
    arguments = ctypes.c_char_p, matrix, size, size, matrix, ctypes.c_bool
    library.bitfold_add_outer_products.argtypes = arguments
    library.bitfold_add_outer_products.restype = ctypes.c_bool
    if count:
        library.bitfold_set_threads(int(count))
    return library
