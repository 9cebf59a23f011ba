"""Damps and factors Hessians for GPTQ, on the host or the accelerator, wherever they lie."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.ptq.placement import Matrix, diagonal_of, is_on_device
from bitfold.ptq.statistics import Statistics

_DAMPINGS = (0.01, 0.1, 1.0)  # Shares of the mean diagonal, tried until the factoring works.
# A sampled Hessian's off-diagonal entries are noisy, so it is shrunk toward its diagonal by these
# factors. The inputs' factor is multiplied by features / rows.
_INPUT_SHRINKAGE, _OUTPUT_SHRINKAGE = 5.0, 0.7


class Cholesky(NamedTuple):
    """A Hessian as `upper @ diag(pivots) @ upper.T`, with its entries taken in `order`."""

    order: np.ndarray  # Costliest entries first, while many are left to compensate for them.
    upper: Matrix
    pivots: np.ndarray


def factor_inputs(hessian: Matrix, statistics: Statistics, share: float = 1) -> Cholesky | None:
    """Factors the inputs' Hessian. `statistics` are from this `share` of the calibration data."""
    return _factor(hessian, _input_shrinkage(statistics, share))


def factor_outputs(statistics: Statistics, together: int = 1) -> list[Cholesky] | None:
    """Factors each block of the outputs' Hessian, without parting runs of so many columns."""
    if (blocks := statistics.outputs) is None or statistics.rows < len(blocks[0]):
        return None
    factors = [_factor(block, _OUTPUT_SHRINKAGE, together) for block in blocks]
    return None if None in factors else cast(list[Cholesky], factors)


def predicted_cost(hessian: Matrix, statistics: Statistics, share: float) -> float:
    """Returns what GPTQ leaves of `trace(hessian)`, the cost of unit errors in a column."""
    if (inputs := factor_inputs(hessian, statistics, share)) is None:
        return float(diagonal_of(hessian).sum())
    cost = float(inputs.pivots.sum()) / (1 + _input_shrinkage(statistics, share))
    return (
        cost * share_left(outputs, statistics) if (outputs := factor_outputs(statistics)) else cost
    )


def share_left(outputs: list[Cholesky], statistics: Statistics) -> float:
    """Returns the share of a loss that is left if columns make up for one another's errors."""
    pivots = sum(float(factors.pivots.sum()) for factors in outputs)
    return min(1, pivots / float(statistics.columns.sum()) / (1 + _OUTPUT_SHRINKAGE))


def _input_shrinkage(statistics: Statistics, share: float) -> float:
    return min(1.0, share * _INPUT_SHRINKAGE * len(statistics.inputs) / statistics.rows)


def _factor(hessian: Matrix, shrinkage: float, together: int = 1) -> Cholesky | None:
    """Factors a Hessian whose diagonal is raised by `shrinkage` times itself, or gives up."""
    diagonal = diagonal_of(hessian)
    runs = np.argsort(-diagonal.reshape(-1, together).sum(1), kind="stable")
    order = (runs[:, None] * together + np.arange(together)).ravel()
    unit = float(diagonal.mean())
    decompose = _on_device if is_on_device(hessian) else _on_host
    for damping in _DAMPINGS if unit > 0 else ():
        upper, roots = decompose(hessian, order[::-1], unit, damping, shrinkage)
        if np.isfinite(roots := np.asarray(roots)).all():
            return Cholesky(order, upper, unit * roots[::-1] ** 2)
    return None


def _on_host(
    hessian: np.ndarray, order: np.ndarray, unit: float, damping: float, shrinkage: float
) -> tuple[np.ndarray | None, np.ndarray]:
    """As `_on_device`, in place, which saves copies of a large matrix."""
    import scipy.linalg  # Slow to import.

    flipped = hessian.take(order, 0).take(order, 1)
    flipped /= unit
    flipped[np.diag_indices_from(flipped)] += damping + shrinkage * np.diag(flipped)
    try:
        lower = scipy.linalg.cholesky(flipped.T, lower=True, overwrite_a=True)
    except ValueError:  # Not positive definite, or not finite.
        return None, np.array(np.nan)
    roots = np.diag(lower).copy()
    lower /= roots
    return np.ascontiguousarray(lower[::-1, ::-1]), roots


@jax.jit
def _on_device(
    hessian: jax.Array, order: jax.Array, unit: float, damping: float, shrinkage: float
) -> tuple[jax.Array, jax.Array]:
    """Returns `upper` for the reversed `order`, and the roots of the pivots, or NaN if it fails."""
    flipped = hessian[order][:, order] / unit
    is_diagonal = jnp.eye(len(order), dtype=bool)
    flipped += jnp.where(is_diagonal, damping + shrinkage * flipped, 0)
    lower = jax.lax.linalg.cholesky(flipped, symmetrize_input=False)
    roots = lower.diagonal()
    return (lower / roots[None])[::-1, ::-1], roots
