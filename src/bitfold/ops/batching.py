"""Helpers for the rules that turn `vmap` of a kernel into one larger call."""

from typing import Any

import jax
import jax.numpy as jnp


def any_batched(batched: Any) -> bool:
    return any(jax.tree.leaves(batched))


def batch_all(size: int, tree: Any, batched: Any) -> Any:
    """Gives the leading batch axis to the leaves of `tree` that lack it."""
    return jax.tree.map(
        lambda leaf, has: leaf if has else jnp.broadcast_to(leaf, (size, *leaf.shape)),
        tree,
        batched,
    )


def merge_leading(x: jax.Array) -> jax.Array:
    return jax.lax.collapse(x, 0, 2)
