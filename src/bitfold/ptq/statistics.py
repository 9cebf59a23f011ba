"""The Hessians of a matrix: how much each error in it costs at the model's output.

To second order, an error `E` `[columns, in_features]` costs the sum of `(g @ E @ x)**2 / 2` over
rows, where `x` is a row's input, and `g` the gradient of a random probe of the model's output. That
is taken to be proportional to `trace(outputs @ E @ inputs @ E.T)`.

A row counts in both matrices by `|g| * |x|`, and so padding not at all. By its square, a few rows
would hide all others: two tokens of 12,288 can hold 99% of a layer's sum.
"""

import copy
import dataclasses
import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.layout import TILE, ceil_div
from bitfold.formats.packing import matrix_sizes
from bitfold.ptq.placement import Matrix, diagonal_of, is_on_device, to_accelerator
from bitfold.transform.planning import Target

MAX_INPUTS = 2**15  # With so many input features, a matrix's statistics take 4 GB.
# Columns whose errors may make up for one another's. The neurons of an MLP, whose matrices have
# over twice as many outputs as inputs, hardly do.
_WIDEST_BLOCK, _WIDEST_BLOCK_OF_NEURONS = 1024, 256
_INPUTS_TO_A_BORROWED_ROW = 4
_MAX_COUPLED = 30_000  # Wider matrices are vocabularies, whose columns are too rarely seen.


@dataclasses.dataclass(eq=False)
class Statistics:
    """Sums over the calibration data for one matrix. `inputs` and `outputs` may be on a device.

    Attributes:
      rows: how many rows of activations counted.
      inputs: `[in_features, in_features]`.
      columns: `[columns]`, the diagonal of `outputs`.
      outputs: its diagonal blocks `[size, size]`, padded, or None if they are unknown.
      has_gradients: if not, all rows and all columns count alike.
      spread: the sum of the `spread_of` each batch.
    """

    rows: int
    inputs: Matrix
    columns: np.ndarray
    outputs: list[Matrix] | None = None
    has_gradients: bool = False
    spread: float = 0.0

    @property
    def unit(self) -> float:
        """The factor that turns a cost by `inputs` into one of all rows and columns together.

        Where some rows matter most in every batch, as a class token does, `spread` gives back
        part of what they lost by not counting with their square. It gives no more since such rows
        are alike, and GPTQ cancels much of their error. A rare huge row hardly changes it.
        """
        if not self.has_gradients:
            return 1.0
        return float(self.columns.sum(dtype="f8") / self.rows * np.exp(self.spread / self.rows / 2))

    def is_finite(self) -> bool:
        diagonals = diagonal_of(self.inputs), self.columns  # No other entry is larger.
        return all(np.isfinite(each).all() for each in diagonals)

    def merge(self, other: "Statistics") -> None:
        self.rows += other.rows
        self.spread += other.spread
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


def spread_of(sizes: Matrix, rows: Any) -> Any:
    """Returns `rows` times the log of the mean square over the squared mean, of gradients' sizes.

    All but so many `rows` are 0. The operands are NumPy's or JAX's.
    """
    library = sizes.__array_namespace__()
    shares = sizes / library.where(rows > 0, sizes.sum(), 1)
    return rows * library.log(library.maximum(rows * (shares * shares).sum(), 1))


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
        rows = ceil_div(len(self._most.inputs), _INPUTS_TO_A_BORROWED_ROW)
        blend = Statistics(rows, rows * self._typical_row, np.ones_like(self._most.columns))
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
    blocks, size = output_blocks(columns, in_features)
    return 4 * math.prod(stack) * (in_features**2 + blocks * size**2)


def _typical(energy: np.ndarray) -> float:
    """Returns a mean that a few huge channels do not sway."""
    return float(np.minimum(energy, np.percentile(energy, 98)).mean())


def output_blocks(columns: int, in_features: int) -> tuple[int, int]:
    if columns > _MAX_COUPLED:
        return 0, 0
    blocks = ceil_div(
        columns, _WIDEST_BLOCK_OF_NEURONS if columns > 2 * in_features else _WIDEST_BLOCK
    )
    return blocks, ceil_div(columns, blocks * TILE) * TILE
