"""Sums the statistics of observed weights on the host, while a program runs."""

import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bitfold.formats.layout import ceil_div
from bitfold.formats.qarray import QArray
from bitfold.ptq.gram import Gram
from bitfold.ptq.statistics import MAX_INPUTS, Statistics, output_blocks, spread_of
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.observed import Observed


class Tally:
    """The `Statistics` of one matrix, while rows are still being added."""

    def __init__(self, columns: int, in_features: int, has_gradients: bool) -> None:
        self.rows, self.has_gradients, self._spread = 0, has_gradients, 0.0
        self._inputs = Gram(in_features)
        # What the diagonal of the outputs lacks.
        self._columns = np.full(columns, not has_gradients, np.float32)
        blocks, self._block = output_blocks(columns, in_features) if has_gradients else (0, 0)
        self._outputs = [Gram(self._block) for _ in range(blocks)]

    def add_inputs(self, x: np.ndarray) -> None:
        self.rows += int(x.any(axis=1).sum())
        self._inputs.add(x, np.ones(len(x), np.float32))

    def add_product(self, x: np.ndarray, gradient: np.ndarray, start: int) -> None:
        """Adds rows of activations, and the gradients of the outputs from column `start` on."""
        of_gradient, of_x = _sizes(gradient), _sizes(x)
        # Inputs that are not finite stay, so that encoding refuses them.
        if not (live := _is_live(of_gradient) & (of_x != 0)).all():
            gradient, of_gradient, x, of_x = (a[live] for a in (gradient, of_gradient, x, of_x))
        self._count(of_gradient)
        self._inputs.add(x, of_gradient / of_x)
        weights, stop = of_x / of_gradient, start + gradient.shape[1]
        if not self._outputs:
            self._columns[start:stop] += weights @ np.square(gradient)
        for block, first in zip(self._outputs, itertools.count(0, self._block)):
            low, high = max(start, first), min(stop, first + self._block)
            if low < high:
                block.add(gradient[:, low - start : high - start], weights, low - first)

    def add_lookup(self, ids: np.ndarray, gradient: np.ndarray) -> None:
        """Adds looked-up columns. Their gradients weigh their errors, as inputs otherwise do."""
        sizes = _sizes(gradient)
        self._count(sizes)
        self._inputs.add(gradient, 1 / sizes)
        np.add.at(self._columns, ids, sizes)

    def _count(self, sizes: np.ndarray) -> None:
        self.rows += len(sizes)
        self._spread += float(spread_of(sizes, len(sizes)))

    def statistics(self) -> Statistics:
        outputs, columns = [block.total() for block in self._outputs], self._columns
        # Lookups do not say how columns' errors combine.
        known = outputs if outputs and not columns.any() else None
        if outputs:
            columns = columns + np.concatenate([*map(np.diag, outputs)])[: len(columns)]
        inputs = self._inputs.total()
        return Statistics(self.rows, inputs, columns, known, self.has_gradients, self._spread)


