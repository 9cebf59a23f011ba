"""Rescaling and rotation of the contracted axis, which make weights easier to round.

A column `w` is stored as `rotate(w / channel_scales)`, and multiplied by activations
`rotate(x * channel_scales)`. The rotation is its own inverse, so the product is unchanged. A
`QArray` keeps the channel scales as `gains`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.format import Format

ROTATED_BLOCK = 64
_HADAMARD = (functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6) / 8).astype(np.float32)


def rotate(x: jax.Array, format: Format) -> jax.Array:
    """If the format is rotated, applies a Hadamard transform to each whole block of the last axis.

    It spreads an outlier over its block. Channels past the last whole block are left alone.
    """
    if format.channels != "rotated":
        return x
    blocks = x.shape[-1] // ROTATED_BLOCK
    whole, rest = jnp.split(x, [blocks * ROTATED_BLOCK], axis=-1)
    split = whole.reshape(*x.shape[:-1], blocks, ROTATED_BLOCK)
    mixed = jnp.tensordot(split, _HADAMARD, 1, precision="highest")
    return jnp.concatenate([mixed.reshape(whole.shape), rest], axis=-1)


def signs(format: Format, depth: int) -> np.ndarray:
    """Returns float16 channel scales of magnitude 1.

    For a rotated format their signs are random, or the rotation would gather a constant into one
    channel.
    """
    if format.channels != "rotated":
        return np.ones(depth, np.float16)
    # NumPy promises that a bit generator's raw stream never changes.
    return np.where(np.random.PCG64(0).random_raw(depth) & 1, 1, -1).astype(np.float16)


def to_stored_basis(
    columns: jax.Array, channel_scales: jax.Array | None, format: Format
) -> jax.Array:
    """Scales and rotates float32 `columns` `[..., depth]`, ready to be rounded."""
    if channel_scales is None:
        return columns
    return rotate(columns / _broadcast(channel_scales, columns), format)


def from_stored_basis(
    columns: jax.Array, channel_scales: jax.Array | None, format: Format
) -> jax.Array:
    """Undoes `to_stored_basis`."""
    if channel_scales is None:
        return columns
    return rotate(columns, format) * _broadcast(channel_scales, columns)


def activations_in_stored_basis(
    x: jax.Array, channel_scales: jax.Array | None, format: Format
) -> jax.Array:
    """Scales and rotates the activations `x`, to match the stored columns."""
    return x if channel_scales is None else rotate(x * _broadcast(channel_scales, x), format)


def _broadcast(channel_scales: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(channel_scales.astype(jnp.float32), like.shape)
