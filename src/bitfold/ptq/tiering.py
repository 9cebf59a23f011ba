"""Cuts a vocabulary into tiers: runs of tokens that matter alike, and get a width of their own.

Tokenizers number their tokens roughly by frequency, so the tokens keep their order.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitfold.formats.format import Format
from bitfold.formats.layout import TILE, ceil_div
from bitfold.formats.strips import strip_slices
from bitfold.ptq.statistics import Statistics
from bitfold.transform.planning import Target

_MIN_COLUMNS = 20_000  # In a narrower matrix, more kernel calls would cost more than they gain.
_CUTS = 384  # So many places are tried for a tier's end.
_MAX_TIERS = 8
_MIN_GAIN = 0.02  # Each further tier must lower the matrix's loss by this share.
# Calibration sees few languages and topics, so this share of all importance is spread evenly. It
# keeps any token within about 1.5 bits of the width that a matrix without tiers would have.
_EVEN_SHARE = 0.1


class Tier(NamedTuple):
    columns: int
    format: Format


def can_have_tiers(target: Target) -> bool:
    weight, axes = target
    return weight.ndim == 2 and len(axes) == 1 and weight.shape[1 - axes[0]] >= _MIN_COLUMNS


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
    best, cuts = losses[0], []  # The least loss up to each end, and for it the previous end.
    while len(cuts) + 1 < _MAX_TIERS:
        longer = best[:, None] + losses + _MIN_GAIN
        cuts.append(np.where(longer.min(0) < losses[0], longer.argmin(0), 0))
        best = np.minimum(longer.min(0), losses[0])
    chosen = itertools.accumulate(reversed(cuts), lambda end, cut: cut[end], initial=len(ends) - 1)
    return np.diff(ends[sorted({0, *chosen})]).tolist()


def split(
    matrix: np.ndarray, statistics: Statistics, sizes: list[int]
) -> Iterator[tuple[np.ndarray, np.ndarray, Statistics]]:
    """Yields each tier of `[columns, depth]` less its mean column, that mean, and its statistics.

    The mean may be half of a vocabulary's energy, and rounding errors grow with that.
    """
    importance = _importance(statistics)
    for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
        # Which of a tier's tokens calibration happened to see is largely chance.
        own = importance[start:stop] + importance[start:stop].mean()
        columns, strips = matrix[start:stop], strip_slices(stop - start, matrix.shape[1])
        shares = (own / own.sum()).astype(np.float32)
        mean = sum(shares[strip] @ columns[strip].astype(np.float32) for strip in strips)
        centred = np.empty(columns.shape, columns.dtype)
        for strip in strips:
            centred[strip] = columns[strip].astype(np.float32) - mean
        total = np.float32(importance[start:stop].sum() * statistics.columns.sum(dtype="f8"))
        yield centred, mean, dataclasses.replace(statistics, columns=total * shares, outputs=None)


def _importance(statistics: Statistics) -> np.ndarray:
    """Returns each column's share."""
    shares = statistics.columns / statistics.columns.sum(dtype=np.float64)
    return (1 - _EVEN_SHARE) * shares + _EVEN_SHARE / len(shares)