class Recorder:
    """Gathers the statistics of the weights that it observes. It is a `transform` `Observer`."""

    lanes = 2  # Threads that are worth running. A program that calls the host keeps one core busy.
    # In the widest layer of a batch, if batches can be chosen. The C library would map a larger
    # program's scratch memory anew for each call.
    max_activations = 2**19

    def __init__(self) -> None:
        self.mask: np.ndarray | None = None  # The current batch's mask, for rows without gradients.
        self.device = 0
        self._keys = itertools.count()
        self._weights: dict[int, tuple[int, int, int]] = {}
        self._found: dict[int, dict[int, Tally]] = {}
        self._locks: dict[int, threading.Lock] = {}

    def observe(self, weight: QArray, transposed: QArray | None = None) -> Packed:
        """Returns the weight to run in place of this one, or itself if it has too many inputs."""
        if weight.depth > MAX_INPUTS:
            return weight
        key = next(self._keys)
        self._weights[key], self._found[key] = (weight.columns, weight.depth, weight.pitch), {}
        self._locks[key] = threading.Lock()
        return Observed.of(weight, self, key, transposed)

    def add(self, weights: Any, sums: Sequence[Any]) -> None:
        """Takes the `sums_in` of a program. Weights that call the host have none."""

    def without_gradients(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """Returns a call's arrays for a run that is not differentiated."""
        return arrays

    def lacks_gradients(self, weight: Packed) -> bool:
        """Whether this is an observed weight with a matrix that no gradient has reached yet."""
        if not isinstance(weight, Observed):
            return False
        return len(self._with_gradients(int(weight.key))) < math.prod(weight.stack)

    def take(self, *copies: Packed) -> dict[int, Statistics]:
        """Hands over the statistics of each matrix of a stack that was reached, in any copy."""
        found: dict[int, Statistics] = {}
        for key in (int(weight.key) for weight in copies if isinstance(weight, Observed)):
            own, self._found[key] = self._found[key], {}
            for matrix in [matrix for matrix, tally in own.items() if tally.rows]:
                with np.errstate(all="ignore"):
                    statistics = own.pop(matrix).statistics()
                if found.setdefault(matrix, statistics) is not statistics:
                    found[matrix].merge(statistics)
        return found

    def product(self, key: Any, first: Any, sizes: Any, x: Any, gradient: Any) -> None:
        key = int(key)
        columns, _, pitch = self._weights[key]
        with self._locks[key], np.errstate(all="ignore"):
            for start, rows in zip(first.tolist(), runs(sizes), strict=False):
                if gradient is None:
                    self._add_plain(key, start // pitch, x[rows])
                    continue
                outputs = gradient[rows]
                stop = start + outputs.shape[1]
                for matrix in range(start // pitch, ceil_div(stop, pitch)):
                    low, high = max(start, matrix * pitch), min(stop, matrix * pitch + columns)
                    part = outputs[:, low - start : max(low, high) - start]
                    if _is_live(_sizes(part[:1])).any() or _is_live(_sizes(part)).any():
                        self._at(key, matrix, True).add_product(x[rows], part, low % pitch)

    def lookup(self, key: Any, ids: Any, gradient: Any) -> None:
        if gradient is None:
            return
        key, ids = int(key), np.ravel(ids)
        columns, in_features, pitch = self._weights[key]
        gradient = gradient.reshape(-1, in_features)
        live = _is_live(_sizes(gradient))
        ids, gradient = ids[live], gradient[live]
        with self._locks[key], np.errstate(all="ignore"):
            for matrix in np.unique(ids // pitch).tolist():
                own = (ids // pitch == matrix) & (ids % pitch < columns)
                self._at(key, matrix, True).add_lookup(ids[own] % pitch, gradient[own])

    def _with_gradients(self, key: int) -> set[int]:
        return {matrix for matrix, own in self._found[key].items() if own.has_gradients}

    def _add_plain(self, key: int, matrix: int, x: np.ndarray) -> None:
        if not (tally := self._at(key, matrix, False)).has_gradients:
            is_masked = self.mask is not None and self.mask.size == len(x)
            tally.add_inputs(x[np.ravel(self.mask)] if is_masked else x)  # type: ignore[arg-type]

    def _at(self, key: int, matrix: int, has_gradients: bool) -> Tally:
        """Returns a matrix's tally. The first rows with gradients replace those without."""
        found = self._found[key]
        if matrix not in found or has_gradients > found[matrix].has_gradients:
            found[matrix] = Tally(*self._weights[key][:2], has_gradients)
        return found[matrix]


def runs(sizes: Any) -> Iterator[int | slice]:
    """Yields the index of each batch entry's rows."""
    if sizes is None:
        return itertools.count()
    ends = np.cumsum(np.maximum(sizes, 0), dtype=np.int64).tolist()
    return itertools.starmap(slice, itertools.pairwise([0, *ends]))


def _sizes(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(rows, rows))


def _is_live(sizes: np.ndarray) -> np.ndarray:
    """A row does not count if its gradient is zero, or is not finite, as a norm's is at 0."""
    return (sizes > 0) & np.isfinite(sizes)
