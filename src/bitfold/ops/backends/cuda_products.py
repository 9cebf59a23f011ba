"""Calls the CUDA kernels of kernels/cuda/handlers/products.h: matmuls with packed weights.

Up to `_MAX_ROWS` rows of int8 activations meet the packed codes on the tensor cores. Otherwise a
kernel unpacks the weight once, and XLA multiplies it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax

from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK, TILE, ceil_div, pad_last
from bitfold.formats.levels import LEVEL_SETS
from bitfold.ops.activations import MODES, half_dtype
from bitfold.ops.backends import native, xla_products
from bitfold.ops.backends.plan import Plan
from bitfold.ops.backends.reference import MatmulOptions, finished
from bitfold.ops.epilogue import Epilogue
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Span, Spans

# As in kernels/cuda/products.h. The last is the size of `Rounded`.
_MAX_SIBLINGS, _MAX_DEPTH, _STRIP, _CHUNK, _ROUNDED_BYTES = 4, 2**20, 32, 256, 320
_MAX_ROWS = 128  # The kernel unpacks a weight again for every 64 rows.
_MAX_SHARED_DEPTH = 2**16  # Rounded, so many activations fit in any GPU's shared memory.
_SMALL_WEIGHTS = 2**25  # Reading so many takes about as long as two more launches.
_MAX_WARPS = 2**12  # So many fill any GPU, so a depth is cut into no more slices than they need.
_MAX_INT32_DEPTH = 2**17 - BLOCK  # Sums of so many products of int8 cannot overflow.
_UNROUNDED, _DYNAMIC = ("float", "half"), ("int8", "int8/row")


def format_obstacle(format: Format, mode: str) -> str | None:
    level_set = LEVEL_SETS[format.grid]
    if level_set.is_float8:
        return "the CUDA kernels multiply integers, and its levels are floats"
    if mode in _UNROUNDED and (level_set.levels / level_set.unit % 1).any():
        return f"with {mode} activations, its levels do not fit the CUDA kernels' int8"
    return native.format_obstacle(format)


def matmul_obstacle(_: Any, mode: str, x: jax.Array, sizes: Any, spans: Spans) -> str | None:
    if x.shape[-1] > _MAX_DEPTH:
        return f"the CUDA kernels take up to {_MAX_DEPTH} input features"
    if mode in _UNROUNDED:
        is_half = xla_products.operand_dtype(mode, x, spans[0]) != np.float32
        if not is_half or sizes is not None or x.shape[0] != 1 or x.shape[1] == 1:
            return f"with {mode} activations, a kernel only unpacks one matrix for several rows"
    return next(filter(None, (format_obstacle(span.weight.format, mode) for span in spans)), None)


def fused_matmul_obstacle(
    backend: Any, options: MatmulOptions, x: jax.Array, norm: Any, spans: Spans, *_: Epilogue
) -> str | None:
    if options.windows or options.chained:
        return "there is no CUDA kernel for convolutions or chains"
    if options.mode not in _DYNAMIC:
        return f"{options.mode} activations are rounded outside the kernel"
    return matmul_obstacle(backend, options.mode, x, None, spans)


def matmul(mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    return _multiply(MatmulOptions(mode), x, sizes, None, spans, [Epilogue()] * len(spans))


def fused_matmul(
    options: MatmulOptions, x: jax.Array, norm: Norm | None, spans: Spans, *epilogues: Epilogue
) -> list[jax.Array]:
    return [y[0] for y in _multiply(options, x[None], None, norm, spans, epilogues)]


def _multiply(
    options: MatmulOptions,
    x: jax.Array,
    sizes: jax.Array | None,
    norm: Norm | None,
    spans: Spans,
    epilogues: Sequence[Epilogue],
) -> list[jax.Array]:
    batch, rows, _ = x.shape
    if 0 in (batch, rows, len(spans[0].first)):
        results = spans[:1] if options.is_gated else spans
        return [jnp.zeros((batch, rows, span.count), span.dtype) for span in results]
    if batch == 1 and sizes is None and (rows > _MAX_ROWS or options.mode in _UNROUNDED):
        return _unpacked(options, x, norm, spans, epilogues)
    groups = (slice(i, i + _MAX_SIBLINGS) for i in range(0, len(spans), _MAX_SIBLINGS))
    return [y for g in groups for y in _packed(options, x, sizes, norm, spans[g], epilogues[g])]


def _packed(
    options: MatmulOptions,
    x: jax.Array,
    sizes: jax.Array | None,
    norm: Norm | None,
    spans: Spans,
    epilogues: Sequence[Epilogue],
) -> list[jax.Array]:
    plan = _plan_for_rows(options.mode, x, sizes, norm)
    plan.fields += len(spans), options.is_gated
    results = [ShapeDtypeStruct((*x.shape[:2], span.count), span.dtype) for span in spans]
    for span, epilogue, result in zip(spans, epilogues, results, strict=True):
        _add_span(plan, span)
        plan.add_epilogue(epilogue, result.shape)
    results = results[:1] if options.is_gated else results
    return _call("matmul", plan, results + _scratch(x, spans, options.is_gated))[: len(results)]


def _scratch(x: jax.Array, spans: Spans, is_gated: bool) -> list[ShapeDtypeStruct]:
    """Returns `Scratch` for multiplying by tile, or nothing if multiplying by row is quicker."""
    rows, depth, entries = x.shape[0] * x.shape[1], x.shape[2], len(spans[0].first)
    chunks, columns = ceil_div(depth, _CHUNK), sum(map(_window, spans))
    repeats = rows - entries  # How often a weight would be read again.
    if repeats * depth * columns <= _SMALL_WEIGHTS and depth << is_gated <= _MAX_SHARED_DEPTH:
        return []
    warps = max(1, columns // _STRIP) * max(entries, ceil_div(rows, 32))
    splits = min(chunks, max(1, _MAX_WARPS // warps))
    return [
        ShapeDtypeStruct((len(spans), rows, chunks, _ROUNDED_BYTES), np.uint8),
        ShapeDtypeStruct((splits, rows, columns), np.float32),
    ]


def _unpacked(
    options: MatmulOptions,
    x: jax.Array,
    norm: Norm | None,
    spans: Spans,
    epilogues: Sequence[Epilogue],
) -> list[jax.Array]:
    """Multiplies `[1, rows, depth]` in int8 if both operands have one scale, else in 16 bits."""
    sums: list[jax.Array] = []
    shared = None  # The 16-bit activations of all weights that have no channel scales.
    for span in spans:
        w = span.weight
        has_one_scale = w.scales.shape[-2] == 1 and w.zeros is None and w.depth <= _MAX_INT32_DEPTH
        if has_one_scale and options.mode in ("int8/row", "fixed"):
            rows = _prepare(options.mode, x, norm, span, np.dtype(np.int8))
        elif w.gains is None:
            rows = shared = shared or _prepare(options.mode, x, norm, span, half_dtype(x, span))
        else:
            rows = _prepare(options.mode, x, norm, span, half_dtype(x, span))
        # Otherwise XLA could unpack all of a model's weights early, and keep them through a loop.
        rows, weight, sums = lax.optimization_barrier((rows, w, sums))
        sums.append(_product(span.replace(weight=weight), *rows))
    return [y[None] for y in finished(sums, spans, epilogues, options.is_gated)]


def _prepare(
    mode: str, x: jax.Array, norm: Norm | None, span: Span, dtype: np.dtype
) -> list[jax.Array]:
    """Returns the rounded rows in the weight's basis, in whole blocks, and for int8 scales too."""
    if dtype != np.int8 and mode not in _DYNAMIC and not norm and span.weight.gains is None:
        return [_padded(x[0].astype(dtype), BLOCK)]  # XLA fuses this into whatever makes `x`.
    plan = _plan_for_rows("float" if mode in _UNROUNDED else mode, x, None, norm)
    _, rows, depth = x.shape
    _add_span(plan, span)
    prepared = ShapeDtypeStruct((rows, depth + -depth % BLOCK), dtype)
    return _call("prepare", plan, [prepared, (rows,)] if dtype == np.int8 else [prepared])


