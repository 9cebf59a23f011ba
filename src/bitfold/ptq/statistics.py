"""The Hessians of a matrix: how much each error in it costs at the model's output.

To second order, an error `E` `[columns, in_features]` costs `trace(outputs @ E @ inputs @ E.T)`,
halved, with `outputs` scaled to a trace of 1. Both come from the gradients of random probes of the
output, so a row of activations counts as much as it matters, and padding not at all.
"""

import copy
import functools
import itertools
import math
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.layout import TILE, ceil_div
from bitfold.formats.packing import matrix_sizes
from bitfold.formats.qarray import QArray
from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import Op, cpu_kernel, current
from bitfold.ptq.placement import Matrix, diagonal_of, is_on_device, to_accelerator
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.planning import Target

MAX_INPUTS = 2**15  # With so many input features, a matrix's statistics take 4 GB.
_WIDEST_BLOCK = 1024  # Columns whose errors may make up for one another's.
_INPUTS_TO_A_BORROWED_ROW = 4
_MAX_COUPLED = 30_000  # Wider matrices are vocabularies, whose columns are too rarely seen.


class Statistics:
    """Sums over the calibration data for one matrix. `inputs` and `outputs` may be on a device.

    Attributes:
      rows: how many rows of activations counted.
      inputs: `[in_features, in_features]`.
      columns: `[columns]`, the diagonal of `outputs`.
      outputs: its diagonal blocks `[size, size]`, padded, or None if they are unknown.
      has_gradients: if not, all rows and all columns count alike.
    """

    def __init__(self, columns: int, in_features: int, has_gradients: bool) -> None:
        self.rows, self.has_gradients = 0, has_gradients
        self.inputs: Matrix = np.zeros((in_features, in_features), np.float32)
        self.columns = np.full(columns, not has_gradients, np.float32)
        blocks, size = output_blocks(columns) if has_gradients else (0, 0)
        self.outputs: list[Matrix] | None = list(np.zeros((blocks, size, size), np.float32)) or None

    def is_finite(self) -> bool:
        return bool(np.isfinite(diagonal_of(self.inputs)).all())  # No other entry is larger.

    def merge(self, other: "Statistics") -> None:
        self.rows += other.rows
        self.inputs += other.inputs
        self.columns += other.columns
        if self.outputs is None or other.outputs is None:
            self.outputs = None
        else:
            self.outputs = list(map(operator.iadd, self.outputs, other.outputs))

    def shrink(self, shrinkage: float) -> None:
        """Shrinks toward the identity, as by `shrinkage` times as much data that is white noise.

        Deep layers have channels for things that the calibration data may never have shown. Errors
        would be moved there, as if they cost nothing.
        """
        inputs, outputs = _typical(diagonal_of(self.inputs)), _typical(self.columns)
        self.inputs = _with_raised_diagonal(self.inputs, shrinkage * inputs)
        self.inputs /= 1 + shrinkage
        self.columns += shrinkage * outputs
        if self.outputs is not None:
            self.outputs = [_with_raised_diagonal(b, shrinkage * outputs) for b in self.outputs]

    def blend_inputs(self, inputs: np.ndarray) -> None:
        """Adds another estimate of `inputs`, in any units, which counts as much as this one."""
        if (typical := np.median(np.diag(inputs))) > 0:
            # What came from an accelerator is read-only.
            self.inputs = self.inputs + inputs * (np.median(np.diag(self.inputs)) / typical)
            self.rows *= 2

    def add_inputs(self, x: np.ndarray) -> None:
        self.rows += int(x.any(axis=1).sum())
        add_outer_products(self.inputs, x)

    def add_product(self, x: np.ndarray, gradient: np.ndarray, start: int) -> None:
        """Adds rows of activations, and the gradients of the outputs from column `start` on."""
        energy = np.einsum("ij,ij->i", gradient, gradient)
        # A few rows hold most of the gradient energy, so full weighting would ignore the rest.
        weights = np.sqrt(energy)
        weights *= energy.sum() / weights.sum()
        self.add_inputs(x * np.sqrt(weights)[:, None])
        stop = start + gradient.shape[1]
        self.columns[start:stop] += np.einsum("ij,ij->j", gradient, gradient)
        if self.outputs is None:
            return
        for block, first in zip(self.outputs, itertools.count(0, len(self.outputs[0]))):
            low, high = max(start, first), min(stop, first + len(block))
            if low < high:
                part = gradient[:, low - start : high - start]
                margins = low - first, first + len(block) - high
                add_outer_products(block, np.pad(part, [(0, 0), margins]))

    def add_lookup(self, ids: np.ndarray, gradient: np.ndarray) -> None:
        """Adds looked-up columns. Their gradients weigh their errors, as inputs otherwise do."""
        self.add_inputs(gradient)
        np.add.at(self.columns, ids, np.einsum("ij,ij->i", gradient, gradient))
        self.outputs = None


StackStatistics = Mapping[int, Statistics]  # Of one weight, by the matrix's place in its stack.


def moved(found: StackStatistics, to_device: bool) -> StackStatistics:
    """Returns the statistics with their Hessians on the accelerator, or else on the host."""
    copies = {index: copy.copy(statistics) for index, statistics in found.items()}
    move = to_accelerator if to_device else np.asarray
    for each in copies.values():
        each.inputs, each.outputs = jax.tree.map(move, (each.inputs, each.outputs))
    return copies


