"""Matmuls with packed weights, written so that XLA runs them well without kernels.

For one row, unpacking is fused into the sum, so float weights are never materialized. For more
rows, a GPU or TPU unpacks one matrix at a time, to the dtype of the activations.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold._compat.tracers import all_varying_axes, vary_over
from bitfold.formats.arrays import Arrays
from bitfold.formats.layout import TILE, ceil_div, split_last
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray, arrays_of, narrow
from bitfold.formats.tiles import decode_tiles
from bitfold.ops.activations import half_dtype
from bitfold.ops.backends import xla_quads
from bitfold.ops.backends.xla_sums import sum_in_place
from bitfold.ops.chunking import map_runs
from bitfold.ops.spans import Span, Spans, flat_columns, in_stored_basis

_SMALL_MATRIX = 2**20  # Smaller matrices are unpacked in batches of up to this many weights.
_CACHED_WEIGHTS = 2**22  # A CPU sums this many at a time, with a byte of scratch for each.
_SYMBOLIC_BLOCK_ROWS = 128  # Rows in a block, when the total is symbolic.

# Multiplies `[rows, depth]` by some tiles of a span's weight, giving `[rows, tiles * TILE]`.
_TileProduct = Callable[[jax.Array, Arrays, Span], jax.Array]
_SpanProduct = Callable[[jax.Array, Span], jax.Array]


def matmul(mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """As `reference.matmul`, but weights are unpacked to the activations' dtype."""
    return in_turn(mode, [x] * len(spans), sizes, spans)


def matmul_obstacle(_: Any, mode: str, *operands: Any) -> str | None:
    return None if mode in ("float", "half") else "it does not round activations to integers"


