"""Grouped matmuls, as for experts. XLA's own on a CPU multiplies every row by every matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from bitfold.formats.layout import ceil_div
from bitfold.ops.backends.dispatch import Op, current, xla
from bitfold.ops.chunking import map_runs

_MAX_BLOCK_ROWS = 128


def ragged_dot(
    x: jax.Array, w: jax.Array, sizes: jax.Array, precision: lax.Precision | None = None
) -> jax.Array:
    """As `lax.ragged_dot`, in float32."""
    return RAGGED_DOT(current(), x, w, sizes, precision)


def _definition(x: jax.Array, w: jax.Array, sizes: jax.Array, precision: Any) -> jax.Array:
    return lax.ragged_dot(x, w.astype(jnp.float32), sizes, precision)


def _in_blocks(x: jax.Array, w: jax.Array, sizes: jax.Array, precision: Any) -> jax.Array:
    def multiply(block: jax.Array, run: jax.Array) -> jax.Array:
        matrix = lax.dynamic_index_in_dim(w, run, keepdims=False)
        return jnp.matmul(block, matrix.astype(jnp.float32), precision=precision)

    return map_runs(multiply, x, sizes, min(_MAX_BLOCK_ROWS, ceil_div(len(x), 2 * len(w))))


def _blocks_obstacle(_: Any, x: jax.Array, *others: Any) -> str | None:
    rows = x.shape[0]
    return "a size is 0, or left open" if jax.export.is_symbolic_dim(rows) or not rows else None


RAGGED_DOT = Op(xla(_in_blocks, _blocks_obstacle, on=("cpu",)), reference=_definition)
