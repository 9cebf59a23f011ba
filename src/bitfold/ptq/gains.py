"""Chooses the gains of a scaled or rotated format, which move size from activations to weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats import Format
from bitfold.formats.channels import signs, to_stored_basis
from bitfold.formats.packing import normalize, round_columns
from bitfold.formats.qarray import levels_and_scales
from bitfold.ptq.statistics import Statistics

_SAMPLE = 128  # Columns on which candidates are compared.
_POWERS = (0, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5)
_WIDEST_RATIO = 256.0  # Between a gain and the typical one.


def choose_gains(
    columns: np.ndarray, statistics: Statistics | None, format: Format
) -> np.ndarray | None:
    """Returns float16 `[depth]` for a matrix `[columns, depth]`, or None for a plain format."""
    if format.channels == "plain":
        return None
    if statistics is None:
        return signs(format, columns.shape[1])
    inputs, weights = _floored(np.diag(statistics.inputs)), channel_energy(columns, statistics)
    if format.channels == "rotated":
        # Rotation spreads errors evenly, so they cost sum(inputs * g**2) * sum(weights / g**2).
        return _power(weights / inputs, 0.25) * signs(format, len(inputs))
    candidates = [_power(ratio, p) for ratio in (1 / inputs, weights / inputs) for p in _POWERS]
    sample = np.asarray(columns[:: -(-len(columns) // _SAMPLE)], np.float32)
    hessian = jnp.asarray(statistics.inputs / np.diag(statistics.inputs).max())
    return min(candidates, key=lambda gains: float(_cost(sample, gains, hessian, format)))


def channel_energy(columns: np.ndarray, statistics: Statistics) -> np.ndarray:
    """Returns each input channel's mean squared weight, over columns weighed by how they matter."""
    shares = statistics.columns / statistics.columns.sum()
    total = np.zeros(columns.shape[1])
    for start in range(0, len(columns), 1024):
        total += shares[start : start + 1024] @ np.square(columns[start : start + 1024], dtype="f4")
    return _floored(total)


def importance(energy: np.ndarray) -> np.ndarray:
    """Returns weights for the scale search, from the diagonal of the inputs' Hessian."""
    return (_floored(energy) / energy.mean()).astype(np.float32)


def _floored(energy: np.ndarray) -> np.ndarray:
    """A channel that calibration found dead may yet come alive."""
    live = energy[energy > 0].astype(np.float64)
    return np.maximum(energy, 1e-2 * np.median(live) if live.size else np.float64(1e-30))


def _power(ratio: np.ndarray, power: float) -> np.ndarray:
    gains = (ratio / np.median(ratio)) ** power
    return np.clip(gains, 1 / _WIDEST_RATIO, _WIDEST_RATIO).astype(np.float16)


@functools.partial(jax.jit, static_argnums=3)
def _cost(columns: jax.Array, gains: jax.Array, hessian: jax.Array, format: Format) -> jax.Array:
    columns, shared = normalize(columns, gains, format)
    stored, gains = to_stored_basis(columns, gains, format), gains.astype(jnp.float32)
    arrays = round_columns(stored, jnp.diag(hessian) * gains**2 + 1e-12, format)
    error = (stored - jnp.multiply(*levels_and_scales(arrays, format))) * gains[None]
    error *= shared.get("matrix_scale", 1)
    return jnp.vdot(error @ hessian, error)
