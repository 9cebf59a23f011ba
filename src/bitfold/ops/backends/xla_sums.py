"""A sum that XLA's GPU compiler fuses with all the steps that make its terms."""

import jax
import jax.numpy as jnp
import numpy as np

# A few long sums would leave most of a GPU idle, so they are cut into parts. XLA gives a shorter
# part than this to a single thread.
_MAX_PARTS, _MIN_TERMS = 32, 64


def sum_in_place(terms: jax.Array, axis: int) -> jax.Array:
    """As `terms.sum(axis)` in float32, but JAX cannot transpose it.

    For a plain sum along any axis but the last, XLA first writes a transposed copy of the terms, or
    of what they are made from. It does not for a sum of pairs.
    """
    size = terms.shape[axis]
    max_parts = min(_MAX_PARTS, size // _MIN_TERMS)
    parts = max((n for n in range(1, max_parts + 1) if size % n == 0), default=1)
    terms = terms.reshape(*terms.shape[:axis], parts, size // parts, *terms.shape[axis + 1 :])
    pairs, zeros = (terms, jnp.zeros_like(terms)), (np.float32(0),) * 2
    sums = jax.lax.reduce(pairs, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), (axis + 1,))
    return jnp.add(*sums).sum(axis)