def in_turn(
    mode: str, xs: Sequence[jax.Array], sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    """Multiplies each span by its own activations, and unpacks one weight at a time."""
    ys: list[jax.Array] = []
    for x, span in zip(xs, spans, strict=True):
        # Otherwise XLA could unpack all of a model's weights early, and keep them through a loop.
        x, weight, ys = lax.optimization_barrier((x, span.weight, ys))
        span, many = span.replace(weight=weight), functools.partial(product, mode, sizes)
        one = functools.partial(_one_row, mode)
        ys.append(by_rows(one, many, x, span) if sizes is None else many(x, span))
    return ys


def by_rows(one: _SpanProduct, many: _SpanProduct, x: jax.Array, span: Span) -> jax.Array:
    """Calls `one` for a single row, and else `many`. In an export the count may be symbolic."""
    if jax.export.is_symbolic_dim(rows := x.shape[1]):
        return lax.cond(jnp.asarray(rows) == 1, one, many, x, span)
    return (one if rows == 1 else many)(x, span)


def product(mode: str, sizes: jax.Array | None, x: jax.Array, span: Span) -> jax.Array:
    """Multiplies by unpacked matrices on a GPU or TPU. JAX can transpose it."""
    x = in_stored_basis(x, sizes, span).astype(operand_dtype(mode, x, span))
    (entries, rows, depth), starts = x.shape, span.starts()
    one = functools.partial(_entry, _unpacked, span)
    if 0 in (rows, len(starts) if sizes is not None else entries):
        zeros = jnp.zeros((entries, rows, span.count), span.dtype)
        return vary_over(zeros, all_varying_axes((x, sizes, span)))
    if sizes is not None:
        # Blocks as tall as the mean run are at most twice as many as the runs.
        height = (
            _SYMBOLIC_BLOCK_ROWS if jax.export.is_symbolic_dim(rows) else ceil_div(rows, len(sizes))
        )
        runs = jnp.clip(sizes, 0, rows)
        return map_runs(lambda block, run: one(block, starts[run]), x[0], runs, height)[None]
    if entries == 1:
        return one(x[0], starts[0])[None]
    at_once = max(span.weight.pitch * depth, _SMALL_MATRIX) // max(1, span.count * depth)
    batch = None if jax.export.is_symbolic_dim(entries) or at_once < 2 else at_once
    return lax.map(lambda each: one(*each), (x, starts), batch_size=batch)


def sums_quickly_on_cpu(span: Span) -> bool:
    """Whether XLA vectorizes the unpacking: of codes in one bit plane, or of quads."""
    level_set = LEVEL_SETS[span.weight.format.grid]
    is_one_plane = level_set.bits in (2, 4, 8) and not level_set.is_trellis
    return is_one_plane or xla_quads.gains(span.weight.format)


def one_row_on_cpu(x: jax.Array, span: Span) -> jax.Array:
    return multiply_rows(_summed_in_parts, in_stored_basis(x, None, span), span)


def operand_dtype(mode: str, x: jax.Array, span: Span) -> np.dtype:
    """Returns the type in which a GPU or TPU multiplies."""
    return x.dtype if mode == "float" and x.dtype == np.float32 else half_dtype(x, span)


def dot(x: jax.Array, columns: jax.Array, dtype: np.dtype) -> jax.Array:
    """Multiplies `[..., rows, depth]` by float32 `[..., depth, n]`, in the type of `x`."""
    # Otherwise XLA would materialize intermediates of the unpacking, each as large as the weight.
    columns = lax.optimization_barrier(narrow(columns, x.dtype))
    wide = dtype if dtype == x.dtype else np.float32
    precision = "highest" if x.dtype == np.float32 else "default"
    return jnp.matmul(x, columns, precision=precision, preferred_element_type=wide).astype(dtype)


def _one_row(mode: str, x: jax.Array, span: Span) -> jax.Array:
    stored = in_stored_basis(x, None, span).astype(operand_dtype(mode, x, span))
    return multiply_rows(_summed, stored, span)


@jax.jit(static_argnums=0)
def multiply_rows(multiply: _TileProduct, x: jax.Array, span: Span) -> jax.Array:
    """Multiplies each entry's one row. There is no dot, so `audit` finds it by this name."""
    one, starts = functools.partial(_entry, multiply, span), span.starts()
    return one(x[0], starts[0])[None] if x.shape[0] == 1 else jax.vmap(one)(x, starts)


def _entry(multiply: _TileProduct, span: Span, x: jax.Array, start: jax.Array) -> jax.Array:
    """Multiplies by all the tiles that the columns from `start` on reach, and crops the result."""
    w, total = span.weight, flat_columns(span.weight) // TILE
    count = w.pitch // TILE if span.whole else min(total, ceil_div(span.count + TILE - 1, TILE))
    first = jnp.minimum(start // TILE, total - count)
    y = multiply(x, _take_tiles(w, first, count), span).astype(span.dtype)
    return lax.dynamic_slice_in_dim(y, 0 if span.whole else start - first * TILE, span.count, 1)


def _take_tiles(w: QArray, first: jax.Array, count: int) -> Arrays:
    """Returns what `decode_tiles` needs, for `count` tiles from the flat index `first` on."""
    arrays = arrays_of(w, per_column=True)
    if w.matrix_scale is not None:
        arrays["matrix_scale"] = jnp.repeat(w.matrix_scale[..., None], w.pitch // TILE, axis=-3)
    flat = {name: lax.collapse(jnp.asarray(each), 0, -2) for name, each in arrays.items()}
    return jax.tree.map(lambda each: lax.dynamic_slice_in_dim(each, first, count), flat)


def _unpacked(x: jax.Array, tiles: Arrays, span: Span) -> jax.Array:
    weights = decode_tiles(tiles, span.weight.format, x.shape[1])
    return dot(x, lax.collapse(weights.swapaxes(0, 1), 1), span.dtype)


def _terms(x: jax.Array, tiles: Arrays, span: Span) -> jax.Array:
    """Returns `[rows, tiles, depth / 4, TILE]`: the sums for the four codes that share a word."""
    x = split_last(x.astype(jnp.float32), 4)[:, None, :, None]
    decode = functools.partial(decode_tiles, tiles, span.weight.format, span.weight.depth)
    return functools.reduce(jnp.add, (x[..., byte] * decode(byte)[None] for byte in range(4)))


def _summed(x: jax.Array, tiles: Arrays, span: Span) -> jax.Array:
    return lax.collapse(sum_in_place(_terms(x, tiles, span), 2), 1)


def _summed_in_parts(x: jax.Array, tiles: Arrays, span: Span) -> jax.Array:
    count = len(tiles["codes"])
    size = ceil_div(count, ceil_div(count * TILE * x.shape[1], _CACHED_WEIGHTS))

    def part(first: jax.Array) -> jax.Array:
        own = jax.tree.map(lambda each: lax.dynamic_slice_in_dim(each, first, size), tiles)
        if xla_quads.gains(span.weight.format):  # An export's count of rows may be symbolic.
            sums = xla_quads.block_sums(x[0], own, span.weight.format)
            terms = jnp.broadcast_to(sums, (x.shape[0], *sums.shape))
        else:
            terms = _terms(x, own, span)
        # Sum by a matmul: on a CPU, XLA does not vectorize a reduction fused with the unpacking.
        ones = lax.optimization_barrier(jnp.ones_like(terms[..., 0]))
        return jnp.einsum("mtk,mtkn->mtn", ones, terms)

    ys = lax.map(part, np.arange(0, count, size, dtype=np.int32))
    last = ys[-1][:, -count % size :]  # The last part overlaps the one before it.
    return lax.collapse(jnp.concatenate([lax.collapse(ys[:-1].swapaxes(0, 1), 1, 3), last], 1), 1)
