"""Causal attention over the keys and values of the tokens so far."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import ops


class CachedVectors(NamedTuple):
    """Keys or values `[B, capacity, kv_heads, H]`, and for int8 a scale for each head's vector."""

    data: Any
    scale: Any = None


KvCache = tuple[CachedVectors, CachedVectors]


def empty_kv_cache(capacity: int, kv_heads: int, head_size: int, dtype: str) -> KvCache:
    """Returns the `initial_state` of a layer that calls `attend`."""
    shape = (1, capacity, kv_heads, head_size)

    def empty() -> CachedVectors:
        scale = np.zeros(shape[:-1], np.float32) if dtype == "int8" else None
        return CachedVectors(np.zeros(shape, dtype), scale)

    return empty(), empty()


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: KvCache | None,
    positions: jax.Array,
    *,
    scale: float | None = None,
    window: int | None = None,
) -> tuple[jax.Array, KvCache | None]:
    """Writes `k` and `v` at `positions`, and returns the `[B, T, heads * H]` result and the cache.

    The inputs are `[B, T, heads, H]`, and keys and values may have fewer heads. Without a cache,
    they are whole sequences. A query sees the last `window` keys, or by default all up to its own.
    """
    keys, values = CachedVectors(k), CachedVectors(v)
    if cache is not None:
        cache = keys, values = _write(cache[0], k, positions), _write(cache[1], v, positions)
    stop = positions + 1
    start = jnp.zeros_like(stop) if window is None else jnp.maximum(stop - window, 0)
    y = ops.attention(
        q,
        keys.data,
        values.data,
        scale=scale,
        key_range=jnp.stack([start, stop], axis=-1),
        key_scale=keys.scale,
        value_scale=values.scale,
    )
    return y.reshape(*q.shape[:2], -1), cache


def _write(cached: CachedVectors, x: jax.Array, positions: jax.Array) -> CachedVectors:
    def put(old: jax.Array, new: jax.Array) -> jax.Array:
        new = new.astype(old.dtype)
        if len(old) == 1:  # XLA fuses this form with the work that makes `new`
            return jax.lax.dynamic_update_slice_in_dim(
                old, new, positions[0, 0], axis=1, allow_negative_indices=False
            )
        return old.at[jnp.arange(len(old))[:, None], positions].set(new, unique_indices=True)

    if cached.scale is None:
        return CachedVectors(put(cached.data, x))
    scale = jnp.max(jnp.abs(x), axis=-1) / 127
    codes = jnp.round(x / jnp.where(scale > 0, scale, 1)[..., None])
    return CachedVectors(put(cached.data, codes), put(cached.scale, scale))
