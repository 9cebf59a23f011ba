"""How a KV cache holds a head's key or value in 8 or 4 bits: `share * centre + scale * levels`.

All is after a rotation, which spreads outliers. Queries get it too, and results have it undone.
The centre is the first key or value of the page. It stands for their mean, which is most of a key's
energy, and which RoPE turns too quickly for one mean to serve all positions. Each vector has its
own share of it, since some, such as a text's first, are far from that mean.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# As in kernels/cache_codes.h. The levels of 4-bit codes are Lloyd and Max's for a normal variable.
_SIZES = np.array([6, 18, 31, 44, 58, 75, 96, 127], np.float32)
_LEVELS = np.concatenate([-_SIZES[::-1], _SIZES])
_DEVIATIONS = np.array([57, 52, 47, 42, 38], np.float32)  # The levels tried for a vector's RMS.


def rotated(x: jax.Array) -> jax.Array:
    return jnp.matmul(x, _rotation(x.shape[-1]), precision="highest")


def unrotated(x: jax.Array) -> jax.Array:
    return jnp.matmul(x, _rotation(x.shape[-1]).T, precision="highest")


@functools.cache
def _rotation(size: int) -> np.ndarray:
    """Flips some signs, and mixes blocks by the largest Hadamard matrix whose size divides `size`.

    The signs are Rudin and Shapiro's, so that a constant does not gather in one feature.
    """
    block, i = size & -size, np.arange(size)
    flips = np.bitwise_count(i & i >> 1)[:, None] + np.bitwise_count(i[:, None] & i & block - 1)
    is_mixed = i[:, None] // block == i // block
    return (np.where(flips % 2, -1, 1) * is_mixed / block**0.5).astype(np.float32)


def as_centre(x: jax.Array) -> jax.Array:
    """Returns the bits of a bfloat16. On a CPU, XLA would copy a pool of those to write it."""
    centre = x.astype(jnp.bfloat16)
    return jnp.where(jnp.isfinite(centre), centre, 0).view(jnp.uint16)


def encode(x: jax.Array, centre: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the codes, scales and shares of rotated vectors. uint8 holds two 4-bit codes."""
    centre = _widened(centre)
    power = _dot(centre, centre)

    def share_in(y: jax.Array) -> jax.Array:
        return jnp.where((power > 0) & (power < jnp.inf), _dot(y, centre) / power, 0)

    rest = x - (share := share_in(x)) * centre
    if dtype == jnp.int8:
        scale = jnp.abs(rest).max(-1, keepdims=True) / 127 + _dot(rest, 0 * rest)
        codes = jnp.round(rest / jnp.where(scale > 0, scale, 1)).astype(jnp.int8)
    else:
        codes, scale = _to_nibbles(rest)
        share = share_in(x - scale * _levels(codes))
    return codes, scale[..., 0], share[..., 0]


def decode(codes: jax.Array, scale: jax.Array, share: jax.Array, centre: jax.Array) -> jax.Array:
    return scale[..., None] * _levels(codes) + share[..., None] * _widened(centre)


def _widened(centre: jax.Array) -> jax.Array:
    return centre.view(jnp.bfloat16).astype(jnp.float32)


def _levels(codes: jax.Array) -> jax.Array:
    if codes.dtype == jnp.int8:
        return codes.astype(jnp.float32)
    return jnp.asarray(_LEVELS)[jax.lax.collapse(jnp.stack([codes & 15, codes >> 4], -1), -2)]


def _to_nibbles(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Takes the levels that correlate best, and the scale whose error is orthogonal to `x`."""
    sizes, power = jnp.abs(x), _dot(x, x)
    rms = jnp.sqrt(power / x.shape[-1])
    best, chosen, fit = jnp.full_like(power, -1), jnp.zeros(x.shape, jnp.uint8), power
    for deviation in _DEVIATIONS:
        places = sum(sizes > edge * (rms / deviation) for edge in (_SIZES[1:] + _SIZES[:-1]) / 2)
        levels = jnp.asarray(_SIZES)[places]
        shared = _dot(sizes, levels)
        is_better = (score := shared / jnp.sqrt(_dot(levels, levels))) > best
        best, fit = jnp.where(is_better, score, best), jnp.where(is_better, shared, fit)
        chosen = jnp.where(is_better, jnp.asarray(places, jnp.uint8), chosen)
    codes = jnp.where(x < 0, 7 - chosen, 8 + chosen)
    return codes[..., ::2] | codes[..., 1::2] << 4, jnp.where(fit == 0, 0, power / fit + 0 * power)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(-1, keepdims=True)
