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
from bitfold.ops.backends import native
from bitfold.ops.backends.reference import (
    AttentionOperands,
    AttentionOptions,
    Matches,
    MatmulOptions,
    Norm,
)
from bitfold.ops.epilogue import ACTIVATION_FUNCTIONS, Epilogue
from bitfold.ops.scores import EDIT_KINDS, ScoreEdit
from bitfold.ops.spans import Spans, without_channel_scales
from bitfold.ops.windows import Window, Windows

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
    shapes = [(*x.shape[:2], span.count) for span in spans]
    epilogues, x = [Epilogue()] * len(spans), x.astype(jnp.float32)
    ys = _multiply(instruction_set, MatmulOptions(mode), shapes, x, sizes, spans, epilogues)
    return [y.astype(span.dtype) for y, span in zip(ys, spans, strict=True)]


def fused_matmul(
    instruction_set: str, options: MatmulOptions, x: jax.Array, spans: Spans, *epilogues: Epilogue
) -> list[jax.Array]:
    if all(w == Window(size, 1) for w, size in zip(options.windows, x.shape[1:], strict=False)):
        x, options = x.reshape(-1, x.shape[-1]), options._replace(windows=())
    images, places = _as_images(x, options.windows)
    shapes = [(len(images), places, span.count) for span in spans]
    ys = _multiply(instruction_set, options, shapes, images, None, spans, epilogues, x.shape[1:-1])
    return [y.reshape(-1, y.shape[2]) for y in ys]


def fused_matmul_obstacle(
    backend: Any, options: MatmulOptions, x: jax.Array, spans: Spans, *_: Epilogue
) -> str | None:
    if options.mode in ("fixed", "half"):
        return f"{options.mode} activations are rounded outside the kernel"
    return native.matmul_obstacle(backend, options.mode, x, None, spans)


def _multiply(
    instruction_set: str,
    options: MatmulOptions,
    shapes: Sequence[tuple[int, ...]],
    x: jax.Array,
    sizes: jax.Array | None,
    spans: Spans,
    epilogues: Sequence[Epilogue],
    space: Sequence[int] = (),
) -> list[jax.Array]:
    """Calls the handler in handlers/products.h. `space` is the size of an image of `x`."""
    products = list(zip(spans, map(_shaped, epilogues, shapes), strict=True))
    return call(
        "matmul",
        instruction_set,
        shapes[:1] if options.is_gated else shapes,
        *jax.tree.leaves((x, sizes, products)),
        rounding=np.int32(MODES.index(options.mode)),
        ragged=np.bool_(sizes is not None),
        channels_first=np.bool_(options.channels_first),
        **native.describe([span.weight for span in spans]),
        **describe_fusion(epilogues, options.windows, space),
    )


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


def depthwise_obstacle(_: Any, windows: Windows, x: jax.Array, w: Any, *__: Any) -> str | None:
    if not isinstance(w, QArray):
        return None
    return "it has no fixed steps" if w.format.fixed_bits else native.format_obstacle(w.format)


def normalize(instruction_set: str, norm: Norm, x: jax.Array, affine: Epilogue) -> jax.Array:
    flags = {name: np.bool_(value) for name, value in norm._asdict().items()}
    attributes = flags | {"epsilon": np.float32(norm.epsilon)}
    return call("norm", instruction_set, [x.shape], x, affine.scale, affine.bias, **attributes)[0]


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
    if not _library().bitfold_add_outer_products(
        instruction_set.encode(), np.ascontiguousarray(x, np.float32), *x.shape, sums
    ):
        raise MemoryError("bitfold: out of memory")


def outer_products_obstacle(_: Any, sums: np.ndarray, x: np.ndarray) -> str | None:
    return "so few channels do not repay rounding" if x.shape[1] < _MIN_CHANNELS else None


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
