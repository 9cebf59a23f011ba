"""Grouped matmuls, as for experts. XLA's own on a CPU multiplies every row by every matrix."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from bitfold.formats.layout import ceil_div

_MAX_BLOCK_ROWS = 128  # On a CPU.


def ragged_dot(
    x: jax.Array, w: jax.Array, sizes: jax.Array, precision: lax.Precision | None = None
) -> jax.Array:
    """As `lax.ragged_dot`, in float32."""
    rows = x.shape[0]
    if jax.default_backend() != "cpu" or jax.export.is_symbolic_dim(rows) or not rows:
        return lax.ragged_dot(x, w.astype(jnp.float32), sizes, precision)

    def multiply(block: jax.Array, run: jax.Array) -> jax.Array:
        matrix = lax.dynamic_index_in_dim(w, run, keepdims=False)
        return jnp.matmul(block, matrix.astype(jnp.float32), precision=precision)

    return map_runs(multiply, x, sizes, min(_MAX_BLOCK_ROWS, ceil_div(rows, 2 * len(w))))


def map_runs(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    sizes: jax.Array,
    height: int,
) -> jax.Array:
    """Calls `multiply` on each block of `height` rows of `x`, with the index of their run.

    Each run is padded to whole blocks. Rows after the last run give zeros.
    """
    rows, sizes = x.shape[0], sizes.astype(jnp.int32)
    count = rows // height + len(sizes) * (height > 1)  # Enough blocks for any sizes.
    # Each run moves down by the padding of those before it.
    padding, ends = -sizes % height, jnp.cumsum(sizes)
    row, shifts = jnp.arange(rows, dtype=ends.dtype), jnp.cumsum(padding) - padding
    run_of = functools.partial(jnp.searchsorted, side="right", method="compare_all")
    places = row + shifts.at[run_of(ends, row)].get(mode="fill", fill_value=count * height)
    owners = run_of(ends + shifts + padding, height * jnp.arange(count, dtype=ends.dtype))
    blocks = jnp.zeros_like(x, shape=(count * height, x.shape[1]))
    blocks = blocks.at[places].set(x, mode="drop", unique_indices=True)
    # Without the checkpoint, the backward pass would keep a matrix for each block.
    one = jax.checkpoint(lambda each: multiply(*each))
    ys = lax.collapse(lax.map(one, (blocks.reshape(count, height, -1), owners)), 0, 2)
    return ys.at[places].get(mode="fill", fill_value=0, unique_indices=True)
