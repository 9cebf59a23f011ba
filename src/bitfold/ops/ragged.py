"""`lax.ragged_dot` for a CPU, where XLA would multiply every row by every matrix."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from bitfold.formats.layout import ceil_div

_MOST_BLOCK_ROWS = 128


def ragged_dot(
    x: jax.Array, w: jax.Array, sizes: jax.Array, precision: lax.Precision | None = None
) -> jax.Array:
    """Multiplies consecutive runs of the rows `x`, each by its own matrix of `w`, in float32.

    Each run is padded to whole blocks of rows. Rows after the last run give zeros.
    """
    rows, matrices = x.shape[0], w.shape[0]
    if jax.default_backend() != "cpu" or jax.export.is_symbolic_dim(rows) or not rows:
        return lax.ragged_dot(x, w.astype(jnp.float32), sizes, precision)
    height = min(_MOST_BLOCK_ROWS, ceil_div(rows, 2 * matrices))
    count = rows // height + matrices  # Enough blocks for any sizes.

    sizes = sizes.astype(jnp.int32)
    # Each run moves down by the padding of those before it.
    padding, ends = -sizes % height, jnp.cumsum(sizes)
    row, shifts = jnp.arange(rows, dtype=ends.dtype), jnp.cumsum(padding) - padding
    run_of = functools.partial(jnp.searchsorted, side="right", method="compare_all")
    places = row + shifts.at[run_of(ends, row)].get(mode="fill", fill_value=count * height)
    owners = run_of(ends + shifts + padding, height * jnp.arange(count, dtype=ends.dtype))
    blocks = jnp.zeros_like(x, shape=(count * height, x.shape[1]))
    blocks = blocks.at[places].set(x, mode="drop", unique_indices=True)

    @jax.checkpoint  # Or the backward pass would keep a matrix for each block.
    def multiply(block: tuple[jax.Array, jax.Array]) -> jax.Array:
        matrix = lax.dynamic_index_in_dim(w, block[1], keepdims=False)
        return jnp.matmul(block[0], matrix.astype(jnp.float32), precision=precision)

    ys = lax.collapse(lax.map(multiply, (blocks.reshape(count, height, -1), owners)), 0, 2)
    return ys.at[places].get(mode="fill", fill_value=0, unique_indices=True)
