"""Chooses channel scales, as AWQ does: they move magnitude from activations to weights."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.channels import signs, to_stored_basis
from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK, ceil_div
from bitfold.formats.packing import as_matrices, normalize, round_columns
from bitfold.formats.qarray import levels_and_scales
from bitfold.ops.backends.dispatch import activation_mode
from bitfold.ptq.placement import DEVICE_PIECE, diagonal_of, is_on_device
from bitfold.ptq.statistics import StackStatistics, Statistics
from bitfold.transform.planning import Target

_SAMPLE = 128  # Columns on which candidates are compared.
_POWERS = (0, 0.1, 0.2, 0.25, 0.3, 0.4, 0.5)
_INPUT_POWER = 0.6
_HARMLESS_ERROR = 0.015  # Of a product, relative.
_WIDEST_RATIO = 256.0  # Between a channel's scale and the typical one.


def choose_channel_scales(
    columns: np.ndarray,
    statistics: Statistics,
    format: Format,
    energy: np.ndarray | None = None,
) -> np.ndarray | None:
    """Returns float16 `[in_features]` for a matrix `[columns, in_features]`, unless it is plain.

    `energy` is the result of `channel_energy`, if the caller has that.
    """
    if format.channels == "plain":
        return None
    inputs = _floored(diagonal_of(statistics.inputs))
    weights = channel_energy(columns, statistics) if energy is None else energy
    if format.channels == "rotated":
        # Rotation spreads errors evenly, so they cost sum(inputs * g**2) * sum(weights / g**2).
        # That is least at `g = (weights / inputs) ** 0.25`. GPTQ cancels errors in large inputs.
        return _power(weights / inputs**_INPUT_POWER, 0.25) * signs(format, len(inputs))
    candidates = [_power(ratio, p) for ratio in (1 / inputs, weights / inputs) for p in _POWERS]
    sample = np.asarray(columns[:: -(-len(columns) // _SAMPLE)], np.float32)
    hessian = jnp.asarray(statistics.inputs / diagonal_of(statistics.inputs).max())
    return min(candidates, key=lambda scales: float(_cost(sample, scales, hessian, format)))


def suited_to_outliers(format: Format, target: Target, found: StackStatistics) -> Format:
    """Adds channel scales to a plain format, if a few large inputs would drown the others.

    That is when rounding the activations would harm a product more than rounding its weights.
    """
    mode = activation_mode(format)
    if format.channels != "plain" or mode not in ("int8", "int8/row"):
        return format
    matrices, noise, signal = as_matrices(np.asarray(target.weight), target.axes), 0.0, 0.0
    stride = ceil_div(matrices.shape[1], _SAMPLE)
    for index, statistics in found.items():
        inputs = diagonal_of(statistics.inputs).astype(np.float64)
        weights = np.square(matrices[index][::stride], dtype="f8").mean(0)
        starts = np.arange(0, len(inputs), BLOCK if mode == "int8" else len(inputs))
        # A block's step is its largest input over 127, and rounding adds a twelfth of its square.
        squared_steps = np.maximum.reduceat(inputs, starts) / 127**2
        noise += float(squared_steps @ np.add.reduceat(weights, starts)) / 12
        signal += inputs @ weights
    is_drowned = noise > max(_HARMLESS_ERROR, 2.0**-format.bits) ** 2 * signal
    return dataclasses.replace(format, channels="scaled") if is_drowned else format


def channel_energy(columns: np.ndarray, statistics: Statistics) -> np.ndarray:
    """Returns each input channel's mean squared weight, over columns weighed by how they matter."""
    shares = statistics.columns / statistics.columns.sum()
    total, on_device = np.zeros(columns.shape[1]), is_on_device(statistics.inputs)
    step = ceil_div(DEVICE_PIECE, columns.shape[1]) if on_device else 1024
    for start in range(0, len(columns), step):
        own, piece = shares[start : start + step], columns[start : start + step]
        total += (
            np.asarray(_energy(own, piece)) if on_device else own @ np.square(piece, dtype="f4")
        )
    return _floored(total)


@jax.jit
def _energy(shares: jax.Array, columns: jax.Array) -> jax.Array:
    return (shares[:, None] * jnp.square(columns.astype(jnp.float32))).sum(0)


def importance(energy: np.ndarray) -> np.ndarray:
    """Returns weights for the scale search, from the diagonal of the inputs' Hessian."""
    return (_floored(energy) / energy.mean()).astype(np.float32)


def _floored(energy: np.ndarray) -> np.ndarray:
    """Raises the least energies, since a channel that calibration never excited may yet be used."""
    live = energy[energy > 0].astype(np.float64)
    return np.maximum(energy, 1e-2 * np.median(live) if live.size else np.float64(1e-30))


def _power(ratio: np.ndarray, power: float) -> np.ndarray:
    channel_scales = (ratio / np.median(ratio)) ** power
    return np.clip(channel_scales, 1 / _WIDEST_RATIO, _WIDEST_RATIO).astype(np.float16)


@functools.partial(jax.jit, static_argnums=3)
def _cost(
    columns: jax.Array, channel_scales: jax.Array, hessian: jax.Array, format: Format
) -> jax.Array:
    columns, shared = normalize(columns, channel_scales, format)
    stored = to_stored_basis(columns, channel_scales, format)
    channel_scales = channel_scales.astype(jnp.float32)
    arrays = round_columns(stored, jnp.diag(hessian) * channel_scales**2 + 1e-12, format)
    error = (stored - jnp.multiply(*levels_and_scales(arrays, format))) * channel_scales[None]
    error *= shared.get("matrix_scale", 1)
    return jnp.vdot(error @ hessian, error)
