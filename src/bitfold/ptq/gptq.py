"""GPTQ: rounds in turn, and moves the weights still to come so as to cancel each error.

With a Hessian factored as `U @ diag(pivots) @ U.T`, where `U` is upper triangular with a unit
diagonal, entry `k` is rounded after adding `U[j, k]` times the error of each earlier `j`. Its own
error then costs its pivot, in place of the Hessian's diagonal. The same is done across columns, in
a few steps. A trellis ties the columns of a tile together, so those keep their order.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats import trellis
from bitfold.formats.format import Format, group_size
from bitfold.formats.layout import TILE, ceil_div, next_power_of_two
from bitfold.formats.levels import LEVEL_SETS, LevelSet, reciprocal
from bitfold.formats.search import nearest
from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import Backend, Op, cpu_kernel, current
from bitfold.ptq.channel_scales import importance
from bitfold.ptq.methods import Method
from bitfold.ptq.statistics import Statistics

_ROWS = 64  # Channels that one compiled loop rounds. Between loops, errors move by a matmul.
_OUTPUT_STEPS = 8  # A block of columns is rounded in this many parts.
_UNCOUPLED_BLOCK = 512  # Columns that are rounded together if their Hessian is unknown.
_DAMPINGS = (0.01, 0.1, 1.0)  # Shares of the mean diagonal, tried until the factoring works.
# A sampled Hessian's off-diagonal entries are noisy, so it is shrunk toward its diagonal by these
# factors. The inputs' factor is multiplied by features / rows.
_INPUT_SHRINKAGE, _OUTPUT_SHRINKAGE = 3.0, 0.7


def gptq(
    batches: Iterable[Any], *, masks: Iterable[Any] | None = None, logits: bool = False
) -> Method:
    """Rounds weights in turn, and lets the later ones make up for the errors of the earlier.

    This is GPTQ (Frantar et al., 2022), with the output side of YAQA (Tseng et al., 2025).

    Args:
        batches: Inputs like the example: each a tuple of positional arguments, or the only one.
            If the example has only keywords, each is a dict of them. They are read once.
        masks: For each batch, booleans that are false at padding. Their shape is how the shapes of
            the padded inputs and outputs begin, such as `[batch, time]`.
        logits: The outputs are logits along their last axis, so keep their KL divergence low
            rather than their squared error.
    """
    return Method("gptq", batches, masks, logits)


class Cholesky(NamedTuple):
    """A Hessian as `upper @ diag(pivots) @ upper.T`, with its entries taken in `order`."""

    order: np.ndarray  # Costliest entries first, while many are left to compensate for them.
    upper: np.ndarray
    pivots: np.ndarray


def factor_inputs(hessian: np.ndarray, statistics: Statistics, share: float = 1) -> Cholesky | None:
    """Factors the inputs' Hessian. `statistics` are from this `share` of the calibration data."""
    return _factor(hessian, share * min(1.0, _INPUT_SHRINKAGE * len(hessian) / statistics.rows))


def factor_outputs(statistics: Statistics, together: int = 1) -> list[Cholesky] | None:
    """Factors each block of the outputs' Hessian, without parting runs of so many columns."""
    if (blocks := statistics.outputs) is None or statistics.rows < blocks.shape[1]:
        return None
    factors = [_factor(block, _OUTPUT_SHRINKAGE, together) for block in blocks]
    return None if None in factors else cast(list[Cholesky], factors)


def predicted_cost(hessian: np.ndarray, statistics: Statistics, share: float) -> float:
    """Returns what GPTQ leaves of `trace(hessian)`, the cost of unit errors in a column."""
    if (inputs := factor_inputs(hessian, statistics, share)) is None:
        return float(np.trace(hessian))
    cost = float(inputs.pivots.sum())
    if outputs := factor_outputs(statistics):
        pivots = sum(float(factors.pivots.sum()) for factors in outputs)
        cost *= min(1, pivots / float(statistics.columns.sum()) / (1 + _OUTPUT_SHRINKAGE))
    return cost


def _factor(hessian: np.ndarray, shrinkage: float, together: int = 1) -> Cholesky | None:
    """Factors a Hessian whose diagonal is raised by `shrinkage` times itself, or gives up."""
    import scipy.linalg  # Slow to import.

    diagonal = np.diag(hessian)
    runs = np.argsort(-diagonal.reshape(-1, together).sum(1), kind="stable")
    order = (runs[:, None] * together + np.arange(together)).ravel()
    unit = float(diagonal.mean())
    for damping in _DAMPINGS if unit > 0 else ():
        flipped = hessian.take(order[::-1], 0).take(order[::-1], 1)
        flipped /= unit
        flipped[np.diag_indices_from(flipped)] += damping + shrinkage * np.diag(flipped)
        try:
            lower = scipy.linalg.cholesky(flipped.T, lower=True, overwrite_a=True)
        except ValueError:  # Not positive definite, or not finite.
            continue
        roots = np.diag(lower).copy()
        lower /= roots
        return Cholesky(order, np.ascontiguousarray(lower[::-1, ::-1]), unit * roots[::-1] ** 2)
    return None


