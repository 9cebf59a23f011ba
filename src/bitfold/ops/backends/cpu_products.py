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
from bitfold.ops.windows import Windows, is_identity


def matmul(
    instruction_set: str, mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    if mode == "half":  # A CPU gains nothing by it, so it has no kernel of its own.
        pairs = ((as_half(x, sizes, span), span.without_channel_scales()) for span in spans)
        return [matmul(instruction_set, "float", own, sizes, (span,))[0] for own, span in pairs]
    epilogues = [Epilogue()] * len(spans)
    ys = _multiply(instruction_set, MatmulOptions(mode), x, sizes, None, spans, epilogues)
    return [y.astype(span.dtype) for y, span in zip(ys, spans, strict=True)]


def fused_matmul(
    instruction_set: str,
    options: MatmulOptions,
    x: jax.Array,
    norm: Norm | None,
    spans: Spans,
    *epilogues: Epilogue,
) -> list[jax.Array]:
    rows, space = x.reshape(1, -1, x.shape[-1]), x.shape[1:-1]
    ys = _multiply(instruction_set, options, rows, None, norm, spans, epilogues, space)
    return [y[0].astype(span.dtype) for y, span in zip(ys, spans[-len(ys) :], strict=True)]


def fused_matmul_obstacle(
    backend: Any, options: MatmulOptions, x: jax.Array, norm: Any, spans: Spans, *_: Epilogue
) -> str | None:
    if options.mode in ("fixed", "half"):
        return f"{options.mode} activations are rounded outside the kernel"
    return native.matmul_obstacle(backend, options.mode, x, None, spans)


def _multiply(
    instruction_set: str,
    options: MatmulOptions,
    x: jax.Array,
    sizes: jax.Array | None,
    norm: Norm | None,
    spans: Spans,
    epilogues: Sequence[Epilogue],
    space: Sequence[int] = (),
) -> list[jax.Array]:
    """`x` is `[entries, rows, depth]`. With windows, its rows are images of the size `space`."""
    (entries, rows, _), own = x.shape, len(spans) - len(options.chained)
    plan, shapes = Plan(), []  # It starts with the mode, which `audit` reads.
    for index, (span, epilogue) in enumerate(zip(spans, epilogues, strict=True)):
        if index == 0 or index >= own:
            link = options.chained[index - own] if index else options
            rows, space = _add_rows(plan, link, rows, space)
        if index == 0:
            plan.fields += options.is_gated, len(options.chained)
            plan.add_optional(sizes)
            plan.add_optional_norm(widen(norm))
        shapes.append((entries, rows, span.count))
        plan.fields.append(span.count)
        plan.add_span(span)
        plan.add_epilogue(widen(epilogue), shapes[-1])
    results = shapes[-1:] if options.is_gated or options.chained else shapes
    return _call("matmul", instruction_set, plan, results, x)


def _add_rows(
    plan: Plan, options: MatmulOptions, pixels: int, space: Sequence[int]
) -> tuple[int, Sequence[int]]:
    """Returns how many rows a matmul makes of some pixels, and the size of its result's images."""
    plan.fields += MODES.index(options.mode), options.channels_first
    if is_identity(options.windows, space):
        plan.add_windows((), ())
        return pixels, space
    plan.add_windows(options.windows, space)
    places = [window.places for window in options.windows]
    return pixels // math.prod(space) * math.prod(places), places


def depthwise(
    instruction_set: str,
    windows: Windows,
    x: jax.Array,
    w: QArray | jax.Array | None,
    epilogue: Epilogue,
) -> jax.Array:
    images = x.reshape(len(x), -1, x.shape[-1])
    shape = len(x), math.prod(window.places for window in windows), x.shape[-1]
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