class StackPrior:
    """The statistics of a whole stack, from which experts that few rows reached may borrow."""

    def __init__(self, found: StackStatistics) -> None:
        self._found, self._most = found, max(found.values(), key=lambda each: each.rows)

    def is_rare(self, index: int) -> bool:
        rows = self._found[index].rows if index in self._found else 0
        return rows < min(len(self._most.inputs), self._most.rows / 2)

    def statistics(self, index: int) -> Statistics:
        """Returns a matrix's own statistics, which if it is rare are blended with the stack's."""
        if not self.is_rare(index):
            return self._found[index]
        blend = Statistics(len(self._most.columns), len(self._most.inputs), has_gradients=False)
        blend.rows = ceil_div(len(blend.inputs), _INPUTS_TO_A_BORROWED_ROW)
        blend.inputs = blend.rows * self._typical_row
        if own := self._found.get(index):
            blend.inputs += own.rows * _unit_trace(own.inputs)
            blend.rows += own.rows
        return blend

    @functools.cached_property
    def _typical_row(self) -> Matrix:
        total = sum(each.rows * _unit_trace(each.inputs) for each in self._found.values())
        return _unit_trace(total)


def _unit_trace(hessian: Matrix) -> Matrix:
    return hessian / (diagonal_of(hessian).sum() or np.float32(1))


def _with_raised_diagonal(hessian: Matrix, amount: float) -> Matrix:
    if is_on_device(hessian):
        return hessian + amount * jnp.eye(len(hessian), dtype=jnp.float32)
    np.einsum("ii->i", hessian)[:] += amount
    return hessian


def statistics_bytes(target: Target) -> int:
    stack, columns, in_features = matrix_sizes(target.weight.shape, target.axes)
    blocks, size = output_blocks(columns)
    return 4 * math.prod(stack) * (in_features**2 + blocks * size**2)


_OUTER_PRODUCTS = Op(
    cpu_kernel(cpu.add_outer_products, cpu.outer_products_obstacle),
    reference=lambda sums, x: np.add(sums, x.T @ x, out=sums),
)


def add_outer_products(sums: np.ndarray, x: np.ndarray) -> None:
    """Adds `x.T @ x` to `sums`, in place."""
    _OUTER_PRODUCTS(current(), sums, x)


def _typical(energy: np.ndarray) -> float:
    """Returns a mean that a few huge channels do not sway."""
    return float(np.minimum(energy, np.percentile(energy, 98)).mean())


def output_blocks(columns: int) -> tuple[int, int]:
    if columns > _MAX_COUPLED:
        return 0, 0
    blocks = ceil_div(columns, _WIDEST_BLOCK)
    return blocks, ceil_div(columns, blocks * TILE) * TILE


class Recorder:
    """Gathers the statistics of the weights that it observes. It is a `transform` `Observer`."""

    lanes = 2  # Threads that are worth running. A program that calls the host keeps one core busy.
    max_activations = 2**21  # In the widest layer of a batch, if batches can be chosen.

    def __init__(self) -> None:
        self.mask: np.ndarray | None = None  # The current batch's mask, for rows without gradients.
        self.device = 0
        self._keys = itertools.count()
        self._weights: dict[int, tuple[int, int, int]] = {}
        self._found: dict[int, dict[int, Statistics]] = {}
        self._locks: dict[int, threading.Lock] = {}

    def observe(self, weight: QArray) -> Packed:
        """Returns the weight to run in place of this one, or itself if it has too many inputs."""
        if weight.depth > MAX_INPUTS:
            return weight
        key = next(self._keys)
        self._weights[key], self._found[key] = (weight.columns, weight.depth, weight.pitch), {}
        self._locks[key] = threading.Lock()
        return Observed.of(weight, self, key)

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
            for matrix, statistics in own.items():
                if found.setdefault(matrix, statistics) is not statistics:
                    found[matrix].merge(statistics)
        return {matrix: statistics for matrix, statistics in found.items() if statistics.rows}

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
                    inputs, part = _live(x[rows], outputs[:, low - start : max(low, high) - start])
                    if len(part):
                        self._at(key, matrix, True).add_product(inputs, part, low % pitch)

    def lookup(self, key: Any, ids: Any, gradient: Any) -> None:
        if gradient is None:
            return
        key, ids = int(key), np.ravel(ids)
        columns, in_features, pitch = self._weights[key]
        ids, gradient = _live(ids, gradient.reshape(-1, in_features))
        with self._locks[key], np.errstate(all="ignore"):
            for matrix in np.unique(ids // pitch).tolist():
                own = (ids // pitch == matrix) & (ids % pitch < columns)
                self._at(key, matrix, True).add_lookup(ids[own] % pitch, gradient[own])

    def _with_gradients(self, key: int) -> set[int]:
        return {matrix for matrix, own in self._found[key].items() if own.has_gradients}

    def _add_plain(self, key: int, matrix: int, x: np.ndarray) -> None:
        if not (statistics := self._at(key, matrix, False)).has_gradients:
            is_masked = self.mask is not None and self.mask.size == len(x)
            statistics.add_inputs(x[np.ravel(self.mask)] if is_masked else x)  # type: ignore[arg-type]

    def _at(self, key: int, matrix: int, has_gradients: bool) -> Statistics:
        """Returns a matrix's statistics. The first with gradients replace those without."""
        found = self._found[key]
        if matrix not in found or has_gradients > found[matrix].has_gradients:
            found[matrix] = Statistics(*self._weights[key][:2], has_gradients)
        return found[matrix]


def runs(sizes: Any) -> Iterator[int | slice]:
    """Yields the index of each batch entry's rows."""
    if sizes is None:
        return itertools.count()
    ends = np.cumsum(np.maximum(sizes, 0), dtype=np.int64).tolist()
    return itertools.starmap(slice, itertools.pairwise([0, *ends]))


def _live(rows: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drops the rows whose gradient is zero, or is not finite, as a norm's is at 0."""
    energy = np.einsum("ij,ij->i", gradient, gradient)
    live = (energy > 0) & np.isfinite(energy)
    return (rows, gradient) if live.all() else (rows[live], gradient[live])
