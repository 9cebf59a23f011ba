"""Helpers for the rules that turn `vmap` of a kernel into one larger call."""

from collections.abc import Callable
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


def mapped(function: Callable[..., Any], batched: Any) -> Callable[..., Any]:
    return jax.vmap(function, jax.tree.map(lambda has: 0 if has else None, tuple(batched)))


def looped(function: Callable[..., Any], batched: Any) -> Callable[..., Any]:
    """As `mapped`, with one call for each entry."""

    def run(*operands: Any) -> Any:
        leaves, tree = jax.tree.flatten(operands)
        varying = {i: leaves[i] for i, has in enumerate(jax.tree.leaves(batched)) if has}

        def entry(own: dict[int, jax.Array]) -> Any:
            merged = (own.get(i, leaf) for i, leaf in enumerate(leaves))
            return function(*jax.tree.unflatten(tree, merged))

        return jax.lax.map(entry, varying)

    return run


def over_sequences(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` of a kernel one call with more sequences. Every array's first axis is those."""
    call = jax.custom_batching.custom_vmap(kernel)

    @call.def_vmap
    def _(size: int, batched: Any, *operands: Any) -> Any:
        given = batch_all(size, list(operands), batched)
        lead = jax.tree.leaves(given)[0].shape[:2]
        given = jax.tree.map(
            lambda x: merge_leading(jnp.broadcast_to(x, lead + x.shape[2:])), given
        )
        results = jax.tree.map(lambda y: y.reshape(lead + y.shape[1:]), call(*given))
        return results, jax.tree.map(lambda _: True, results)

    return call
