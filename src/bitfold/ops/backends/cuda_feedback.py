"""Binds the CUDA kernel for GPTQ's inner loop. See kernels/cuda/feedback.h."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bitfold.formats.levels import LevelSet
from bitfold.ops.backends import native

_TABLE_SIZE = 256
_SUBSETS = 4  # Of a trellis's levels.


class Grid(NamedTuple):
    """A `LevelSet` as data."""

    table: Any  # A `LevelTable`: the sorted levels, the bounds between them, and their codes.
    origin: Any  # The code of 0, without zero points.


def grid_of(level_set: LevelSet) -> Grid:
    if level_set.is_trellis:
        levels, stride, half = level_set.levels, _SUBSETS, 2 ** (level_set.bits - 1)
        places = np.arange(_TABLE_SIZE // 2)
        rests = places // _SUBSETS ^ places % 2 * (half - 1)
        codes = np.concatenate([rests, rests + half])
    else:
        used = level_set.first_code + np.flatnonzero(
            np.isfinite(level_set.levels[level_set.first_code :])
        )
        levels, firsts = np.unique(level_set.levels[used], return_index=True)
        stride, codes = 1, used[firsts]
    table = np.full((3, _TABLE_SIZE), np.nan, np.float32)
    table[0, : len(levels)], table[2, : len(codes)] = levels, codes
    table[1, stride : len(levels)] = (levels[:-stride] + levels[stride:]) / 2
    return Grid(table, np.float32(2 ** (level_set.bits - 1)))


def round_rows(is_trellis: bool, grid: Grid, *operands: jax.Array) -> tuple[jax.Array, ...]:
    """Returns codes and errors. The operands are as in ptq/feedback.py."""
    weights, targets, scales, origins, importance, feeds = operands
    operands = weights, targets, scales, origins - grid.origin, importance, feeds, grid.table
    types, trellis = native.ids_and_floats(weights.shape), np.bool_(is_trellis)
    return tuple(native.call("bitfold_feedback_cuda", types, *operands, trellis=trellis))
