"""Trellis-coded quantization (Marcellin and Fischer, 1990), in rings across a tile's columns.

A code of `k` bits chooses among `2**(k + 1)` sorted levels, with the help of its neighbours. Let
`p[t]` be the highest bit of the code of column `t`, at the same input channel, with `t` counted
around the tile, and let `r` be its other bits. Then that column has the level at the place
`4 * r + 2 * (p[t] ^ p[t - 1] ^ p[t - 2])`, counted from the top if `p[t - 1]` is set, and else from
the bottom. Columns that only pad a tile have the code 0.

So the bits `p` choose one of four interleaved subsets of the levels, and Viterbi's algorithm finds
the best path of them around the ring. Its state is the last two. An odd width keeps them in a plane
of their own, and counting from either end lets a kernel look up half of the levels and mirror them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.layout import TILE
from bitfold.formats.levels import LevelSet, reciprocal

_STATES = 4
# The granular error: mean squared error divided by the squared spacing of the levels. It is lower
# for the outer levels, where the best path nearly always takes the nearest one.
_INNER_GRAIN, _OUTER_GRAIN = 0.26, 1 / 12
# The scales that are searched, relative to the one that puts a group's largest weight on the
# outermost level, and how often that range is halved.
_LEAST_SHARE, _MOST_SHARE, _BISECTIONS = 0.35, 1.8, 5

_Survivors = list[tuple[jax.Array, jax.Array]]  # Per state: cost and path for each start state.


def decode(
    level_set: LevelSet, codes: jax.Array, previous: jax.Array, before_that: jax.Array
) -> jax.Array:
    """Returns each code's level, given the codes of the two columns before its own."""
    top, half = level_set.bits - 1, 2 ** (level_set.bits - 1)
    # The table does most of the arithmetic, because XLA would not fuse so many steps into a sum.
    high, rest, is_odd = np.indices((2, half, 2)).reshape(3, -1)
    places = 4 * (rest ^ is_odd * (half - 1)) + 2 * high + is_odd
    entries = 2 * (codes ^ before_that & half) + (previous >> top)
    return jnp.asarray(level_set.levels[places])[entries]


def earlier_codes(codes: jax.Array) -> list[jax.Array]:
    """Returns the last two arguments of `decode`, for matrices `[..., columns, depth]`."""
    rings = _as_rings(codes)
    return [_as_columns(jnp.roll(rings, steps, axis=-2), codes.shape[-2]) for steps in (1, 2)]


