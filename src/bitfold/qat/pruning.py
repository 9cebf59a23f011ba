"""Masks that remove the smallest weights."""

import math
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError


def pruning_masks(weights: Any, fraction: float, *, per_layer: bool = True) -> Any:
    """Returns a pytree like `weights` of ones, with zeros for the `fraction` of least magnitude.

    That is of each array, or without `per_layer` of them all. The count is rounded down, and of
    equal weights the first go.
    """
    if not 0 <= fraction <= 1:
        raise InputError(f"The fraction to prune is from 0 to 1, not {fraction!r}.")
    if per_layer:
        return jax.tree.map(lambda w: pruning_masks(w, fraction, per_layer=False), weights)
    arrays, structure = jax.tree.flatten(weights)
    if not arrays:
        return weights
    sizes = jnp.concatenate([jnp.abs(w).astype(jnp.float32).ravel() for w in arrays])
    count = math.floor(Fraction(str(fraction)) * sizes.size)  # In binary, 0.29 * 100 is under 29.
    kept = jnp.ones_like(sizes).at[jnp.argsort(sizes, stable=True)[:count]].set(0)
    parts = jnp.split(kept, np.cumsum([w.size for w in arrays])[:-1])
    masks = [part.reshape(w.shape).astype(w.dtype) for part, w in zip(parts, arrays, strict=True)]
    return jax.tree.unflatten(structure, masks)
