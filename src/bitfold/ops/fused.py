"""Operations that do several steps of a model in one kernel call, for the replay to use.

Their arrays may be in half precision. They compute in float32, and return it unless a span has
another dtype. They have no derivatives: the replay takes those from the model's own steps. It uses
each operation only where its `can_*` function finds a kernel for the call.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitfold._compat.partitioning import may_split
from bitfold.formats.qarray import QArray
from bitfold.ops import sharded_fused
from bitfold.ops.activations import rounds_pixels
from bitfold.ops.attention import ATTENTION
from bitfold.ops.backends import cpu_products, cuda_products, reference
from bitfold.ops.backends.dispatch import (
    Backend,
    Op,
    activation_mode,
    cpu_kernel,
    cuda_kernel,
    current,
    xla,
)
from bitfold.ops.backends.reference import MatmulOptions
from bitfold.ops.batching import any_batched, batch_all, looped, mapped, merge_leading
from bitfold.ops.epilogue import Epilogue
from bitfold.ops.matmul import span_matmul
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Span, Spans
from bitfold.ops.windows import Windows, is_identity

MAX_AXES = 3  # Of an image, as `Windows::kAxes` in kernels/cpu/windows.h.
MAX_LINKS = 4  # Of a chain, as `kMaxLinks` in kernels/cpu/handlers/products.h.
# A smaller result between two matmuls stays in the caches anyway.
_FEWEST_CHAINED_ROWS, _FEWEST_CHAINED_RESULTS = 1024, 2**21


class Link(NamedTuple):
    """A matmul, or with `windows` a convolution, that multiplies the result of the one before."""

    span: Span
    epilogue: Epilogue
    windows: Windows = ()
    channels_first: bool = False


def _in_steps(options: MatmulOptions, *operands: Any) -> list[jax.Array]:
    """As the reference, around the fastest plain matmul."""

    def multiply(mode: str, x: jax.Array, _: None, spans: Spans) -> list[jax.Array]:
        return span_matmul(x, *(map(_unrounded, spans) if mode == "float" else spans))

    return reference.fused_matmul(options, *operands, multiply=multiply)


def _unrounded(span: Span) -> Span:
    format = dataclasses.replace(span.weight.format, activations="float")
    return span.replace(weight=dataclasses.replace(span.weight, format=format))


FUSED_MATMUL = Op(
    cpu_kernel(cpu_products.fused_matmul, cpu_products.fused_matmul_obstacle),
    cuda_kernel(cuda_products.fused_matmul, cuda_products.fused_matmul_obstacle),
    xla(_in_steps),
    reference=reference.fused_matmul,
)
DEPTHWISE = Op(
    cpu_kernel(cpu_products.depthwise, cpu_products.depthwise_obstacle),
    reference=reference.depthwise,
)
NORMALIZE = Op(cpu_kernel(cpu_products.normalize), reference=lambda _, x, norm: norm(x))
_matmul_on_mesh = functools.partial(sharded_fused.matmul, NORMALIZE)


def has_kernels() -> bool:
    """Whether the back end has a kernel for any of these operations."""
    return any(op.kernels(current()) for op in (FUSED_MATMUL, DEPTHWISE, NORMALIZE, ATTENTION))


def can_multiply(shape: Sequence[int], dtype: Any, span: Span, windows: Windows = ()) -> bool:
    options = _options(span, windows)
    x = jax.ShapeDtypeStruct(shape, dtype)
    return bool(FUSED_MATMUL.kernel(current(), options, x, None, (span,), Epilogue()))


def can_chain(rows: int, span: Span) -> bool:
    """Whether it pays to multiply the span's result by another span in the same call."""
    if rows < _FEWEST_CHAINED_ROWS or rows * span.count < _FEWEST_CHAINED_RESULTS:
        return False
    options = _options(span)
    x = jax.ShapeDtypeStruct((rows, span.weight.depth), jnp.float32)
    chain = options._replace(chained=(options,))
    return bool(FUSED_MATMUL.kernel(current(), chain, x, None, (span,), Epilogue()))


def can_chain_convolution(
    shape: Sequence[int], span: Span, windows: Windows, channels_first: bool
) -> bool:
    """Whether a convolution gains by running in the call of the one that gives its images."""
    mode = activation_mode(span.weight.format)
    takes_int8 = rounds_pixels(mode, windows, shape[-1], channels_first, span.weight)
    return takes_int8 or is_identity(windows, shape[1:-1])


