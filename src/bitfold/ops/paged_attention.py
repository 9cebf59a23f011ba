"""Attention over a paged KV cache, with the norms of heads, RoPE and the write of the cache."""

import jax
import jax.numpy as jnp

from bitfold.ops.backends import reference
from bitfold.ops.backends.pages import (
    HEAD_AXIS,
    PAGE,
    HeadNorms,
    Pages,
    Placement,
    Rotation,
    Vectors,
    page_shapes,
    read_page,
    write_tokens,
)

__all__ = [
    "HEAD_AXIS",
    "PAGE",
    "HeadNorms",
    "Pages",
    "Placement",
    "Vectors",
    "page_shapes",
    "paged_attention",
    "read_page",
]


def paged_attention(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    pages: Pages,
    placement: Placement,
    positions: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    sinks: jax.Array | None = None,
    rotation: Rotation | None = None,
    norms: HeadNorms | None = None,
) -> tuple[jax.Array, Pages]:
    """Writes `k` and `v` into their pages, and attends. Returns `[T, N, H]` and the pages."""

    def prepare(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        if norms is not None and weight is not None:
            power = jnp.mean(x * x, axis=-1, keepdims=True)
            x *= jnp.where(power < jnp.inf, jax.lax.rsqrt(power + norms.epsilon), jnp.nan)
            x *= weight[None, None]
        if rotation is None:
            return x
        cos, sin = rotation[0][:, None], rotation[1][:, None]
        a, b, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    if k is not None and v is not None:
        pages = write_tokens(pages, prepare(k, norms and norms.keys), v, placement, positions)

    def attend(token: tuple[jax.Array, ...]) -> jax.Array:
        q, sequence, position = token
        (k, key_scale), (v, value_scale) = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2)[None], read_page(pages, placement.table[sequence])
        )
        stop = jnp.where(sequence < 0, 0, position + 1)
        key_range = jnp.stack([stop - (stop if window is None else window), stop])[None, None]
        each = None if sinks is None else sinks[None]
        operands = q[None, None], k, v, key_range, None, key_scale, value_scale, each
        options = reference.AttentionOptions(scale)
        return reference.attention(options, reference.AttentionOperands(*operands))[0, 0]

    tokens = prepare(q, norms and norms.queries), placement.sequences, positions
    return jax.lax.map(attend, tokens), pages
