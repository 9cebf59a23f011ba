"""The gated delta rule (Yang et al., 2024): attention whose state is one matrix for each head.

For each token, the state `S` `[keys, values]` decays, and then moves `beta` of the way to giving
`v` for `k`. The result is what it gives for `q`:

    S *= exp(g);  S += outer(k, beta * (v - k @ S));  y = q @ S
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import partitioned
from bitfold.ops.backends import cpu, delta_chunks
from bitfold.ops.backends.dispatch import Backend, Op, cpu_kernel, current
from bitfold.ops.batching import over_sequences

DELTA_RULE = Op(cpu_kernel(cpu.delta_rule), reference=delta_chunks.delta_rule)
_BY_TOKEN, _STATE = PartitionSpec("batch", None, "head"), PartitionSpec("batch", "head")
_LABELS = (_STATE, *[_BY_TOKEN] * 5), (_BY_TOKEN, _STATE)


def delta_rule(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the results `[B, T, heads, values]` and the new `state` `[B, heads, keys, values]`.

    The other arguments start with `[B, T, heads]`. With `g` and `beta` 0, the state stays.
    """
    operands = [jnp.asarray(x, jnp.float32) for x in (state, q, k, v, g, beta)]
    if not DELTA_RULE.kernel(backend := current(), *operands):
        return DELTA_RULE(backend, *operands)
    specs = tuple(PartitionSpec(*meshes.axes_of(x)) for x in (v, state))
    return meshes.automatically(functools.partial(_on_kernel, backend), specs, *operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _on_kernel(backend: Backend, *operands: jax.Array) -> tuple[jax.Array, jax.Array]:
    run = functools.partial(DELTA_RULE, backend)
    return over_sequences(lambda *own: partitioned(run, own, lambda: _LABELS))(*operands)


@_on_kernel.defjvp
def _on_kernel_jvp(backend: Backend, primals: Any, tangents: Any) -> Any:
    return jax.jvp(delta_chunks.delta_rule, primals, tangents)
