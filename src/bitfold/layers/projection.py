"""A linear map whose weight and result may be sharded."""

import jax
import jax.numpy as jnp

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.formats.qarray import QArray
from bitfold.ops.matmul import matmul, product_spec
from bitfold.sharding.annotations import Annotation, constrain


def project(x: jax.Array, kernel: jax.Array | QArray, sharding: Annotation = None) -> jax.Array:
    """Returns `x @ kernel` in the dtype of `x`, for `[..., I]` and `[I, O]`, and annotates it."""
    x = jnp.asarray(x)
    if kernel.ndim != 2 or x.shape[-1:] != kernel.shape[:1]:
        raise InputError(f"x must be [..., I] and kernel [I, O], not {x.shape} and {kernel.shape}.")
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UsageError(f"x must be floats, not {x.dtype}.")
    kernel = kernel if isinstance(kernel, QArray) else kernel.astype(x.dtype)
    return constrain(meshes.automatically(matmul, product_spec(x, kernel), x, kernel), sharding)
