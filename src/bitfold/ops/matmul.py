"""Products of activations with packed weights."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import may_split
from bitfold.errors import InputError, UsageError
from bitfold.formats.format import Format
from bitfold.formats.layout import TILE, ceil_div, next_power_of_two
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray
from bitfold.formats.tiers import Tiered
from bitfold.ops import sharded
from bitfold.ops.activations import fixed_codes
from bitfold.ops.backends import cpu_products, cuda_products, native, reference, xla_products
from bitfold.ops.backends.dispatch import (
    ACCELERATORS,
    Backend,
    Op,
    activation_mode,
    cpu_kernel,
    cuda_kernel,
    current,
    warn_slow,
    xla,
)
from bitfold.ops.batching import any_batched, batch_all, merge_leading
from bitfold.ops.lookup import take_columns
from bitfold.ops.ragged import ragged_dot
from bitfold.ops.spans import Span, Spans, dot_columns, flat_columns, in_stored_basis

_WEIGHTS_AT_ONCE = 2**20  # `_by_lookups` dequantizes this many at a time.


def matmul(x: jax.Array, w: QArray | jax.Array) -> jax.Array:
    """Computes `x @ w.dequantize()` without building the float matrix.

    `x` is `[..., k]` and `w` is `[k, n]`, packed along axis 0. The result is `[..., n]` in the
    dtype of `x`, summed in float32. Activations are rounded as the format of `w` says; the
    derivative ignores that rounding, and none reaches `w`.
    """
    if not isinstance(w, QArray):
        return jnp.matmul(x, w)
    x = jnp.asarray(x)
    if w.ndim != 2 or w.axes != (0,):
        raise InputError(f"matmul needs a [k, n] weight packed along axis 0, not {w}.")
    if x.shape[-1:] != w.shape[:1]:
        raise InputError(f"Cannot multiply activations {x.shape} by a weight {w.shape}.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UsageError(f"Activations must be floats, not {x.dtype}.")
    warn_if_slow(w.format)
    return _matmul(x, w, current())


def span_matmul(x: jax.Array, *spans: Span) -> list[jax.Array]:
    """Multiplies `x` `[batch, rows, depth]` by each span, in one kernel call.

    Each result is `[batch, rows, count]`, in its span's dtype.
    """
    return _checked_product(x, None, spans)


def ragged_matmul(x: jax.Array, span: Span, sizes: jax.Array) -> jax.Array:
    """Multiplies consecutive runs of `sizes[i]` rows of `x` by the span's `i`th entry.

    `x` is `[rows, depth]` and the result `[rows, count]`; rows past the last run give 0.
    """
    return _checked_product(x[None], jnp.asarray(sizes, jnp.int32), (span,))[0][0]


def warn_if_slow(format: Format) -> None:
    """Warns if kernels are in use, but none can read this format."""
    if current().library and (obstacle := _format_obstacle(format)):
        warn_slow(format, obstacle)


def kernel_for(format: Format) -> str:
    """Describes, for a report, the kernel and activation mode that this format runs with."""
    backend = current()
    if reason := _format_obstacle(format) if backend.library else backend.why_no_kernels:
        return f"plain JAX: {reason}"
    mode = activation_mode(format)
    if backend.library == "cuda" and mode in ("float", "half"):
        return f"XLA's products, {mode} activations: the CUDA kernels multiply only int8"
    is_float = LEVEL_SETS[format.grid].is_float8 and mode not in ("float", "half")
    name = format.activations if format.fixed_bits else mode
    return f"{backend.name}, {name} activations{', in float arithmetic' * is_float}"


def _format_obstacle(format: Format) -> str | None:
    if current().library == "cuda":
        return cuda_products.format_obstacle(format, activation_mode(format))
    return native.format_obstacle(format)


@jax.jit(static_argnums=2)
def _matmul(x: jax.Array, w: QArray, backend: Backend) -> jax.Array:
    def product(x: jax.Array, w: QArray) -> jax.Array:
        *lead, depth = x.shape
        rows = _narrowed(x.reshape(1, math.prod(lead), depth))
        span = Span(w, jnp.zeros(1, jnp.int32), w.columns, whole=True, dtype=rows.dtype)
        return _product(backend, rows, None, (span,))[0].reshape(*lead, w.columns).astype(x.dtype)

    return meshes.automatically(product, product_spec(x, w), x, w)


def product_spec(x: jax.Array, w: QArray | jax.Array, outputs: int = 1) -> PartitionSpec:
    """Returns the sharding of `x @ w`, where `outputs` is the axis of `w`'s output features."""
    columns = meshes.axes_of(w)[outputs]
    return PartitionSpec(*meshes.without(meshes.axes_of(x)[:-1], [columns]), columns)


