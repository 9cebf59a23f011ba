"""Codebooks, and the frames that they quantize."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bitfold.errors import InputError, UsageError
from bitfold.meshes import on_any_mesh
from bitfold.ops.lookup import checked_ids, wide_for_gather
from bitfold.ops.nearest import check_codebook


@on_any_mesh(by_frame=True)
def decode(ids: ArrayLike, codebook: ArrayLike) -> jax.Array:
    """Returns `[..., D]` for ids `[...]` and `[V, D]`, or for ids `[..., G]` and `[V, G, D]`.

    An id outside the codebook, such as the -1 of padding, gives zeros.
    """
    ids, codebook = checked_ids(ids), jnp.asarray(codebook)
    check_codebook(codebook)
    if (is_grouped := codebook.ndim == 3) and ids.shape[-1:] != codebook.shape[1:2]:
        raise InputError(
            f"The codebook {codebook.shape} needs an id for each group, not {ids.shape}."
        )
    groups = [jax.lax.broadcasted_iota(jnp.int32, ids.shape, ids.ndim - 1)] if is_grouped else []
    chosen = wide_for_gather(codebook).at[ids, *groups]
    return chosen.get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(codebook.dtype)


def unit(x: jax.Array) -> jax.Array:
    """Scales vectors to length 1, in float32. Zero stays zero."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + 1e-12)


def unpadded(x: ArrayLike, paddings: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """Returns `x` `[..., I]` with its padded frames zeroed, and which of `[...]` are real."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UsageError(f"Only floats can be quantized, not {x.dtype}. Cast them first.")
    if x.ndim == 0:
        raise InputError("x must be [..., features], not a scalar.")
    if paddings is None:
        return x, jnp.ones_like(x, bool)[..., 0]
    valid = jnp.logical_not(jnp.asarray(paddings))
    if valid.shape != x.shape[:-1]:
        raise InputError(f"x {x.shape} needs paddings {x.shape[:-1]}, not {valid.shape}.")
    return keep(valid, x), valid


def keep(valid: jax.Array, x: jax.Array, otherwise: float = 0) -> jax.Array:
    """Masks `x` over its leading axes. A select, unlike a product, also removes NaN."""
    return jnp.where(jnp.expand_dims(valid, range(valid.ndim, x.ndim)), x, otherwise)


def split_groups(x: jax.Array, codebook: jax.Array) -> jax.Array:
    """Reshapes `[..., G * D]` to match a codebook `[V, G, D]`."""
    check_codebook(codebook)
    if x.shape[-1] != (features := math.prod(codebook.shape[1:])):
        raise InputError(
            f"The codebook {codebook.shape} needs {features} features, not {x.shape[-1]}. "
            "Project the input to that width."
        )
    return x.reshape(*x.shape[:-1], *codebook.shape[1:])


def check_count(name: str, count: Any, minimum: int = 1) -> None:
    if not isinstance(count, numbers.Integral) or int(count) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {count!r}.")
