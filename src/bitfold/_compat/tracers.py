"""Asks about values and contexts while JAX traces."""

import contextlib
from typing import Any

import jax

from bitfold._compat.runtime import is_outermost

# While true, programs are traced for another runtime, which has no kernels. JAX's caches see it.
exporting = jax.make_user_context(False)
# While false, the replay gives each equation a call of its own.
fusing = jax.make_user_context(True)
# While true, a model is traced for the replay, which may give its weights to kernels.
replaying = jax.make_user_context(False)
# While true, the model that is traced or replayed rounds the activations of all its packed weights.
rounding = jax.make_user_context(False)


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_staging() -> bool:
    """Whether operations are recorded, as under `jit`. Under `vmap` or `grad` alone they run."""
    return not is_outermost() and is_traced(jax.lax.neg(0))


def eagerly() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which operations run at once, even inside a trace."""
    return jax.core.eval_context()


def varying_axes(array_type: Any) -> frozenset[Any]:
    """Returns the axes of an enclosing `shard_map` over which a value of this type differs."""
    return array_type.mat.varying


def all_varying_axes(tree: Any) -> frozenset[Any]:
    """Returns those over which any array in a tree differs."""
    return frozenset().union(*(varying_axes(jax.typeof(x)) for x in jax.tree.leaves(tree)))


def vary_over(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """Marks `x` as differing over these axes of an enclosing `shard_map`."""
    missing = axes - varying_axes(jax.typeof(x))
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x