def can_depthwise(shape: Sequence[int], dtype: Any, w: QArray | None, windows: Windows) -> bool:
    x = jax.ShapeDtypeStruct(shape, dtype)
    return bool(DEPTHWISE.kernel(current(), windows, x, w, Epilogue()))


def can_normalize(shape: Sequence[int], dtype: Any, norm: Norm) -> bool:
    x = jax.ShapeDtypeStruct((math.prod(shape[:-1]), shape[-1]), dtype)
    return bool(NORMALIZE.kernel(current(), None, x, norm))


def matmul(
    x: jax.Array,
    spans: Spans,
    epilogues: Sequence[Epilogue],
    windows: Windows = (),
    channels_first: bool = False,
    is_gated: bool = False,
    norm: Norm | None = None,
    chained: Sequence[Link] = (),
) -> list[jax.Array]:
    """Multiplies the `patch_rows` of `x` `[batch, *space, C]` by each span, which has one entry.

    Each result is `[batch * places, count]`, after its epilogue. With no windows, `x` is just rows,
    and may first pass through a `norm`. If a matmul of two spans `is_gated`, its one result is the
    product of theirs. That one result passes through any `chained` links.
    """
    links = tuple(_options(link.span, link.windows, link.channels_first) for link in chained)
    options = _options(spans[0], windows, channels_first)._replace(is_gated=is_gated, chained=links)
    spans = *spans, *(link.span for link in chained)
    epilogues = *epilogues, *(link.epilogue for link in chained)
    return _run(FUSED_MATMUL, _matmul_on_mesh, current(), options, x, norm, spans, *epilogues)


def _options(span: Span, windows: Windows = (), channels_first: bool = False) -> MatmulOptions:
    return MatmulOptions(activation_mode(span.weight.format), windows, channels_first)


def depthwise(
    x: jax.Array, w: QArray | jax.Array | None, epilogue: Epilogue, windows: Windows
) -> jax.Array:
    """Convolves each channel of `x` `[batch, *space, C]` alone, giving `[batch * places, C]`.

    `w` is `[taps, C]`, or a `QArray` with a column for each channel. None takes maxima instead.
    """
    return _run(DEPTHWISE, sharded_fused.depthwise, current(), windows, x, w, epilogue)


def normalize(x: jax.Array, norm: Norm) -> jax.Array:
    """Normalizes each row of `x` `[rows, n]`."""
    return _run(NORMALIZE, sharded_fused.normalize, current(), None, x, norm)


@jax.jit(static_argnums=(0, 1, 2, 3))
def _run(
    op: Op, on_mesh: Callable[..., Any], backend: Backend, options: Any, *operands: Any
) -> Any:
    """Under `vmap`, gives the kernel more rows, unless they would be copies or weights differ."""
    in_steps = functools.partial(op, backend._replace(library=None), options)
    if not op.kernel(backend, options, *operands):
        return in_steps(*operands)
    run, is_split = functools.partial(op, backend), may_split()
    run = functools.partial(on_mesh, run) if is_split else run
    call = jax.custom_batching.custom_vmap(lambda *operands: run(options, *operands))

    @call.def_vmap
    def _(size: int, batched: Any, x: jax.Array, *others: Any) -> Any:
        def joined(each: Any, has: Any) -> Any:
            if not isinstance(each, Epilogue) or each.residual is None:
                return each
            residual = merge_leading(batch_all(size, each.residual, has.residual))
            return dataclasses.replace(each, residual=residual)

        by_column = [
            dataclasses.replace(has, residual=None) if isinstance(has, Epilogue) else has
            for has in batched[1:]
        ]
        has_images = x.ndim - batched[0] > 2  # Each then has rows enough for a call of its own.
        if size and batched[0] and not any_batched(by_column):
            rows = call(merge_leading(x), *map(joined, others, batched[1:]))
            results = jax.tree.map(lambda y: y.reshape(size, -1, y.shape[1]), rows)
        elif has_images and not is_split:
            results = looped(call, batched)(x, *others)
        else:
            results = mapped(in_steps, batched)(x, *others)
        return results, jax.tree.map(lambda _: True, results)

    return call(*operands)
