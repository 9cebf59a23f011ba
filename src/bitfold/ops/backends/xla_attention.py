"""Attention's forward pass on a GPU or TPU, in plain JAX and with no copy of the keys."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bitfold._compat.tracers import all_varying_axes, vary_over
from bitfold.ops.backends.reference import (
    LOWEST_SCORE,
    AttentionOperands,
    AttentionOptions,
    by_key_head,
)
from bitfold.ops.backends.xla_sums import sum_in_place
from bitfold.ops.chunking import map_rows

_BLOCK = 512  # Scores are computed for this many queries and keys at a time.


class RunningSums(NamedTuple):
    """Online softmax state, each `[batch, key heads, heads for each, queries, 1 or size]`."""

    best: jax.Array
    total: jax.Array  # The sum of `exp(score - best)`.
    y: jax.Array  # The sum of `exp(score - best) * value`.

    def result(self) -> jax.Array:
        """Returns attention's result, `[batch, queries, heads, size]`."""
        y = self.y / jnp.where(self.total == 0, 1, self.total)
        return lax.collapse(y, 1, 3).swapaxes(1, 2)


def blocks_obstacle(_: Any, options: AttentionOptions, operands: AttentionOperands) -> str | None:
    sizes = *operands.q.shape, operands.k.shape[1]
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes):
        return "a size is 0, or left open"
    return "it does not edit scores" if operands.edits or options.empty else None


def in_blocks(options: AttentionOptions, operands: AttentionOperands) -> jax.Array:
    """Takes a block of queries at a time through the blocks of keys that any of them sees.

    bfloat16 keys are multiplied in bfloat16.
    """
    operands = operands._replace(q=operands.q.astype(jnp.float32))
    queries = operands.q.shape[1]
    rows = {"q": operands.q.swapaxes(0, 1), "key_range": operands.key_range.swapaxes(0, 1)}
    if operands.mask is not None and operands.mask.shape[2] == queries:
        rows["mask"] = jnp.moveaxis(operands.mask, 2, 0)

    def attend(rows: dict[str, jax.Array]) -> jax.Array:
        own: Any = {key: jnp.moveaxis(x, 0, 2 if key == "mask" else 1) for key, x in rows.items()}
        return _attend(options.scale, operands._replace(**own)).swapaxes(0, 1)

    return map_rows(attend, rows, _BLOCK).swapaxes(0, 1)


def _attend(scale: float, operands: AttentionOperands) -> jax.Array:
    keys, state = operands.k.shape[1], no_keys(operands)
    if operands.q.shape[1] == 1 or keys <= _BLOCK:
        return add_keys(scale, operands, keys, 0, state).result()
    starts, stops = jnp.moveaxis(jnp.clip(operands.key_range, 0, keys), 2, 0)
    blocks = starts.min() // _BLOCK, (stops.max() + _BLOCK - 1) // _BLOCK
    add_block = functools.partial(add_keys, scale, operands, _BLOCK)
    return lax.fori_loop(*blocks, add_block, state).result()


def no_keys(operands: AttentionOperands) -> RunningSums:
    """Returns the sums over any sinks alone."""
    key_heads = operands.k.shape[2]
    y = jnp.zeros_like(by_key_head(operands.q.swapaxes(1, 2), key_heads))
    state = RunningSums(jnp.full_like(y[..., :1], LOWEST_SCORE), y[..., :1], y)
    if operands.sinks is not None:
        sinks = by_key_head(operands.sinks[..., None, None], key_heads)
        best = jnp.maximum(state.best, sinks)
        state = RunningSums(best, jnp.exp(sinks - best), y)
    varying = all_varying_axes(operands)
    return jax.tree.map(lambda x: vary_over(x, varying), state)


def add_keys(
    scale: float, operands: AttentionOperands, count: int, block: Any, state: RunningSums
) -> RunningSums:
    """Folds one block of `count` keys into the sums. Any edits are biases."""
    q, k, v, key_range, mask, key_scale, value_scale, *_ = operands
    (batch, keys, key_heads, _), first = k.shape, jnp.minimum(block * count, k.shape[1] - count)
    places = first + jnp.arange(count, dtype=jnp.int32)[None]

    def take(x: jax.Array, axis: int = 1) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, first, count, axis)

    def take_vectors(x: jax.Array) -> jax.Array:
        # A gather: for a slice, XLA would transpose the whole cache before the loop.
        rows = jnp.arange(batch, dtype=jnp.int32)[:, None]
        return x if count == keys else x.at[rows, places].get(mode="clip")

    def by_key(scales: jax.Array | None) -> Any:
        return 1 if scales is None else take(scales).swapaxes(1, 2)[:, :, None, None]

    position = places[None, None, None]
    start, stop = jnp.split(key_range[:, None, None], 2, axis=-1)
    # The last block may overlap the one before it.
    seen = (jnp.maximum(start, block * count) <= position) & (position < stop)
    if mask is not None:
        seen &= by_key_head(take(mask, 3), key_heads)
    scores = _scores(by_key_head(q.swapaxes(1, 2), key_heads), take_vectors(k))
    biases = (take(edit.operand, 3) for edit in operands.edits if edit.operand is not None)
    scores = sum((by_key_head(x, key_heads) for x in biases), scale * scores * by_key(key_scale))
    scores = jnp.where(seen, scores, -jnp.inf)
    best = jnp.maximum(state.best, scores.max(-1, keepdims=True))
    weights, decay = jnp.exp(scores - best), jnp.exp(state.best - best)
    y = _weighted(jnp.where(seen, weights * by_key(value_scale), 0), take_vectors(v), seen)
    return RunningSums(
        best, decay * state.total + weights.sum(-1, keepdims=True), decay * state.y + y
    )


def _scores(q: jax.Array, k: jax.Array) -> jax.Array:
    if q.shape[3] > 1:
        return _multiply("bkgth,bskh->bkgts", q, k)
    # For one query, a reduction reads the KV cache in place. A matmul would need a copy.
    terms = q[:, None] * k[:, :, :, None, None].astype(jnp.float32)
    return jnp.moveaxis(terms.sum(5), 1, 4)


def _weighted(weights: jax.Array, v: jax.Array, seen: jax.Array) -> jax.Array:
    # A weight of 0 would not cancel a NaN.
    v = jnp.where(seen.any((2, 3)).swapaxes(1, 2)[..., None], v, 0)
    if weights.shape[3] > 1:
        return _multiply("bkgts,bskh->bkgth", weights, v)
    terms = jnp.moveaxis(weights, 4, 1)[..., None] * v[:, :, :, None, None].astype(jnp.float32)
    return sum_in_place(terms, 1)


def _multiply(subscripts: str, x: jax.Array, cached: jax.Array) -> jax.Array:
    dtype = cached.dtype if cached.dtype == jnp.bfloat16 else jnp.float32
    return jnp.einsum(
        subscripts,
        x.astype(dtype),
        cached.astype(dtype),
        precision={"bfloat16": "default", "float32": "highest"}.get(cached.dtype.name, "high"),
        preferred_element_type=jnp.float32,
    )
