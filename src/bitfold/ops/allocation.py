"""Arrays that take memory only as they are written."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import Op, cpu_kernel, current

# On a CPU, `lax.empty` writes zeros, so a kernel that writes nothing takes its place.
_UNINITIALIZED = Op(
    cpu_kernel(functools.partial(cpu.call, "uninitialized")),
    reference=lambda shapes: [jnp.zeros(each.shape, each.dtype) for each in shapes],
)


def uninitialized(shapes: Any, sharding: jax.sharding.Sharding | None = None) -> Any:
    """Returns arrays like a tree of `ShapeDtypeStruct`s, whose contents may be anything."""
    leaves, structure = jax.tree.flatten(shapes)
    allocate = jax.jit(_UNINITIALIZED, static_argnums=(0, 1), out_shardings=sharding)
    return jax.tree.unflatten(structure, allocate(current(), tuple(leaves)))
