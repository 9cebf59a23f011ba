"""Random masks, as for dropout."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from bitfold.errors import InputError, UsageError


def bernoulli(
    key: jax.Array | None,
    p: ArrayLike = 0.5,
    shape: Sequence[int] | None = None,
    *,
    stateful: bool = False,
) -> jax.Array:
    """Returns booleans that are true with probability `p`, in `shape` or else in that of `p`.

    A key always gives the same mask, however it is sharded, though not `jax.random.bernoulli`'s.
    The draw has 24 bits whatever the dtype of `p`, and 0 and 1 are exact.

    With `stateful`, the key is ignored and XLA's own generator draws. That is not reproducible, so
    under `jax.checkpoint` the backward pass would see another mask.
    """
    if not isinstance(p, jax.Array) and not np.all(np.greater_equal(p, 0) & np.less_equal(p, 1)):
        raise InputError(f"p is {p}. Give a probability from 0 to 1.")
    shape = np.shape(p) if shape is None else np.broadcast_shapes(shape)
    if np.broadcast_shapes(np.shape(p), shape) != shape:
        raise InputError(f"p of shape {np.shape(p)} does not broadcast to the shape {shape}.")
    p = jax.lax.stop_gradient(jnp.asarray(p, jnp.float32))
    if stateful:
        p = jnp.broadcast_to(p, shape)
        return (jax.lax.rng_uniform(np.float32(0), np.float32(1), shape) < p) | (p >= 1)
    if key is None:
        raise UsageError("bernoulli needs a key, such as jax.random.key(0), or stateful=True.")
    return _draw(key, p, shape)


@jax.jit(static_argnums=2)
def _draw(key: jax.Array, p: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    # On a CPU, XLA compiles this generator to vector code, and JAX's default one to a loop.
    key = jax.random.wrap_key_data(jax.random.bits(key, (4,), jnp.uint32), impl="threefry4x32")
    draws = (jax.random.bits(key, shape, jnp.uint32) >> 8).astype(jnp.int32)
    return draws < jnp.broadcast_to(jnp.round(jnp.clip(p, 0, 1) * 2**24).astype(jnp.int32), shape)
