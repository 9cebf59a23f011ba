"""Calls the CPU kernels of kernels/cpu/handlers/products.h: matmul, convolutions and norms."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from bitfold.formats.qarray import QArray, widen
from bitfold.ops.activations import MODES, as_half
from bitfold.ops.backends import cpu, native
from bitfold.ops.backends.plan import Plan
from bitfold.ops.backends.reference import MatmulOptions
from bitfold.ops.epilogue import Epilogue
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Spans
from bitfold.ops.windows import Window, Windows


def matmul(
    instruction_set: str, mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    if mode == "half":  # A CPU gains nothing by it, so it has no kernel of its own.
        pairs = ((as_half(x, sizes, span), span.without_channel_scales()) for span in spans)
        return [matmul(instruction_set, "float", own, sizes, (span,))[0] for own, span in pairs]
    shapes = [(*x.shape[:2], span.count) for span in spans]
    epilogues = [Epilogue()] * len(spans)
    ys = _multiply(instruction_set, MatmulOptions(mode), shapes, x, sizes, None, spans, epilogues)
    return [y.astype(span.dtype) for y, span in zip(ys, spans, strict=True)]


def fused_matmul(
    instruction_set: str,
    options: MatmulOptions,
    x: jax.Array,
    norm: Norm | None,
    spans: Spans,
    *epilogues: Epilogue,
) -> list[jax.Array]:
    if all(w == Window(size, 1) for w, size in zip(options.windows, x.shape[1:], strict=False)):
        x, options = x.reshape(-1, x.shape[-1]), options._replace(windows=())
    images, places = _as_images(x, options.windows)
    shapes = [(len(images), places, span.count) for span in spans]
    space = x.shape[1:-1]
    ys = _multiply(instruction_set, options, shapes, images, None, norm, spans, epilogues, space)
    lasts = spans[-len(ys) :]
    return [y.reshape(-1, y.shape[2]).astype(s.dtype) for y, s in zip(ys, lasts, strict=True)]


def fused_matmul_obstacle(
    backend: Any, options: MatmulOptions, x: jax.Array, norm: Any, spans: Spans, *_: Epilogue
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
    norm: Norm | None,
    spans: Spans,
    epilogues: Sequence[Epilogue],
    space: Sequence[int] = (),
) -> list[jax.Array]:
    """`space` is the size of an image of `x`."""
    is_chained = options.chained_mode is not None
    plan = Plan(MODES.index(options.mode), options.is_gated, options.channels_first)
    plan.add_windows(options.windows, space)
    plan.add_optional(sizes)
    plan.add_optional_norm(widen(norm))
    plan.fields += [spans[0].count, MODES.index(options.chained_mode)] if is_chained else [0]
    for span, epilogue, shape in zip(spans, epilogues, shapes, strict=True):
        plan.add_span(span)
        plan.add_epilogue(widen(epilogue), shape)
    results = shapes[-1:] if options.is_gated or is_chained else shapes
    return _call("matmul", instruction_set, plan, results, x)


def depthwise(
    instruction_set: str,
    windows: Windows,
    x: jax.Array,
    w: QArray | jax.Array | None,
    epilogue: Epilogue,
) -> jax.Array:
    images, places = _as_images(x, windows)
    shape = len(images), places, x.shape[-1]
    plan = Plan(isinstance(w, QArray))
    plan.add_windows(windows, x.shape[1:-1])
    if isinstance(w, QArray):
        plan.add_weight(w)
    else:
        plan.operands.append(w)
    plan.add_epilogue(widen(epilogue), shape)
    return _call("depthwise", instruction_set, plan, [shape], images)[0].reshape(-1, shape[2])


def depthwise_obstacle(_: Any, windows: Windows, x: jax.Array, w: Any, *__: Any) -> str | None:
    if not isinstance(w, QArray):
        return None
    return "it has no fixed steps" if w.format.fixed_bits else native.format_obstacle(w.format)


def normalize(instruction_set: str, _: None, x: jax.Array, norm: Norm) -> jax.Array:
    plan = Plan()
    plan.add_norm(widen(norm))
    return _call("norm", instruction_set, plan, [x.shape], x)[0]


def _call(
    op: str, instruction_set: str, plan: Plan, shapes: Sequence[Any], x: jax.Array
) -> list[jax.Array]:
    operands = jax.tree.leaves((widen(x), plan.operands))
    return cpu.call(op, instruction_set, shapes, *operands, plan=plan.attribute)


def _as_images(x: jax.Array, windows: Windows) -> tuple[jax.Array, int]:
    """Returns `[images, pixels, channels]`, and the number of places in an image."""
    if not windows:
        return x[None], len(x)
    return x.reshape(len(x), -1, x.shape[-1]), math.prod(window.places for window in windows)