def grain_of(level_set: LevelSet) -> np.ndarray:
    """Returns what `search_scales` needs of the levels. As data, it lets widths share a program."""
    levels, count = level_set.levels, len(level_set.levels)
    reach = (levels[-1] - levels[0]) / 2
    inner, outer = np.diff(levels)[count // 4 : -count // 4].mean(), levels[-1] - levels[-2]
    errors = _INNER_GRAIN * (inner / reach) ** 2, _OUTER_GRAIN * (outer / reach) ** 2
    return np.array([*errors, reach], np.float32)


def search_scales(groups: jax.Array, importance: jax.Array, grain: Any) -> jax.Array:
    """Returns scales `[1, count]` for `[size, count]`, minimizing the expected error.

    The error is the granular one, from the spacing of the levels, plus the clipping error.
    """
    inner, outer, reach = grain
    largest = jnp.abs(groups).max(0, keepdims=True)
    sizes = jnp.abs(groups) * reciprocal(largest)

    def halve(_: int, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Keeps the half that `share**2 * (inner + (outer - inner) * within**4) + clipped**2`
        falls toward."""
        low, high = bounds
        ratios = sizes / (share := jnp.sqrt(low * high))
        slopes = jnp.where(ratios < 1, inner - (outer - inner) * ratios**4, outer + 1 - ratios)
        rises = (importance * slopes).sum(0, keepdims=True) > 0
        return jnp.where(rises, low, share), jnp.where(rises, share, high)

    bounds = jnp.full_like(largest, _LEAST_SHARE), jnp.full_like(largest, _MOST_SHARE)
    low, high = jax.lax.fori_loop(0, _BISECTIONS, halve, bounds)
    return largest * jnp.sqrt(low * high) / reach


def best_path(x: jax.Array, costs: jax.Array, level_set: LevelSet) -> tuple[jax.Array, jax.Array]:
    """Returns the int32 codes and the levels with the least sum of `costs * (x - level)**2`.

    Both operands are `[..., columns, depth]`. Zero-cost columns at the end of a ring may be
    padding, so they get the code 0.
    """
    columns = x.shape[-2]
    x, costs = (
        jnp.moveaxis(_as_rings(jnp.nan_to_num(array, posinf=0, neginf=0)), -2, 0)
        for array in (x, costs)
    )
    is_padding = jax.lax.cummax(costs, reverse=True) == 0
    paths = _viterbi(x, costs, is_padding, level_set)
    places = np.arange(TILE, dtype=np.int32).reshape(-1, *[1] * paths.ndim)
    bit, previous, before_that = (paths[None] >> (places - back) % TILE & 1 for back in range(3))
    indices, levels = _nearest_in_subset(x, previous + 2 * (bit ^ before_that), level_set)
    half = 2 ** (level_set.bits - 1)
    codes = jnp.where(is_padding, 0, bit * half + ((indices >> 2) ^ previous * (half - 1)))
    return jax.tree.map(lambda y: _as_columns(jnp.moveaxis(y, 0, -2), columns), (codes, levels))


def _as_rings(matrices: jax.Array) -> jax.Array:
    *stack, columns, depth = matrices.shape
    padded = jnp.pad(matrices, [(0, 0)] * len(stack) + [(0, -columns % TILE), (0, 0)])
    return padded.reshape(*stack, -1, TILE, depth)


def _as_columns(rings: jax.Array, columns: int) -> jax.Array:
    return jax.lax.collapse(rings, -3, -1)[..., :columns, :]


def _viterbi(
    x: jax.Array, costs: jax.Array, is_padding: jax.Array, level_set: LevelSet
) -> jax.Array:
    """Returns the bits of each ring's path, for operands `[TILE, ...]`. It tries every start."""

    def step(survivors: _Survivors, column: tuple[jax.Array, ...]) -> tuple[_Survivors, None]:
        place, x, cost, is_fixed = column
        errors = [cost * (x - _nearest_in_subset(x, s, level_set)[1]) ** 2 for s in range(4)]
        extended = []
        for previous, bit in np.ndindex(2, 2):
            (first, path), (second, other) = survivors[previous], survivors[2 + previous]
            first += errors[previous + 2 * bit][None]
            second += errors[previous + 2 * (1 - bit)][None]
            total = jnp.where(is_fixed[None] & (bit == 1), jnp.inf, jnp.minimum(first, second))
            extended.append((total, jnp.where(second < first, other, path) | bit << place))
        return extended, None

    starts = jax.lax.broadcasted_iota(jnp.int32, (_STATES, *x.shape[1:]), 0)
    survivors = [
        (jnp.where(starts == state, 0, np.float32(np.inf)), jnp.zeros_like(starts))
        for state in range(_STATES)
    ]
    survivors, _ = jax.lax.scan(
        step, survivors, (jnp.arange(TILE, dtype=jnp.int32), x, costs, is_padding)
    )
    min_cost, best = (part[0] for part in survivors[0])
    for state, (total, path) in list(enumerate(survivors))[1:]:  # End state = start state.
        best = jnp.where(total[state] < min_cost, path[state], best)
        min_cost = jnp.minimum(min_cost, total[state])
    return best


def _nearest_in_subset(
    x: jax.Array, subset: jax.Array | int, level_set: LevelSet
) -> tuple[jax.Array, jax.Array]:
    """Returns the index and the value of the nearest of the levels `subset`, `subset + 4`, ..."""

    def own(four: np.ndarray) -> jax.Array:
        return (
            four[subset]
            if isinstance(subset, int)
            else jax.lax.select_n(subset, *(jnp.full_like(x, level) for level in four))
        )

    first, *others = map(own, level_set.levels.reshape(-1, 4))
    index, nearest = jnp.zeros(x.shape, jnp.int32) + subset, jnp.broadcast_to(first, x.shape)
    for below, level in zip([first, *others], others, strict=False):
        is_above = x >= (below + level) / 2
        index, nearest = jnp.where(is_above, index + 4, index), jnp.where(is_above, level, nearest)
    return index, nearest
