"""Calls the CPU kernels of kernels/cpu/handlers/products.h: matmul, convolutions and norms."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.qarray import QArray
from bitfold.ops.activations import MODES, as_half
from bitfold.ops.backends import cpu, native
from bitfold.ops.backends.reference import MatmulOptions
from bitfold.ops.epilogue import ACTIVATION_FUNCTIONS, Epilogue
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Spans
from bitfold.ops.windows import Window, Windows


class _Plan:
    """A call's settings and operands, in the order in which its handler reads them."""

    def __init__(self, *fields: int) -> None:
        self.fields, self.operands = list(fields), list[Any]()

    def add_floats(self, *values: float) -> None:
        self.fields += np.array(values, np.float32).view(np.int32).tolist()

    def add_optional(self, array: jax.Array | None) -> None:
        self.fields.append(array is not None)
        self.operands.append(array)

    def add_windows(self, windows: Windows, sizes: Sequence[int]) -> None:
        self.fields.append(len(windows))
        for size, window in zip(sizes, windows, strict=True):
            self.fields += size, *window

    def add_norm(self, norm: Norm) -> None:
        self.fields += norm.centers, norm.by_moments, norm.overflow_is_nan
        self.add_floats(norm.epsilon, norm.scale_offset)
        self.add_optional(norm.scale)
        self.add_optional(norm.bias)

    def add_weight(self, w: QArray) -> None:
        described = native.describe([w])
        self.fields += described["formats"].tolist()
        self.add_floats(*described["tables"])
        self.operands.append(w)

    def add_epilogue(self, epilogue: Epilogue, shape: tuple[int, ...]) -> None:
        residual = None if epilogue.residual is None else epilogue.residual.reshape(shape)
        arrays = epilogue.scale, epilogue.bias, residual, *sum(epilogue.earlier, ())
        kind, a, b = epilogue.activation
        present = sum(1 << bit for bit, array in enumerate(arrays) if array is not None)
        self.fields += present, list(ACTIVATION_FUNCTIONS).index(kind), epilogue.start
        self.add_floats(a, b)
        self.operands += arrays

    def call(
        self, op: str, instruction_set: str, shapes: Sequence[Any], x: jax.Array
    ) -> list[jax.Array]:
        operands, plan = jax.tree.leaves(self.operands), np.array(self.fields, np.int32)
        return cpu.call(op, instruction_set, shapes, x.astype(jnp.float32), *operands, plan=plan)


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
    return [y.reshape(-1, y.shape[2]) for y in ys]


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
    plan = _Plan(MODES.index(options.mode), options.is_gated, options.channels_first)
    plan.add_windows(options.windows, space)
    plan.add_optional(sizes)
    plan.fields.append(norm is not None)
    if norm:
        plan.add_norm(norm)
    for span, epilogue, shape in zip(spans, epilogues, shapes, strict=True):
        plan.add_weight(span.weight)
        plan.add_optional(None if span.whole and not span.weight.stack else span.first)
        plan.add_epilogue(epilogue, shape)
    return plan.call("matmul", instruction_set, shapes[:1] if options.is_gated else shapes, x)


def depthwise(
    instruction_set: str,
    windows: Windows,
    x: jax.Array,
    w: QArray | jax.Array | None,
    epilogue: Epilogue,
) -> jax.Array:
    images, places = _as_images(x, windows)
    shape = len(images), places, x.shape[-1]
    plan = _Plan(isinstance(w, QArray))
    plan.add_windows(windows, x.shape[1:-1])
    if isinstance(w, QArray):
        plan.add_weight(w)
    else:
        plan.operands.append(w)
    plan.add_epilogue(epilogue, shape)
    return plan.call("depthwise", instruction_set, [shape], images)[0].reshape(-1, shape[2])


def depthwise_obstacle(_: Any, windows: Windows, x: jax.Array, w: Any, *__: Any) -> str | None:
    if not isinstance(w, QArray):
        return None
    return "it has no fixed steps" if w.format.fixed_bits else native.format_obstacle(w.format)


def normalize(instruction_set: str, _: None, x: jax.Array, norm: Norm) -> jax.Array:
    plan = _Plan()
    plan.add_norm(norm)
    return plan.call("norm", instruction_set, [x.shape], x)[0]


def _as_images(x: jax.Array, windows: Windows) -> tuple[jax.Array, int]:
    """Returns `[images, pixels, channels]`, and the number of places in an image."""
    if not windows:
        return x[None], len(x)
    return x.reshape(len(x), -1, x.shape[-1]), math.prod(window.places for window in windows)
