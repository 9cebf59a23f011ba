"""Attention by cuDNN, which adds a bias to scaled scores and takes only half precision."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold._compat.partitioning import may_split
from bitfold._compat.runtime import has_fused_attention
from bitfold.ops.backends.reference import AttentionOperands, AttentionOptions
from bitfold.ops.backends.xla_attention import blocks_obstacle
from bitfold.ops.batching import over_sequences
from bitfold.ops.scores import ScoreEdit

# JAX's own bias for a masked key. cuDNN mishandles much lower ones.
_LOWEST_BIAS = {"bfloat16": -(2.0**41), "float16": -(2.0**15)}
# A mask's fill must be this far below any score, and below any bias that leaves a score its digits.
_MAX_FILL, _MAX_FILL_BESIDE_BIAS = -1e3, -1e8
_LARGE_SCORE = 4.0  # If a bias rounds this away, it leaves nothing of a row's scores.
_MAX_BATCH = 2**16 - 1  # Of sequences, and of heads. With more, cuDNN fails only when it runs.


def attention(options: AttentionOptions, operands: AttentionOperands) -> jax.Array:
    """As `reference.attention`. Queries and results are rounded to the keys' dtype."""
    q, k, v = operands[:3]
    is_causal = options.pattern == "causal"
    return _call(q.astype(k.dtype), k, v, None, options.scale, is_causal).astype(jnp.float32)


def attention_obstacle(
    backend: Any, options: AttentionOptions, operands: AttentionOperands
) -> str | None:
    q, k = operands[:2]
    # A mask would not keep cuDNN from NaNs in the keys that no query sees.
    sees_all = options.pattern == "full" or (options.pattern and q.shape[1] == k.shape[1])
    if not sees_all or operands.mask is not None or operands.sinks is not None:
        return "cuDNN has no range of keys, and no sinks"
    if k.dtype not in (q.dtype, jnp.bfloat16):  # `in_blocks` rounds queries to bfloat16 too.
        return "the queries may not fit in float16"
    return blocks_obstacle(backend, options, operands) or _shape_obstacle(backend, q, k)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, edits: Sequence[ScoreEdit]) -> jax.Array:
    """As `fused_attention.attend`. All masks and biases become one bias, whose rows each peak at 0.

    A row that is masked whole does not depend on its scores. So its query is set to 0, and it gets
    what the model gives it: usually the mean of the values, or NaN for a fill of -infinity.

    A mask replaces a score, however large, but a bias only adds to it. So a masked score gets the
    lowest bias, and a key that no query sees is set to 0, since padding may hold anything.
    """
    scale = _scale(edits)
    if all(edit.operand is None for edit in edits):
        return _call(q, k, v, None, scale)

    def edited(score: float) -> jax.Array:
        return functools.reduce(lambda x, edit: edit(x), edits, jnp.full((1,) * 4, score, "f4"))

    def by_query(x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2)

    bias = edited(0)
    best = bias.max(-1, keepdims=True)
    ignores_scores = (edited(_LARGE_SCORE / scale) == bias).all(-1, keepdims=True)
    bias -= best
    if masks := [edit.operand for edit in edits if edit.kind == "mask"]:
        seen: Any = functools.reduce(operator.and_, masks)
        bias = jnp.where(~seen & (bias <= _MAX_FILL), -jnp.inf, bias)
        k = _without_unseen(k, seen)
    bias = jnp.where(jnp.isfinite(best), jnp.maximum(bias, _LOWEST_BIAS[q.dtype.name]), 0)
    bias = jnp.broadcast_to(bias.astype(q.dtype), (*bias.shape[:2], q.shape[1], k.shape[1]))
    y = _call(jnp.where(by_query(ignores_scores), 0, q), k, v, bias, scale)
    may_be_infinite = any(edit.kind == "add" or math.isinf(edit.constant) for edit in edits)
    return jnp.where(by_query(jnp.isfinite(best)), y, jnp.nan) if may_be_infinite else y


def attend_obstacle(
    backend: Any, q: jax.Array, k: jax.Array, v: jax.Array, edits: Sequence[ScoreEdit]
) -> str | None:
    kinds = {edit.kind for edit in edits}
    if kinds - {"scale", "round", "add", "mask"} or not 0 < _scale(edits) < math.inf:
        return "cuDNN only scales the scores and adds a bias"
    highest = _MAX_FILL_BESIDE_BIAS if "add" in kinds else _MAX_FILL
    for place, edit in enumerate(edits):
        if edit.kind == "mask" and not edit.constant * _scale(edits[place:]) <= highest:
            return "a bias cannot stand for a mask whose fill is near the scores"
    if q.shape[1] == 1:
        return "a single query has too few scores to save"
    return _shape_obstacle(backend, q, k)


def _without_unseen(k: jax.Array, seen: Any) -> jax.Array:
    """Zeroes the keys that no query of their head sees. `seen` is shaped as an edit's operand."""
    (batch, heads, queries, keys), key_heads = seen.shape, min(seen.shape[1], k.shape[2])
    by_key_head = seen.reshape(batch, key_heads, heads // key_heads * queries, keys).any(2)
    return jnp.where(by_key_head.swapaxes(1, 2)[..., None], k, 0)


def _scale(edits: Sequence[ScoreEdit]) -> float:
    return math.prod(edit.constant for edit in edits if edit.kind == "scale")


def _shape_obstacle(backend: Any, q: jax.Array, k: jax.Array) -> str | None:
    if backend.platform != "gpu" or may_split() or not has_fused_attention(k):
        return "cuDNN needs one recent NVIDIA GPU, and narrow heads in half precision"
    if q.shape[2] > _MAX_BATCH:
        return "cuDNN cannot run so many heads"
    # It says so only when it is compiled.
    return "cuDNN refuses a single key" if k.shape[1] == 1 else None


def _call(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    scale: float,
    is_causal: bool = False,
) -> jax.Array:
    options: Any = {"scale": float(scale), "is_causal": is_causal, "implementation": "cudnn"}

    def from_sequence(start: int, operands: Any) -> jax.Array:
        own = jax.tree.map(lambda x: x if len(x) == 1 else x[start : start + _MAX_BATCH], operands)
        return jax.nn.dot_product_attention(*own, **options)

    @over_sequences  # JAX's own `vmap` rule for cuDNN needs every operand to be mapped.
    def call(q: jax.Array, *others: Any) -> jax.Array:
        parts = [from_sequence(start, (q, *others)) for start in range(0, len(q), _MAX_BATCH)]
        return jnp.concatenate(parts) if parts else q

    return call(q, k, v, bias)
