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

from bitfold.formats import QArray
from bitfold.ops.activations import MODES, as_half
from bitfold.ops.backends import native
from bitfold.ops.backends.reference import AttentionOperands, Matches
from bitfold.ops.spans import Spans, without_channel_scales

_MODULE = "bitfold._kernels"
_OPS = ("matmul", "lookup", "attention", "nearest")  # As `Op` in kernels/cpu/ffi.cc.
_MAX_HEAD = 256  # `kMaxHead` in kernels/cpu/kernels.h.
_MAX_THREADS = 256


@functools.cache
def is_built() -> bool:
    """Whether the kernels were compiled. Installing without a compiler leaves them out."""
    return importlib.util.find_spec(_MODULE) is not None


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Returns the instruction sets that this CPU runs, fastest first."""
    return tuple(_library().bitfold_targets().decode().split()) if is_built() else ()


def threads() -> int:
    """Returns how many threads a kernel uses, the caller's included, or 0 if there are none."""
    return _library().bitfold_threads() if is_built() else 0


def call(
    op: str, instruction_set: str, shapes: Sequence[Any], *operands: Any, **attributes: Any
) -> list[jax.Array]:
    _library()
    return native.call(f"bitfold_{op}", shapes, *operands, target=instruction_set, **attributes)


def matmul(
    instruction_set: str, mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    if mode == "half":  # A CPU gains nothing by it, so it has no kernel of its own.
        pairs = (
            (as_half(x, sizes, s), s.replace(weight=without_channel_scales(s.weight)))
            for s in spans
        )
        return [matmul(instruction_set, "float", own, sizes, (span,))[0] for own, span in pairs]
    return call(
        "matmul",
        instruction_set,
        [(*x.shape[:2], span.count) for span in spans],
        *jax.tree.leaves((x.astype(jnp.float32), sizes, spans)),
        rounding=np.int32(MODES.index(mode)),
        ragged=np.bool_(sizes is not None),
        **native.describe([span.weight for span in spans]),
    )


def lookup(instruction_set: str, w: QArray, ids: jax.Array) -> jax.Array:
    shapes, operands = [(*ids.shape, w.depth)], jax.tree.leaves((ids, w))
    return call("lookup", instruction_set, shapes, *operands, **native.describe([w]))[0]


def attention(instruction_set: str, scale: float, operands: AttentionOperands) -> jax.Array:
    shapes, leaves = [operands.q.shape], jax.tree.leaves(operands)
    return call("attention", instruction_set, shapes, *leaves, scale=np.float32(scale))[0]


def head_obstacle(size: int) -> str | None:
    return f"heads wider than {_MAX_HEAD} have no kernel" if size > _MAX_HEAD else None


def nearest(instruction_set: str, metric: str, x: jax.Array, codes: jax.Array) -> Matches:
    types = [jax.ShapeDtypeStruct(x.shape[:2], dtype) for dtype in (np.int32, np.float32)]
    ids, costs = call("nearest", instruction_set, types, x, codes, dot=np.bool_(metric == "dot"))
    return ids, costs


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(_MODULE)
    assert spec is not None
    count = os.environ.get("BITFOLD_THREADS", "").strip()
    if count and not (count.isdecimal() and 1 <= int(count) <= _MAX_THREADS):
        raise ValueError(f"BITFOLD_THREADS is {count!r}. Give it 1 to {_MAX_THREADS}.")
    library = native.register(spec.origin, _OPS, "", "cpu")
    library.bitfold_targets.restype = ctypes.c_char_p
    if count:
        library.bitfold_set_threads(int(count))
    return library
