"""Rescaling and rotation of the contracted axis, which make weights easier to round.

A column `w` is stored as `rotate(w / gains)`, and an activation `x` meets it as
`rotate(x * gains)`. The rotation is its own inverse, so their product is unchanged.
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
    """Returns the float16 gains that rescale nothing.

    Before a rotation they flip signs at random, or it would gather a constant into one channel.
    """
    if format.channels != "rotated":
        return np.ones(depth, np.float16)
    # NumPy promises that a bit generator's raw stream never changes.
    return np.where(np.random.PCG64(0).random_raw(depth) & 1, 1, -1).astype(np.float16)


def to_stored_basis(columns: jax.Array, gains: jax.Array | None, format: Format) -> jax.Array:
    """Returns what is rounded in place of float32 `columns` `[..., depth]`."""
    return columns if gains is None else rotate(columns / _spread(gains, columns), format)


def from_stored_basis(columns: jax.Array, gains: jax.Array | None, format: Format) -> jax.Array:
    """Undoes `to_stored_basis`."""
    return columns if gains is None else rotate(columns, format) * _spread(gains, columns)


def meet_stored_basis(x: jax.Array, gains: jax.Array | None, format: Format) -> jax.Array:
    """Returns what to multiply the stored columns by, in place of the activations `x`."""
    return x if gains is None else rotate(x * _spread(gains, x), format)


def _spread(gains: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.broadcast_to(gains.astype(jnp.float32), like.shape)
