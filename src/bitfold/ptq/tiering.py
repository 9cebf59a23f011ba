"""Cuts a vocabulary into tiers: runs of tokens that matter alike, and get a width of their own.

Tokenizers number their tokens roughly by frequency, so the tokens keep their order.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from bitfold.formats.format import Format
from bitfold.formats.layout import TILE, ceil_div
from bitfold.formats.strips import strip_slices
from bitfold.ptq.placement import is_on_device
from bitfold.ptq.statistics import Statistics
from bitfold.ptq.threads import for_each
from bitfold.transform.planning import Target

T = TypeVar("T")
_MIN_COLUMNS = 20_000  # In a narrower matrix, more kernel calls would cost more than they gain.
_CUTS = 384  # So many places are tried for a tier's end.
_MAX_TIERS = 8
# Each further tier must lower the matrix's loss by the first share. All together must do so by the
# second, since no other step is fused with their product.
_MIN_GAIN, _MIN_TOTAL_GAIN = 0.02, 0.2
# Calibration sees few languages and topics, so this share of all importance is spread evenly. It
# keeps any token within about 2 bits of the width that a matrix without tiers would have.
_EVEN_SHARE = 0.05


class Tier(NamedTuple):
    columns: int
    format: Format


def can_have_tiers(target: Target, statistics: Statistics) -> bool:
    """Columns that make up for one another's errors, as a wide MLP's do, stay together."""
    is_matrix = target.weight.ndim == 2 and len(target.axes) == 1
    return is_matrix and len(statistics.columns) >= _MIN_COLUMNS and statistics.outputs is None


def is_worth_it(whole: float, tiers: Sequence[tuple[int, float]]) -> bool:
    """Takes the sensitivity of a matrix, and the columns and sensitivity of each of its tiers."""
    columns, costs = np.array(tiers).T
    shares = columns / columns.sum()
    return bool(np.prod((costs / shares) ** shares) < (1 - _MIN_TOTAL_GAIN) * whole)


def tier_sizes(statistics: Statistics) -> list[int]:
    """Returns the columns of each tier.

    A bit more quarters the error, so if widths suit importances, the loss is proportional to the
    geometric mean of the importances, each averaged over its tier. This minimizes that.
    """
    importance, count = _importance(statistics), len(statistics.columns)
    ends = np.append(np.arange(0, count, ceil_div(count, _CUTS * TILE) * TILE), count)
    sums = np.append(0, importance.cumsum())[ends]
    columns, totals = (x[None] - x[:, None] for x in (ends, sums))  # [from one end, to another]
    with np.errstate(all="ignore"):
        losses = np.where(columns > 0, columns / count * np.log(totals / columns), np.inf)
    best = losses[0]  # The least loss up to each end.
    cuts: list[np.ndarray] = []  # For each count of tiers and each end, the end before.
    while len(cuts) + 1 < _MAX_TIERS:
        longer = best[:, None] + losses + _MIN_GAIN
        cuts.append(np.where(longer.min(0) < losses[0], longer.argmin(0), 0))
        best = np.minimum(longer.min(0), losses[0])
    chosen = itertools.accumulate(reversed(cuts), lambda end, cut: cut[end], initial=len(ends) - 1)
    return np.diff(ends[sorted({0, *chosen})]).tolist()


def for_each_tier(
    function: Callable[[int, np.ndarray, Statistics], T],
    matrix: np.ndarray,
    statistics: Statistics,
    sizes: Sequence[int],
) -> tuple[list[T], np.ndarray]:
    """Returns a function of each tier of a matrix `[columns, depth]`, and the tiers' mean columns.

    The function takes a tier's index, its columns less their mean, and their statistics. The mean
    may be half of a vocabulary's energy, and rounding errors grow with that.
    """
    importance, ends = _importance(statistics), [0, *itertools.accumulate(sizes)]

    def one(index: int) -> tuple[T, np.ndarray]:
        columns, own = (x[ends[index] : ends[index + 1]] for x in (matrix, importance))
        # Which of a tier's tokens calibration happened to see is largely chance.
        own = ((own + own.mean()) / 2).astype(np.float32)
        strips, centred = strip_slices(*columns.shape), np.empty(columns.shape, columns.dtype)
        shares = own / own.sum()
        mean = np.sum([shares[strip] @ columns[strip].astype(np.float32) for strip in strips], 0)
        for strip in strips:
            centred[strip] = columns[strip].astype(np.float32) - mean
        of_tier = dataclasses.replace(statistics, columns=own, outputs=None)
        return function(index, centred, of_tier), mean

    # An accelerator has been checked for room for only one.
    most = 1 if is_on_device(statistics.inputs) else None
    found = for_each(one, sorted(range(len(sizes)), key=lambda i: -sizes[i]), most=most)
    results, means = zip(*(found[index] for index in range(len(sizes))), strict=True)
    return list(results), np.stack(means)


def _importance(statistics: Statistics) -> np.ndarray:
    columns = statistics.columns.astype(np.float64)
    return (1 - _EVEN_SHARE) * columns + _EVEN_SHARE * columns.mean()
