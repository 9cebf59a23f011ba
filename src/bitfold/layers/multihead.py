"""Self-attention with late normalisation, after Google's BERT in MLPerf Training v0.7."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.ops.attention import attention


def self_attention(
    x: jax.Array,
    kernels: Sequence[jax.Array],
    biases: Sequence[jax.Array] | None = None,
    mask: jax.Array | None = None,
    *,
    causal: bool = False,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    keep: jax.Array | None = None,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> jax.Array:
    """Maps `x` `[B, S, E]` to `[B, S, N, H]`. The heads are neither merged nor projected.

    Args:
        kernels, biases: `[E, N, H]` and `[N, H]`, for the queries, the keys and the values.
        mask: Booleans, true to attend: `[B, S, S]` by query and key, or `[B, 1, S]` or `[B, S]` by
            key. A query that sees no key gives 0.
        dtype: `x` and the weights are cast to it. The default is `x.dtype`. Sums are float32.
        precision: Applies to the three projections. Other options are `bitfold.attention`'s.
    """
    x = jnp.asarray(x, dtype)
    shapes = [kernel.shape for kernel in kernels]
    if x.ndim != 3 or len(shapes[0]) != 3 or shapes != [(x.shape[2], *shapes[0][1:])] * 3:
        raise InputError(
            f"x must be [B, S, E] and kernels three [E, N, H], not {x.shape}, {shapes}."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UsageError(f"x must be floats, not {x.dtype}. Pass dtype=.")
    if biases is not None and [bias.shape for bias in biases] != [shapes[0][1:]] * 3:
        raise InputError(f"biases must be three of {shapes[0][1:]}, or None.")
    if mask is not None:
        mask = _by_head(jnp.asarray(mask), *x.shape[:2])

    def project(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
        y = jnp.einsum("bse,enh->bsnh", x, kernel.astype(x.dtype), precision=precision)
        return y if bias is None else y + bias.astype(x.dtype)[None, None]

    heads = meshes.axes_of(kernels[0])[1]
    spec = PartitionSpec(*meshes.without(meshes.axes_of(x)[:2], [heads]), heads)
    pairs = itertools.zip_longest(kernels, biases or ())
    q, k, v = (meshes.automatically(project, spec, x, *pair) for pair in pairs)
    return attention(
        q, k, v, mask, causal, dropout_rate=dropout_rate, dropout_key=dropout_key, keep=keep
    )


def _by_head(mask: jax.Array, batch: int, length: int) -> jax.Array:
    shapes = (length,), (1, length), (length, length)
    if mask.shape[1:] not in shapes or len(mask) not in (1, batch):
        raise InputError(
            f"mask has the shape {mask.shape}. Give {(batch, length)} for the keys, or "
            f"{(batch, length, length)} for each query's."
        )
    return mask[:, None] if mask.ndim == 3 else mask[:, None, None]