def _checked_product(x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    spans = tuple(s.replace(first=jnp.asarray(s.first, jnp.int32)) for s in spans)
    batch = x.shape[:1] if sizes is None else sizes.shape
    for span in spans:
        w = span.weight
        if x.shape[2:] != (w.depth,) or span.first.shape != batch or span.count > flat_columns(w):
            raise InputError(
                f"Cannot multiply {x.shape} by {span.first.shape} spans of {span.count} in {w}."
            )
    formats = [span.weight.format for span in spans]
    if len({activation_mode(format) for format in formats}) != 1:
        raise InputError("Weights that share a call must round their activations alike.")
    for format in formats:
        warn_if_slow(format)
    return _product(current(), _narrowed(x), sizes, spans)


def _narrowed(x: jax.Array) -> jax.Array:
    """Half precision stays, since a GPU multiplies it as it is. The rest becomes float32."""
    return x if x.dtype in (jnp.bfloat16, jnp.float16) else x.astype(jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(
    backend: Backend, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    mode = activation_mode(spans[0].weight.format, backend)
    if mode == "fixed":
        return [_with_fixed_step(backend, x, sizes, span) for span in spans]
    return _multiply(backend, mode, x, sizes, spans)


def _in_parts(mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """Multiplies float activations on a CPU with no whole float matrix, as an export does."""
    many = functools.partial(_by_lookups, np.dtype(np.float32), sizes)

    def multiply(span: Span) -> jax.Array:
        if sizes is None and xla_products.sums_quickly_on_cpu(span):
            return xla_products.by_rows(xla_products.one_row_on_cpu, many, x, span)
        return many(x, span)

    return list(map(multiply, spans))


def _parts_obstacle(_: Backend, mode: str, *operands: Any) -> str | None:
    return None if mode == "float" else "it does not round activations"


MATMUL = Op(
    cpu_kernel(cpu_products.matmul, native.matmul_obstacle),
    cuda_kernel(cuda_products.matmul, cuda_products.matmul_obstacle),
    xla(xla_products.matmul, xla_products.matmul_obstacle, on=ACCELERATORS),
    xla(_in_parts, _parts_obstacle, on=("cpu",)),
    reference=reference.matmul,
)


def _with_fixed_step(
    backend: Backend, x: jax.Array, sizes: jax.Array | None, span: Span
) -> jax.Array:
    w = span.weight
    assert w.input_grid is not None and w.format.fixed_bits
    step, lowest = jnp.split(span.for_rows(w.input_grid, sizes, x.shape[1]), 2, axis=-1)
    bare = span.replace(weight=dataclasses.replace(w, input_grid=None), dtype=step.dtype)
    codes = fixed_codes(x.astype(jnp.float32), step, lowest, w.format.fixed_bits)
    return (_multiply(backend, "fixed", codes, sizes, (bare,))[0] * step).astype(span.dtype)


def _multiply(
    backend: Backend, mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    run = functools.partial(MATMUL, backend)
    run = functools.partial(sharded.multiply, run) if may_split() else run
    call, count = jax.custom_batching.custom_vmap(functools.partial(run, mode)), len(spans)
    call.def_vmap(lambda *mapped: (_batched(call, *mapped), [True] * count))
    return call(x, sizes, spans)


@_differentiable.defjvp
def _differentiable_jvp(backend: Backend, primals: Any, tangents: Any) -> Any:
    x, sizes, spans = primals
    ys, mode = _product(backend, x, sizes, spans), activation_mode(spans[0].weight.format, backend)
    return ys, [_LINEAR(backend, mode, tangents[0], sizes, span) for span in spans]


def _linear(mode: str, x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    """The product's linear part, for tangents. It neither rounds `x` nor keeps float weights."""
    return _by_lookups(np.dtype(np.float32), sizes, x, span)


def _narrow_linear(mode: str, x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    """As `_linear`, in the dtype of a GPU's product. Wider results would mean wide gradients."""
    narrow = span.replace(dtype=xla_products.operand_dtype(mode, x, span))
    if may_split():
        return _by_lookups(narrow.dtype, sizes, x, narrow).astype(span.dtype)
    product = jax.checkpoint(functools.partial(xla_products.product, mode))
    return product(sizes, x, narrow).astype(span.dtype)


_LINEAR = Op(xla(_narrow_linear, on=ACCELERATORS), reference=_linear)


def _by_lookups(dtype: np.dtype, sizes: jax.Array | None, x: jax.Array, span: Span) -> jax.Array:
    """Multiplies in `dtype`, by a part of the columns at a time.

    Without the checkpoint, the backward pass would keep float weights. Without the loop, XLA would
    unpack those of all layers before it needs any.
    """
    parts = max(2, ceil_div(span.count * span.weight.depth, _WEIGHTS_AT_ONCE))
    # Adjacent columns are on one device, so on a mesh a part takes columns from every tile.
    is_strided = span.whole and may_split()
    parts = min(TILE, next_power_of_two(parts)) if is_strided else parts
    width = span.weight.pitch // parts if is_strided else ceil_div(span.count, parts)
    step, stride = (1, parts) if is_strided else (width, 1)
    x, stored = in_stored_basis(x, sizes, span), span.without_channel_scales().weight

    @jax.checkpoint
    def part(offset: jax.Array) -> jax.Array:
        ids = span.starts()[:, None] + (offset + stride * jnp.arange(width, dtype=jnp.int32))[None]
        columns = take_columns(stored, ids, is_strided, span.along)
        if sizes is None and dtype != np.float32:
            return xla_products.dot(x.astype(dtype), columns.mT, span.dtype)
        if sizes is None or may_split():
            return dot_columns(x, columns, sizes)
        runs = jnp.clip(sizes, 0, x.shape[1])
        return ragged_dot(x[0], columns.mT, runs, jax.lax.Precision.HIGHEST)[None]

    ys = jax.lax.map(part, step * jnp.arange(parts, dtype=jnp.int32))
    y = jax.lax.collapse(jnp.moveaxis(ys, 0, 3 if is_strided else 2), 2)
    return y[..., : span.count].astype(span.dtype)


@jax.jit(static_argnums=0)  # Equal layers are traced only once.
def _product(
    backend: Backend, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    if not any(isinstance(span.weight, Tiered) for span in spans):
        return _differentiable(backend, x, sizes, spans)
    return [
        _by_tiers(backend, x, sizes, span, span.weight)
        if isinstance(span.weight, Tiered)
        else _differentiable(backend, x, sizes, (span,))[0]
        for span in spans
    ]


def _by_tiers(
    backend: Backend, x: jax.Array, sizes: jax.Array | None, span: Span, w: Tiered
) -> jax.Array:
    if sizes is not None or not span.whole:
        warn_slow("A product with part of a tiered matrix", "that part is unpacked for it")
        ids = span.starts()[:, None] + jnp.arange(span.count, dtype=jnp.int32)[None]
        return dot_columns(x.astype(jnp.float32), take_columns(w, ids), sizes).astype(span.dtype)
    tiers = tuple(Span(tier, span.first, tier.columns, whole=True) for tier in w.tiers)
    ys = _differentiable(backend, x, None, tiers)
    # Not slices of one product: JAX 0.10 on a CPU miscompiles those inside a concatenation.
    shifts = (jnp.dot(x, mean, precision="highest") for mean in jax.lax.stop_gradient(w.means))
    ys = [(y + shift[..., None]).astype(span.dtype) for y, shift in zip(ys, shifts, strict=True)]
    return jnp.concatenate(ys, axis=-1)


def _batched(
    call: Any, size: int, batched: Any, x: jax.Array, sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    """Makes `vmap` of a `call` one call with more rows, or with a larger batch of spans."""
    x_batched, sizes_batched, spans_batched = batched
    if sizes is None and not any_batched(spans_batched):  # The same weights multiply more rows.
        _, batch, rows, depth = x.shape
        ys = call(x.swapaxes(0, 1).reshape(batch, size * rows, depth), None, spans)
        return [y.reshape(batch, size, rows, y.shape[2]).swapaxes(0, 1) for y in ys]

    x, sizes = batch_all(size, (x, sizes), (x_batched, sizes_batched))
    spans = tuple(_batched_span(size, *pair) for pair in zip(spans, spans_batched, strict=True))
    if sizes is None:
        merged = tuple(s.replace(first=merge_leading(s.first)) for s in spans)
        return [y.reshape(*x.shape[:3], y.shape[2]) for y in call(merge_leading(x), None, merged)]
    (span,) = spans
    return jax.lax.map(
        lambda each: call(each[0], each[1], (span.replace(first=each[2], along=None),)),
        (x, sizes, span.first),
    )


def _batched_span(size: int, span: Span, batched: Any) -> Span:
    """Gives `first` the batch axis; a weight's own batch axis joins its stack."""
    first = batch_all(size, span.first, batched.first)
    if not any_batched(batched.weight):
        return span.replace(first=first, along=None)
    weight = batch_all(size, span.weight, batched.weight)
    stride = flat_columns(weight) // size
    offsets = stride * jnp.arange(size, dtype=jnp.int32)[:, None]
    first = jnp.clip(first, 0, stride - span.count) + offsets
    return span.replace(weight=weight, first=first, along=0 if first.shape[1] == 1 else None)
