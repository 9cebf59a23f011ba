"""Loads the CPU kernels, and calls them. Each is compiled for several instruction sets."""

import ctypes
import dataclasses
import functools
import importlib.util
import math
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
from bitfold.ops.activations import MODES, as_half
from bitfold.ops.backends import native, reference
from bitfold.ops.backends.reference import AttentionOperands, Matches, Norm
from bitfold.ops.epilogue import ACTIVATION_FUNCTIONS, Affine, Epilogue
from bitfold.ops.scores import EDIT_KINDS, ScoreEdit
from bitfold.ops.spans import Spans, without_channel_scales
from bitfold.ops.windows import Window, Windows

_MODULE = "bitfold._kernels"
_OPS = (  # As `Op` in kernels/cpu/handlers/handle.h.
    "matmul",
    "lookup",
    "attention",
    "nearest",
    "depthwise",
    "norm",
    "delta_rule",
    "trellis",
    "uninitialized",
)
_MAX_HEAD = 512  # `kMaxHead` in kernels/cpu/kernels.h.
_MAX_THREADS = 256
_MIN_CHANNELS = 256  # Whose outer products repay rounding.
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
    """Returns the first of `instruction_sets`, and warns once if the CPU has a faster one."""
    if reason := _library().bitfold_notice().decode():
        warn(f"bitfold steps down to {instruction_sets()[0]}, and is slower, because {reason}.")
    return instruction_sets()[0]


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
    ys = call(
        "matmul",
        instruction_set,
        [(*x.shape[:2], span.count) for span in spans],
        *jax.tree.leaves((x.astype(jnp.float32), sizes, spans)),
        rounding=np.int32(MODES.index(mode)),
        ragged=np.bool_(sizes is not None),
        **native.describe([span.weight for span in spans]),
        **describe_fusion([Epilogue()] * len(spans)),
        channels_first=np.False_,
    )
    return [y.astype(span.dtype) for y, span in zip(ys, spans, strict=True)]


def convolution(
    instruction_set: str,
    mode: str,
    windows: Windows,
    channels_first: bool,
    is_gated: bool,
    x: jax.Array,
    spans: Spans,
    *epilogues: Epilogue,
) -> list[jax.Array]:
    if all(w == Window(size, 1) for w, size in zip(windows, x.shape[1:], strict=False)):
        x, windows = x.reshape(-1, x.shape[-1]), ()
    images, places = _as_images(x, windows)
    shapes = [(len(images), places, span.count) for span in spans]
    ys = call(
        "matmul",
        instruction_set,
        shapes[:1] if is_gated else shapes,
        images,
        *jax.tree.leaves(list(zip(spans, map(_shaped, epilogues, shapes), strict=True))),
        rounding=np.int32(MODES.index(mode)),
        ragged=np.False_,
        **native.describe([span.weight for span in spans]),
        **describe_fusion(epilogues, windows, x.shape[1:-1]),
        channels_first=np.bool_(channels_first),
    )
    return [y.reshape(-1, y.shape[2]) for y in ys]


def depthwise(
    instruction_set: str,
    windows: Windows,
    x: jax.Array,
    w: QArray | jax.Array | None,
    epilogue: Epilogue,
) -> jax.Array:
    images, places = _as_images(x, windows)
    shape = len(images), places, x.shape[-1]
    (y,) = call(
        "depthwise",
        instruction_set,
        [shape],
        *jax.tree.leaves((images, w, _shaped(epilogue, shape))),
        **native.describe([w] if isinstance(w, QArray) else []),
        **describe_fusion([epilogue], windows, x.shape[1:-1]),
    )
    return y.reshape(-1, y.shape[2])


def normalize(instruction_set: str, norm: Norm, x: jax.Array, affine: Affine) -> jax.Array:
    flags = {name: np.bool_(value) for name, value in norm._asdict().items()}
    attributes = flags | {"epsilon": np.float32(norm.epsilon)}
    return call("norm", instruction_set, [x.shape], x, *affine, **attributes)[0]


def describe_fusion(
    epilogues: Sequence[Epilogue], windows: Windows = (), sizes: Sequence[int] = ()
) -> dict[str, np.ndarray]:
    """Returns the attributes that `ReadEpilogue` and `ReadWindows` in the handlers read."""
    fields: list[float] = []
    for epilogue in epilogues:
        kind, a, b = epilogue.activation
        arrays = epilogue.scale, epilogue.bias, epilogue.residual, *sum(epilogue.earlier, ())
        present = sum(1 << bit for bit, array in enumerate(arrays) if array is not None)
        fields += [present, list(ACTIVATION_FUNCTIONS).index(kind), a, b]
    axes = [(size, *window) for size, window in zip(sizes, windows, strict=True)]
    return {"epilogues": np.array(fields, np.float32), "windows": np.array(axes, np.int32).ravel()}


