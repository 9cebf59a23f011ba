"""Attention with a model's own steps on its scores, for the replay to use. It has no derivative."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat.tracers import rounding
from bitfold.ops.attention import ATTENTION, on_shards
from bitfold.ops.backends import cudnn, reference
from bitfold.ops.backends.dispatch import Backend, Op, cuda_kernel, current
from bitfold.ops.backends.reference import AttentionOperands, AttentionOptions
from bitfold.ops.batching import batch_all, mapped, merge_leading
from bitfold.ops.scores import ScoreEdit

_EDITED = AttentionOptions(empty=math.nan)


def _whole(q: Any, k: Any, v: Any, edits: Any) -> AttentionOperands:
    all_keys = jnp.broadcast_to(np.array([0, k.shape[1]], np.int32), (*q.shape[:2], 2))
    return AttentionOperands(q, k, v, all_keys, edits=edits)


def _rounded_reference(q: jax.Array, *others: Any) -> jax.Array:
    return reference.attention(_EDITED, _whole(q, *others)).astype(q.dtype)


HALF_ATTENTION = Op(cuda_kernel(cudnn.attend, cudnn.attend_obstacle), reference=_rounded_reference)


def operand_dtype(
    queries: int, keys: int, head_size: int, dtype: Any, edits: Sequence[ScoreEdit]
) -> Any:
    """Returns the dtype in which a kernel takes a model's attention in `dtype`, or None.

    Only the kinds and constants of the `edits` matter.
    """
    q, k = (jax.ShapeDtypeStruct((1, count, 1, head_size), dtype) for count in (queries, keys))
    if HALF_ATTENTION.kernel(backend := current(), q, k, k, edits):
        return dtype
    x: Any = q.update(dtype=jnp.float32)
    return x.dtype if ATTENTION.kernel(backend, _EDITED, AttentionOperands(x, x, x, x)) else None


def attend(q: jax.Array, k: jax.Array, v: jax.Array, edits: Sequence[ScoreEdit]) -> jax.Array:
    """As `attention` with a scale of 1 and these edits. A row of only -infinity gives NaN.

    `q`, `k`, `v` and the result have one dtype. The operands of edits are float32 or boolean.
    """
    run = _in_float32 if q.dtype == jnp.float32 else _in_half
    return run(current(), q, k, v, tuple(edits))


@jax.jit(static_argnums=0)
def _in_half(backend: Backend, *operands: Any) -> jax.Array:
    return HALF_ATTENTION(backend, *operands)


@jax.jit(static_argnums=0)
def _in_float32(backend: Backend, *operands: Any) -> jax.Array:
    options = _EDITED._replace(rounds=rounding.value)

    def in_steps(*operands: Any) -> jax.Array:
        return ATTENTION(backend._replace(library=None), options, _whole(*operands))

    if not ATTENTION.kernel(backend, options, _whole(*operands)):
        return in_steps(*operands)
    call = jax.custom_batching.custom_vmap(lambda *own: on_shards(backend, options, _whole(*own)))

    @call.def_vmap
    def _(size: int, batched: Any, *operands: Any) -> tuple[jax.Array, bool]:
        (queries, heads, width), key_heads = operands[0].shape[-3:], operands[1].shape[-2]
        # The kernel would need a copy of shared keys or values for each element of the batch.
        if size == 0 or (not all(batched[1:3]) and queries * heads < 2 * key_heads * width):
            return mapped(in_steps, batched)(*operands), True
        qkv = batch_all(size, operands[:3], tuple(batched[:3]))

        def joined(operand: jax.Array, has: bool) -> jax.Array:
            if not has and len(operand) == 1:
                return operand
            return merge_leading(jnp.broadcast_to(operand, qkv[0].shape[:2] + operand.shape[-3:]))

        edits = jax.tree.map(joined, operands[3], batched[3])
        return call(*map(merge_leading, qkv), edits).reshape(qkv[0].shape), True

    return call(*operands)