def _product(span: Span, x: jax.Array, steps: jax.Array | None = None) -> jax.Array:
    plan, window, width = Plan(span.weight.depth), _window(span), x.shape[1]
    _add_span(plan, span)
    if steps is None:
        (matrix,) = _call("unpack", plan, [ShapeDtypeStruct((width, window), x.dtype)])
        y = xla_products.dot(x, matrix, span.dtype if span.dtype == x.dtype else np.dtype("f4"))
    else:
        levels, scales = _call("unpack", plan, [ShapeDtypeStruct((window, width), "i1"), (window,)])
        sums = jnp.einsum("mk,nk->mn", x, levels, preferred_element_type=jnp.int32)
        y = sums.astype(jnp.float32) * scales[None] * steps[:, None]
    start = 0 if span.starts_at_zero else span.starts()[0] % TILE
    return lax.dynamic_slice_in_dim(y, start, span.count, 1)


def _window(span: Span) -> int:
    """As `WindowOf` in kernels/cuda/products.h."""
    return ceil_div(span.count + (0 if span.starts_at_zero else TILE - 1), _STRIP) * _STRIP


def _plan_for_rows(mode: str, x: jax.Array, sizes: jax.Array | None, norm: Norm | None) -> Plan:
    plan = Plan(MODES.index(mode), x.shape[2])
    plan.operands.append(_padded(x))
    plan.add_optional(sizes)
    plan.add_optional_norm(jax.tree.map(_padded, norm))
    return plan


def _add_span(plan: Plan, span: Span) -> None:
    plan.fields.append(span.count)
    gains = jax.tree.map(_padded, span.weight.gains)
    plan.add_span(span.replace(weight=dataclasses.replace(span.weight, gains=gains)))


def _call(op: str, plan: Plan, shapes: Sequence[Any]) -> list[jax.Array]:
    operands = jax.tree.leaves(plan.operands)
    return native.call(f"bitfold_{op}_cuda", shapes, *operands, plan=plan.attribute)


def _padded(x: jax.Array, multiple: int = 4) -> jax.Array:
    """The kernels load four channels at once."""
    return pad_last(x, multiple) if x.shape[-1] % multiple else x