class Feedback:
    """Rounds the columns of one matrix, in pieces of whole blocks."""

    def __init__(self, inputs: Cholesky, statistics: Statistics, format: Format) -> None:
        self._inputs, self._format = inputs, format
        self._together = TILE if LEVEL_SETS[format.grid].is_trellis else 1
        self._outputs = factor_outputs(statistics, self._together)
        columns = len(statistics.columns)
        self.block = min(ceil_div(columns, self._together) * self._together, _UNCOUPLED_BLOCK)
        self.block = len(self._outputs[0].order) if self._outputs else self.block
        # The trellis search weighs columns by importance, damped because the statistics are noisy.
        self._importance = np.pad(importance(statistics.columns) ** 0.5, (0, -columns % self.block))

    def round(
        self, first: int, columns: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None
    ) -> np.ndarray:
        """Returns uint8 codes for `[count, in_features]`, which start at the column `first`.

        `scales` is float32 `[count, groups]`.
        """
        inputs, format, size = self._inputs, self._format, self.block
        origins = np.full_like(scales, 2 ** (format.bits - 1)) if zeros is None else zeros
        groups = inputs.order // group_size(format, columns.shape[1])
        weights = columns.T[inputs.order]
        codes, unsorted = np.empty(columns.shape, np.uint8), np.argsort(inputs.order)

        def round_some(which: np.ndarray, target: np.ndarray) -> np.ndarray:
            steps, middles = (part[which].T[groups].astype("f4") for part in (scales, origins))
            found, rounded = _round_channels(
                target, steps, middles, self._importance[first + which], inputs.upper, format
            )
            codes[which] = found[unsorted].T
            return rounded

        if self._outputs is None:
            round_some(np.arange(len(columns)), weights)
            return codes
        outputs = self._outputs[first // size : (first + len(columns)) // size]
        order = np.stack([block * size + factors.order for block, factors in enumerate(outputs)])
        errors = np.zeros((len(outputs), len(weights), size), np.float32)
        step = ceil_div(size, _OUTPUT_STEPS * self._together) * self._together
        for start in range(0, size, step):
            now = slice(start, start + step)
            # A step rounds its columns together, so they cannot compensate for one another.
            feeds = [f.upper[:start, now] @ np.linalg.inv(f.upper[now, now]) for f in outputs]
            shifts = [error[:, :start] @ feed for error, feed in zip(errors, feeds, strict=True)]
            own = weights[:, order[:, now].ravel()]
            error = own - round_some(order[:, now].ravel(), own + np.hstack(shifts))
            errors[:, :, now] = error.reshape(len(weights), len(outputs), -1).swapaxes(0, 1)
        return codes


def _round_channels(
    weights: np.ndarray,
    scales: np.ndarray,
    origins: np.ndarray,
    importance: np.ndarray,
    upper: np.ndarray,
    format: Format,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns codes and rounded values for `[in_features, count]`, in the order of its rows."""
    in_features, count = weights.shape
    codes, errors = np.empty(weights.shape, np.uint8), np.empty_like(weights)
    width = next_power_of_two(count) if count < 64 else ceil_div(count, 64) * 64
    backend, importance = current(), np.pad(importance, (0, width - count))

    def padded(x: np.ndarray, width: int) -> np.ndarray:
        whole = np.zeros((_ROWS, width), np.float32)
        whole[: len(x), : x.shape[1]] = x
        return whole

    for start in range(0, in_features, _ROWS):
        rows = slice(start, start + _ROWS)
        own = weights[rows]
        operands = own, own + upper[:start, rows].T @ errors[:start], scales[rows], origins[rows]
        found, error = _round_rows(
            *(padded(x, width) for x in operands),
            importance,
            padded(upper[rows, rows].T, _ROWS),
            format,
            backend,
        )
        codes[rows], errors[rows] = (np.asarray(x)[: len(own), :count] for x in (found, error))
    return codes, weights - errors


@functools.partial(jax.jit, static_argnums=(6, 7))
def _round_rows(
    weights: jax.Array,
    targets: jax.Array,
    scales: jax.Array,
    origins: jax.Array,
    importance: jax.Array,
    feeds: jax.Array,
    format: Format,
    backend: Backend,
) -> tuple[jax.Array, jax.Array]:
    if (level_set := LEVEL_SETS[format.grid]).is_trellis:
        return ROUND_TO_TRELLIS(backend, level_set, weights, targets, scales, importance, feeds)

    def to_nearest(x: jax.Array, _: jax.Array, origin: jax.Array) -> tuple[jax.Array, jax.Array]:
        return nearest(x, level_set, origin)

    return _with_feedback(to_nearest, weights, targets, scales, feeds, origins)


def _round_to_trellis(
    level_set: LevelSet,
    weights: jax.Array,
    targets: jax.Array,
    scales: jax.Array,
    importance: jax.Array,
    feeds: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """As `_with_feedback`, on a trellis. `importance` weighs each column's errors."""

    def to_best_path(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        codes, levels = trellis.best_path(x[:, None], (importance * scale**2)[:, None], level_set)
        return codes[:, 0], levels[:, 0]

    return _with_feedback(to_best_path, weights, targets, scales, feeds)


ROUND_TO_TRELLIS = Op(cpu_kernel(cpu.round_to_trellis), reference=_round_to_trellis)


def _with_feedback(
    rounded: Callable[..., tuple[jax.Array, jax.Array]], weights: jax.Array, *others: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Rounds targets `[channels, columns]` a channel at a time. Returns codes, and their errors.

    `others` are the targets, scales and feeds, and then any more arguments of `rounded`. Before
    channel `k` is rounded, it gets `feeds[k, j]` times the error of each earlier `j`.
    """

    def step(errors: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        index, weight, target, scale, feed, *rest = row
        target += jnp.dot(feed, errors, precision="highest")
        code, level = rounded(target * reciprocal(scale), scale, *rest)
        return errors.at[index].set(weight - level * scale), code

    rows = jnp.arange(len(weights)), weights, *others
    errors, codes = jax.lax.scan(step, jnp.zeros_like(weights), rows)
    return codes, errors
