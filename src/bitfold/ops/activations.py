"""Rounds activations to int8, as the kernels do."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.layout import BLOCK, split_last
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray
from bitfold.ops.spans import Span, in_stored_basis
from bitfold.ops.windows import Windows

# In the order of `Rounding` in kernels/steps.h.
MODES = ("float", "int8", "int8/row", "fixed")


def fixed_codes(x: jax.Array, step: jax.Array, lowest: jax.Array, bits: int) -> jax.Array:
    """Returns the nearest of `2**bits` integers from `lowest` on to `x / step`, as floats."""
    return jnp.clip(jnp.round(x * (1 / step)), lowest, lowest + (2**bits - 1))


def round_activations(
    x: jax.Array, mode: str, row_axes: tuple[str, ...] = ()
) -> tuple[jax.Array, jax.Array]:
    """Returns integers from -128 to 127 and their scales, both float32 and shaped as `x`.

    A row with one scale may be split over the mesh axes `row_axes`.
    """
    if mode == "fixed":  # `x` holds integers already, from `fixed_codes`.
        return x, jnp.ones_like(x)
    depth = x.shape[-1]
    groups = split_last(x, BLOCK if mode == "int8" else depth)
    scales = jnp.maximum(groups * (1 / 127), groups * (-1 / 128)).max(-1, keepdims=True)
    scales = jax.lax.pmax(scales, row_axes) if row_axes else scales
    codes = jnp.round(groups * jnp.where(scales >= np.finfo(np.float32).tiny, 1 / scales, 0))
    codes, scales = (
        jax.lax.collapse(jnp.broadcast_to(part, groups.shape), -2)[..., :depth]
        for part in (codes, scales)
    )
    return codes, scales


def rounds_pixels(
    mode: str, windows: Windows, channels: int, channels_first: bool, w: QArray
) -> bool:
    """Whether a convolution's kernel rounds each pixel once, as a row, and not each patch."""
    taps, step = math.prod(w.taps for w in windows), math.prod(w.stride for w in windows)
    has_blocks = channels % BLOCK == 0 and not channels_first
    is_plain = w.gains is None and not LEVEL_SETS[w.format.grid].is_float8
    return mode in ("int8", "int8/row") and taps >= max(2, step) and has_blocks and is_plain


def as_half(x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    """As `in_stored_basis`, and rounded to bfloat16 unless it is still in half precision."""
    stored = in_stored_basis(x, sizes, span)
    if span.weight.gains is None and x.dtype == half_dtype(x, span):
        return stored
    return jax.lax.reduce_precision(stored, exponent_bits=8, mantissa_bits=7)


def half_dtype(x: jax.Array, span: Span) -> np.dtype:
    """Returns the type that holds `as_half`. Channel scales could carry float16 past its range."""
    is_kept = x.dtype == jnp.float16 and span.weight.gains is None
    return np.dtype(jnp.float16 if is_kept else jnp.bfloat16)
