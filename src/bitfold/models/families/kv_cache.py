"""Causal attention over the keys and values of the tokens so far."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from bitfold._compat.tracers import replaying
from bitfold.errors import InputError
from bitfold.models.families.building_blocks import relative_bias, unit_rms
from bitfold.models.families.rope import Rope, Rotation
from bitfold.ops.attention import attention
from bitfold.ops.backends.dispatch import current
from bitfold.ops.backends.pages import PAGE, HeadNorms, Pages, Placement, page_shapes, with_offset
from bitfold.ops.paged_attention import paged_attention


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KvCache:
    """A layer's keys and values, for all sequences. Only `attend` and the engine look inside.

    Attributes:
      window: How many of a sequence's last tokens it keeps, or 0 for all.
      placement: During a step, the pages of its tokens.
    """

    pages: Pages
    window: int = dataclasses.field(metadata={"static": True})
    placement: Placement | None = None


def empty_kv_cache(capacity: int, kv_heads: int, head_size: int, dtype: str) -> KvCache:
    """Returns the `initial_state` of a layer that calls `attend`. The engine gives it pages.

    For a sliding window, pass the window as `capacity` if that is less. Older pages are then freed.
    """
    return KvCache(page_shapes(1, kv_heads, head_size, dtype), capacity)


def attend(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    cache: KvCache | None,
    positions: jax.Array,
    *,
    scale: float | None = None,
    window: int | None = None,
    mask: jax.Array | None = None,
    sinks: jax.Array | None = None,
    rotation: Rotation | None = None,
    norms: HeadNorms | None = None,
    relative_biases: jax.Array | None = None,
) -> tuple[jax.Array, KvCache | None]:
    """Writes `k` and `v` at `positions`, and returns the `[B, T, heads * H]` result and the cache.

    Args:
      q, k, v: `[B, T, heads, H]`, and keys and values may have fewer heads. Without `k` and `v`, it
        only reads a cache that an earlier layer has returned.
      cache: None if the inputs are whole sequences.
      window: A query sees so many of the last keys, and by default all up to its own.
      mask: Has no effect, since a cache knows which tokens are padding.
      sinks: As in `bitfold.attention`.
      rotation, norms: Queries and keys go through the norms, and then `Rope.apply`. With a cache,
        the attention kernel does both.
      relative_biases: A table for `relative_bias`. It takes no window or sinks.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    if cache is None:
        assert k is not None and v is not None, "Without a cache, attend needs keys and values."
        q = _prepared(q, rotation, norms, norms and norms.queries)
        k = _prepared(k, rotation, norms, norms and norms.keys)
        if replaying.value and current().is_accelerator:
            k, v = k.astype(jnp.bfloat16), v.astype(jnp.bfloat16)  # As a packed model's cache is.
        if relative_biases is not None:
            bias = relative_bias(relative_biases, positions[0], q.shape[1], axis=1)[None]
            y = jax.nn.dot_product_attention(
                q, k.astype(q.dtype), v.astype(q.dtype), bias, scale=scale, is_causal=True
            )
            return y.reshape(*q.shape[:2], -1), None
        seen = jnp.stack([positions + 1 - window, positions + 1], axis=-1) if window else None
        y = attention(q, k, v, causal=not window, scale=scale, key_range=seen, sinks=sinks)
        return y.reshape(*q.shape[:2], -1), None

    if 0 < cache.window < (window or math.inf):
        raise InputError(
            f"A layer's cache keeps {cache.window} tokens, and its attention sees more. Give "
            "attend a window, or give empty_kv_cache the whole capacity."
        )
    assert cache.placement is not None, "A cache has pages only during a step of the engine."

    def by_token(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(x, 0, 2)

    def angles(signed: jax.Array) -> jax.Array:
        return by_token(signed[1, :, :, 0])

    queries, keys, values = jax.tree.map(lambda x: by_token(x).astype(jnp.float32), (q, k, v))
    capacity = cache.placement.table.shape[1] * PAGE
    bias = jax.tree.map(lambda x: relative_bias(x, by_token(positions), capacity), relative_biases)
    y, pages = paged_attention(
        queries,
        keys,
        values,
        cache.pages,
        cache.placement,
        by_token(positions),
        scale=scale,
        window=window,
        sinks=sinks,
        rotation=jax.tree.map(angles, rotation),
        norms=norms,
        bias=bias,
    )
    return y.reshape(*q.shape[:2], -1).astype(q.dtype), dataclasses.replace(cache, pages=pages)


def _prepared(
    x: jax.Array, rotation: Rotation | None, norms: HeadNorms | None, weight: jax.Array | None
) -> jax.Array:
    if norms is not None and weight is not None:
        x = unit_rms(x, norms.epsilon) * jnp.broadcast_to(
            with_offset(weight, norms.offset), x.shape
        )
    return x if rotation is None else Rope.apply(x, rotation)
