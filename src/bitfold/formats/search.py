"""Rounds groups of weights to codes, searching for each group's scale."""

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.arrays import Arrays
from bitfold.formats.format import Format, has_float_zeros, weight_spelling, zero_dtype
from bitfold.formats.levels import E8M0, LEVEL_SETS, LevelSet, reciprocal, to_e4m3

# Candidate scales put a group's largest weight this many steps from the outermost level...
_OFFSETS = (0, -1, -0.8, -0.6, -0.4, -0.2, 0.2, 0.4)
# ...or clip it by these factors. Clipping pays only when outliers crowd the other weights
# onto few levels: large weights matter more to a model than their squared error says.
_CLIPS = (1.07, 1.12, 1.2, 1.35, 1.5, 1.75, 2.0)
_CROWDED = 4  # Clipping is tried only in groups with more weights per level than this.


def round_groups(groups: jax.Array, importance: jax.Array, format: Format) -> Arrays:
    """Rounds float32 `[size, count]`, a group in each column, to codes, scales and zero points.

    `importance` broadcasts to the groups, and weighs each weight's squared error.
    """
    level_set = LEVEL_SETS[format.grid]
    low, high = jnp.minimum(groups.min(0)[None], 0), jnp.maximum(groups.max(0)[None], 0)
    extent = high - low if format.zero_point else jnp.where(high > -low, high, low)
    per_extent = reciprocal(extent)  # Keeps squared errors within float32's range.

    def origin(scale: jax.Array) -> jax.Array | int:
        if not format.zero_point:
            return 2 ** (level_set.bits - 1)
        last = 2**level_set.bits - 1
        return jnp.clip(round_zeros((last - (low + high) * reciprocal(scale)) / 2, format), 0, last)

    def encoded(scale: jax.Array) -> jax.Array:
        if weight_spelling(format) == "int4/asym":
            # With 7 bits, its product with a zero point fits in float16, as GGUF's Q4_1 needs.
            scale = jax.lax.reduce_precision(scale, exponent_bits=8, mantissa_bits=6)
        return level_set.encode_scales(scale)

    def rounded(scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        return nearest(groups * reciprocal(scale), level_set, origin(scale))

    def total(x: jax.Array) -> jax.Array:
        return (importance * x).sum(0, keepdims=True)

    def error_of(scale: jax.Array, levels: jax.Array) -> jax.Array:
        return total(jnp.square((groups - scale * levels) * per_extent))

    def keep_better(
        best: tuple[jax.Array, jax.Array], scale: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        # On a GPU, XLA would otherwise drop the round trip through float16.
        scale = level_set.decode_scales(jax.lax.optimization_barrier(encoded(scale)))
        error = error_of(scale, rounded(scale)[1])
        return (jnp.where(error < best[1], scale, best[0]), jnp.minimum(error, best[1])), None

    near, clipping = _candidates(level_set, bool(format.zero_point))
    crowd = _CROWDED * 2**level_set.bits
    clipping = clipping if len(groups) > crowd else clipping[:0]
    # A group of one sign has no tails, so clipping would only bias it.
    two_signed = (low < 0) & (high > 0)
    divisors = jnp.concatenate(
        [
            jnp.broadcast_to(near[:, None], (len(near), extent.size)),
            jnp.where(two_signed & ((groups != 0).sum(0) > crowd), clipping[:, None], near[0]),
        ]
    )
    best = jnp.zeros_like(extent), total(jnp.square(groups * per_extent))
    (scale, error), _ = jax.lax.scan(keep_better, best, (extent / divisors)[:, None])

    codes, levels = rounded(scale)
    zeros = jnp.asarray(origin(scale), zero_dtype(format)) if format.zero_point else None
    if level_set.scale_type == np.float16:  # Other types of scale are too coarse to refit.
        # Least squares shrinks every group a little, and that bias adds up over a model's layers.
        # Refit the scale so that the error is orthogonal to the weights.
        relative = groups * per_extent
        unbiased = total(relative * groups) * reciprocal(total(relative * levels))
        # The refit is far off if an important weight was rounded to zero.
        scale = jnp.where(two_signed & (error_of(unbiased, levels) <= 2 * error), unbiased, scale)
    # Traced weights cannot be checked beforehand, so let bad ones show in every result.
    scale = jnp.where(jnp.isfinite(groups).all(0, keepdims=True), scale, jnp.nan)
    return {"codes": codes.astype(jnp.uint8), "scales": encoded(scale), "zeros": zeros}


def round_zeros(zeros: jax.Array, format: Format) -> jax.Array:
    """Rounds float32 zero points to those that the format can store."""
    if has_float_zeros(format):
        return jax.lax.reduce_precision(zeros, exponent_bits=5, mantissa_bits=10)
    return jnp.round(zeros)


def _candidates(level_set: LevelSet, zero_point: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns candidates for `extent / scale`: those that fit the levels, and those that clip."""
    none = np.zeros(0, np.float32)
    if level_set.scale_type == E8M0:  # Rounded down, these give the two powers of two that can fit.
        return np.array([4, 2], np.float32), none
    if level_set.is_float8:  # A float's precision is relative, so a few arbitrary scales do.
        return np.array([448, 400, 352, 304, 256], np.float32), none
    if level_set.first_code:  # Ternary: the best scale is well below the largest weight.
        return np.linspace(1, 1.5, 6, dtype=np.float32), np.geomspace(1.65, 8, 14, dtype=np.float32)
    levels = np.sort(level_set.levels)
    if zero_point:
        ends = [(len(levels) - 1, 1)]
    elif level_set.has_matrix_scale:  # E4M3 scales are stored without a sign.
        ends = [(levels[-1], levels[-1] - levels[-2])]
    elif level_set.table is None:  # The scale's sign gives the largest weight the longer side.
        ends = [(levels[0], -1)]
    else:
        ends = [(levels[0], levels[0] - levels[1]), (levels[-1], levels[-1] - levels[-2])]
    near = [end + offset * step for end, step in ends for offset in _OFFSETS]
    clipping = [end * factor for end, _ in ends for factor in _CLIPS]
    return np.array(near, np.float32), np.array(clipping, np.float32)


def nearest(
    x: jax.Array, level_set: LevelSet, origin: jax.Array | int
) -> tuple[jax.Array, jax.Array]:
    """Returns the code of the level nearest to `x`, and that level."""
    if level_set.table is None:
        whole = origin if isinstance(origin, int) else jnp.floor(origin)  # Ties go to even levels.
        codes = jnp.round(x + (origin - whole)) + whole
        codes = jnp.clip(codes, level_set.first_code, 2**level_set.bits - 1)
        return codes, codes - origin
    if level_set.is_float8:
        codes = to_e4m3(x)
        return codes.astype(x.dtype), level_set.decode(codes)
    levels, indices = np.unique(level_set.levels, return_index=True)
    codes, nearest = jnp.full_like(x, indices[0]), jnp.full_like(x, levels[0])
    for below, level, index in zip(levels, levels[1:], indices[1:], strict=False):
        above = x > (below + level) / 2
        codes, nearest = jnp.where(above, float(index), codes), jnp.where(above, level, nearest)
    return codes, nearest
