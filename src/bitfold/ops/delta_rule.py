"""The gated delta rule (Yang et al., 2024): attention whose state is one matrix for each head.

For each token, the state `S` `[keys, values]` decays, and then moves `beta` of the way to giving
`v` for `k`. The result is what it gives for `q`:

    S *= exp(g);  S += outer(k, beta * (v - k @ S));  y = q @ S
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import partitioned
from bitfold.formats.layout import ceil_div
from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import Op, cpu_kernel, current, with_definition
from bitfold.ops.batching import over_sequences

_CHUNK = 32  # Tokens whose updates the definition finds together.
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
    run = functools.partial(DELTA_RULE, backend)
    kernel = over_sequences(lambda *own: partitioned(run, own, lambda: _LABELS))
    specs = tuple(PartitionSpec(*meshes.axes_of(x)) for x in (v, state))
    return meshes.automatically(with_definition(kernel, _definition), specs, *operands)


def _definition(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    tokens = q.shape[1]
    if tokens == 1:
        y, state = _one_token(state, *(x[:, 0] for x in (q, k, v, g, beta)))
        return y[:, None], state

    def in_chunks(x: jax.Array) -> jax.Array:
        """Gives `[chunks, B, heads, _CHUNK, ...]`."""
        chunks = ceil_div(tokens, _CHUNK)
        x = jnp.pad(x, [(0, 0), (0, chunks * _CHUNK - tokens)] + [(0, 0)] * (x.ndim - 2))
        return jnp.moveaxis(x.reshape(x.shape[0], chunks, _CHUNK, *x.shape[2:]), (1, 2), (0, 3))

    state, y = lax.scan(_one_chunk, state, tuple(map(in_chunks, (q, k, v, g, beta))))
    return lax.collapse(jnp.moveaxis(y, (0, 3), (1, 2)), 1, 3)[:, :tokens], state


def _one_token(
    state: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, g: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    decay = jnp.exp(g)[..., None]
    for_key, for_query = jnp.unstack(jnp.stack([k, q], -2) @ state, axis=-2)  # One pass over it.
    update = beta[..., None] * (v - decay * for_key)
    y = decay * for_query + (q * k).sum(-1, keepdims=True) * update
    return y, decay[..., None] * state + k[..., None] * update[..., None, :]


def _one_chunk(state: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    """Each token's update depends linearly on the earlier ones, as a triangular system."""
    q, k, v, g, beta = inputs
    elapsed, beta = jnp.cumsum(g, axis=-1)[..., None], beta[..., None]
    is_past = np.tri(_CHUNK, dtype=bool)[None, None]
    between = jnp.exp(jnp.where(is_past, elapsed - elapsed.mT, -jnp.inf))
    since_start, until_end = jnp.exp(elapsed), jnp.exp(elapsed[..., -1:, :] - elapsed)
    updates = _unit_lower_inverse(beta * between * (k @ k.mT)) @ (
        beta * (v - since_start * (k @ state))
    )
    y = since_start * (q @ state) + (between * (q @ k.mT)) @ updates
    return since_start[..., -1:, :] * state + (until_end * k).mT @ updates, y


def _unit_lower_inverse(a: jax.Array) -> jax.Array:
    """Inverts `a` with ones on its diagonal and zeros above, by doubling the inverted blocks.

    A library's solver would be a foreign call, which an exported program cannot hold.
    """
    row, column = np.indices((_CHUNK, _CHUNK))[:, None, None]
    inverse = jnp.broadcast_to(jnp.asarray(row == column, a.dtype), a.shape)
    for size in 2 ** np.arange(_CHUNK.bit_length() - 1):
        joins_blocks = (row // size == column // size + 1) & (column // size % 2 == 0)
        inverse -= inverse @ jnp.where(joins_blocks, a, 0) @ inverse
    return inverse


DELTA_RULE = Op(cpu_kernel(cpu.delta_rule), reference=_definition)
