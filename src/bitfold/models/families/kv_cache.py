"""Causal attention over the keys and values of the tokens so far."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat.tracers import replaying
from bitfold.models.families.building_blocks import DRAFT_STEP, unit_rms
from bitfold.models.families.rope import Rope, Rotation
from bitfold.ops.attention import attention
from bitfold.ops.backends.dispatch import current


class CachedVectors(NamedTuple):
    """Keys or values `[B, capacity, kv_heads, H]`, and for int8 a scale for each head's vector."""

    data: Any
    scale: Any = None


class HeadNorms(NamedTuple):
    """The weights `[H]` of an RMS norm of each head's query, and of one of its key."""

    queries: jax.Array
    keys: jax.Array | None
    epsilon: float


KvCache = tuple[CachedVectors, CachedVectors]


class History(NamedTuple):
    """The keys and values that some queries may see, their own included."""

    keys: CachedVectors
    values: CachedVectors
    origin: jax.Array | None = None  # [B, 1]: the position that the first stands for, if not 0.


def empty_kv_cache(capacity: int, kv_heads: int, head_size: int, dtype: str) -> KvCache:
    """Returns the `initial_state` of a layer that calls `attend`."""
    shape = (1, capacity, kv_heads, head_size)

    def empty() -> CachedVectors:
        scale = np.zeros(shape[:-1], np.float32) if dtype == "int8" else None
        return CachedVectors(np.zeros(shape, dtype), scale)

    return empty(), empty()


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
) -> tuple[jax.Array, KvCache | None]:
    """Writes `k` and `v` at `positions`, and returns the `[B, T, heads * H]` result and the cache.

    The inputs are `[B, T, heads, H]`, and keys and values may have fewer heads. Without a cache,
    they are whole sequences. A query sees the last `window` keys, or by default all up to its own.
    A cache that has room for exactly `window` keys is a ring. It needs `Positions.mask`.
    `sinks` are as in `bitfold.attention`.
    Queries and keys first go through any `norms`, and then any `rotation`. Without `k` and `v`, it
    only reads a cache that an earlier layer has returned.
    """

    def prepare(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        if norms is not None:
            x = unit_rms(x, norms.epsilon) * jnp.broadcast_to(weight, x.shape)
        return x if rotation is None else Rope.apply(x, rotation)

    q = prepare(q, norms and norms.queries)
    if k is None or v is None:
        return attend_to(History(*cache), q, positions, scale, window, sinks), cache
    k = prepare(k, norms and norms.keys)
    history, cache = remember(k, v, cache, positions, window, mask)
    return attend_to(history, q, positions, scale, window, sinks), cache


def remember(
    k: jax.Array,
    v: jax.Array,
    cache: KvCache | None,
    positions: jax.Array,
    window: int | None,
    mask: jax.Array | None,
) -> tuple[History, KvCache | None]:
    """The first half of `attend`. Later layers with the same window may share its history."""
    if cache is None:
        if replaying.value and current().is_accelerator:
            k, v = k.astype(jnp.bfloat16), v.astype(jnp.bfloat16)  # As a packed model's cache is.
        return History(CachedVectors(k), CachedVectors(v)), None
    size = cache[0].data.shape[1]
    if size != window:
        cache = _write(cache[0], k, positions), _write(cache[1], v, positions)
        return History(*cache), cache
    if k.shape[1] == 1:  # The query sees all that the ring holds, so order does not matter.
        cache = _write(cache[0], k, positions % size), _write(cache[1], v, positions % size)
        return History(*cache, origin=jnp.maximum(positions + 1 - size, 0)), cache
    first = positions[:, :1]
    count = k.shape[1] if mask is None else mask.sum(axis=1, keepdims=True)
    keys, key_ring = _unroll_and_extend(cache[0], k, first, count)
    values, value_ring = _unroll_and_extend(cache[1], v, first, count)
    return History(keys, values, origin=first - size), (key_ring, value_ring)


def attend_to(
    history: History,
    q: jax.Array,
    positions: jax.Array,
    scale: float | None,
    window: int | None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """The second half of `attend`."""
    (keys, values, origin), stop = history, positions + 1
    if q.shape[1] == DRAFT_STEP < keys.data.shape[1]:
        # The kernel sums in another order for several queries. A draft needs a decoding step's.
        each = zip(jnp.split(q, DRAFT_STEP, 1), jnp.split(positions, DRAFT_STEP, 1), strict=True)
        return jnp.concatenate([attend_to(history, *one, scale, window, sinks) for one in each], 1)
    start = jnp.zeros_like(stop) if window is None else jnp.maximum(stop - window, 0)
    key_range = jnp.stack([start, stop], axis=-1)
    y = attention(
        q,
        keys.data,
        values.data,
        scale=scale,
        key_range=key_range if origin is None else key_range - origin[..., None],
        key_scale=keys.scale,
        value_scale=values.scale,
        sinks=sinks,
    )
    return y.reshape(*q.shape[:2], -1)


def _unroll_and_extend(
    ring: CachedVectors, x: jax.Array, first: jax.Array, count: jax.Array | int
) -> tuple[CachedVectors, CachedVectors]:
    """Returns a ring's vectors in order, followed by `x`; and the ring after `count` of those.

    Position `p` has slot `p % window`. `first` `[B, 1]` is the position at which `x` starts.
    """
    window = ring.data.shape[1]
    slots, rows = jnp.arange(window, dtype=jnp.int32)[None], jnp.arange(len(x))[:, None]

    def extend(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.concatenate([old[rows, (first + slots) % window], new], axis=1)

    in_order = jax.tree.map(extend, ring, _encode(ring, x))
    latest = count + (slots - first - count) % window
    return in_order, jax.tree.map(lambda part: part[rows, latest], in_order)


def _write(cached: CachedVectors, x: jax.Array, positions: jax.Array) -> CachedVectors:
    def put(old: jax.Array, new: jax.Array) -> jax.Array:
        if len(old) == 1:  # XLA fuses this form with the work that makes `new`
            return jax.lax.dynamic_update_slice_in_dim(
                old, new, positions[0, 0], axis=1, allow_negative_indices=False
            )
        return old.at[jnp.arange(len(old))[:, None], positions].set(new, unique_indices=True)

    return jax.tree.map(put, cached, _encode(cached, x))


def _encode(like: CachedVectors, x: jax.Array) -> CachedVectors:
    if like.scale is None:
        return CachedVectors(x.astype(like.data.dtype))
    scale = jnp.max(jnp.abs(x), axis=-1) / 127
    codes = jnp.round(x / jnp.where(scale > 0, scale, 1)[..., None])
    return CachedVectors(codes.astype(like.data.dtype), scale.astype(like.scale.dtype))