def _as_images(x: jax.Array, windows: Windows) -> tuple[jax.Array, int]:
    """Returns `[images, pixels, channels]`, and the number of places in an image."""
    if not windows:
        return x[None], len(x)
    return x.reshape(len(x), -1, x.shape[-1]), math.prod(window.places for window in windows)


def _shaped(epilogue: Epilogue, shape: tuple[int, ...]) -> Epilogue:
    residual = None if epilogue.residual is None else epilogue.residual.reshape(shape)
    return dataclasses.replace(epilogue, residual=residual)


def lookup(instruction_set: str, w: QArray, ids: jax.Array) -> jax.Array:
    shapes, operands = [(*ids.shape, w.depth)], jax.tree.leaves((ids, w))
    return call("lookup", instruction_set, shapes, *operands, **native.describe([w]))[0]


def attention(instruction_set: str, scale: float, operands: AttentionOperands) -> jax.Array:
    edits = [] if operands.mask is None else [ScoreEdit("mask", -np.inf, operands.mask)]
    return _attend(instruction_set, scale, 0.0, operands._replace(mask=None), edits)


def edited_attention(
    instruction_set: str, q: jax.Array, k: jax.Array, v: jax.Array, edits: Sequence[ScoreEdit]
) -> jax.Array:
    all_keys = jnp.broadcast_to(np.array([0, k.shape[1]], np.int32), (*q.shape[:2], 2))
    operands = AttentionOperands(q, k, v, all_keys, None, None, None)
    return _attend(instruction_set, 1.0, math.nan, operands, edits)


def _attend(
    instruction_set: str,
    scale: float,
    empty: float,
    operands: AttentionOperands,
    edits: Sequence[ScoreEdit],
) -> jax.Array:
    return call(
        "attention",
        instruction_set,
        [operands.q.shape],
        *jax.tree.leaves((operands._replace(sinks=None), edits, operands.sinks)),
        scale=np.float32(scale),
        empty=np.float32(empty),
        edits=np.array([EDIT_KINDS.index(edit.kind) for edit in edits], np.int32),
        constants=np.array([edit.constant for edit in edits], np.float32),
    )[0]


def head_obstacle(size: int) -> str | None:
    return f"heads wider than {_MAX_HEAD} have no kernel" if size > _MAX_HEAD else None


def delta_rule(
    instruction_set: str, state: jax.Array, *per_token: jax.Array
) -> tuple[jax.Array, jax.Array]:
    q, k, v, g, beta = per_token
    operands, shapes = (state, v, q, k, jnp.exp(g), beta), [v.shape, state.shape]
    y, state = call("delta_rule", instruction_set, shapes, *operands, in_place={0: 1})
    return y, state


def nearest(instruction_set: str, metric: str, x: jax.Array, codes: jax.Array) -> Matches:
    types = [jax.ShapeDtypeStruct(x.shape[:2], dtype) for dtype in (np.int32, np.float32)]
    ids, costs = call("nearest", instruction_set, types, x, codes, dot=np.bool_(metric == "dot"))
    return ids, costs


def round_to_trellis(
    instruction_set: str, level_set: LevelSet, weights: jax.Array, *others: jax.Array
) -> tuple[jax.Array, jax.Array]:
    types = [jax.ShapeDtypeStruct(weights.shape, dtype) for dtype in (np.int32, np.float32)]
    codes, errors = call(
        "trellis", instruction_set, types, weights, *others, levels=level_set.levels
    )
    return codes, errors


def add_outer_products(instruction_set: str, sums: np.ndarray, x: np.ndarray) -> None:
    if x.shape[1] < _MIN_CHANNELS:
        return reference.add_outer_products(sums, x)
    if not _library().bitfold_add_outer_products(
        instruction_set.encode(), np.ascontiguousarray(x, np.float32), *x.shape, sums
    ):
        raise MemoryError("bitfold: out of memory")


@functools.cache
def _library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(_MODULE)
    assert spec is not None
    count = os.environ.get("BITFOLD_THREADS", "").strip()
    if count and not (count.isdecimal() and 1 <= int(count) <= _MAX_THREADS):
        raise InputError(f"BITFOLD_THREADS is {count!r}. Give it 1 to {_MAX_THREADS}.")
    library = native.register(spec.origin, _OPS, "", "cpu")
    library.bitfold_targets.restype = library.bitfold_notice.restype = ctypes.c_char_p
    matrix, size = np.ctypeslib.ndpointer(np.float32, 2, flags="C"), ctypes.c_int64
    library.bitfold_add_outer_products.argtypes = ctypes.c_char_p, matrix, size, size, matrix
    library.bitfold_add_outer_products.restype = ctypes.c_bool
    if count:
        library.bitfold_set_threads(int(count))
    return library
