"""`cross_entropy`, for each position or for all together."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import may_split
from bitfold._compat.tracers import all_varying_axes, vary_over
from bitfold.errors import InputError
from bitfold.formats.qarray import QArray, widen
from bitfold.ops.chunking import Blocks
from bitfold.ops.lookup import checked_ids
from bitfold.ops.losses import Logits, check_smoothing, summarize

# Positions in a block. Each block reads the table twice, and adds to all of its gradient.
_MIN_POSITIONS, _MAX_POSITIONS = 128, 512
_TOKENS_AT_ONCE = 1024  # Vocabulary entries per block, so that its logits stay in the cache.


def cross_entropy(
    x: jax.Array,
    table: jax.Array | QArray,
    ids: jax.Array,
    soft_cap: float | None = None,
    smoothing: float = 0.0,
    *,
    reduction: Literal["sum", "mean"] | None = None,
) -> jax.Array:
    """Returns each position's float32 loss for the logits `x @ table.T`, without holding them.

    Args:
        x: `[..., M]`.
        table: `[V, M]`, in float or packed along axis 1. It may be sharded.
        ids: `[...]`. An id outside the vocabulary has an all-zero one-hot target, as in Optax: its
            loss is 0 without smoothing, and `reduction` always leaves it out.
        soft_cap: Logits become `soft_cap * tanh(logits / soft_cap)`.
        smoothing: This share of the target is spread over all `V` classes, as in Optax.
        reduction: Gives the "sum" or the "mean" over the positions that have a target, or 0 if none
            has. With its gradients, that takes three float32 matmuls instead of four, on one
            device or inside `shard_map`.
    """
    logits, ids = Logits(x, table, soft_cap=soft_cap).checked(), checked_ids(ids)
    check_smoothing(smoothing)
    if ids.shape != logits.x.shape[:-1]:
        raise InputError(f"ids must have the shape {logits.x.shape[:-1]}, not {ids.shape}.")
    if reduction is None:
        return _by_position(logits, ids, float(smoothing))
    if reduction not in ("sum", "mean"):
        raise InputError(f'reduction is {reduction!r}. Give "sum", "mean" or None.')
    return _reduced(logits, ids, float(smoothing), reduction)


@jax.jit(static_argnums=2)
def _by_position(logits: Logits, ids: jax.Array, smoothing: float) -> jax.Array:
    (summary,) = summarize([logits], ids)
    return summary.cross_entropy(1 - smoothing, smoothing / logits.vocabulary, logits.vocabulary)


@jax.jit(static_argnums=(2, 3))
def _reduced(logits: Logits, ids: jax.Array, smoothing: float, reduction: str) -> jax.Array:
    def reduce(logits: Logits, ids: jax.Array) -> jax.Array:
        x, ids = logits.x.reshape(-1, logits.x.shape[-1]), ids.ravel()
        weights = ((ids >= 0) & (ids < logits.vocabulary)).astype(jnp.float32)
        ids = ids.astype(jnp.int32)
        weights /= jnp.maximum(weights.sum(), 1) if reduction == "mean" else 1
        operands = dataclasses.replace(logits, x=x), ids, weights
        # A packed table has no gradient, so it takes three matmuls as it is. Several devices would
        # exchange the table's gradient after every block of positions.
        if logits.is_packed or len(x) == 0 or may_split():
            return _total(*operands, smoothing)
        varying = all_varying_axes(operands)
        alike, ids, weights = jax.tree.map(lambda array: vary_over(array, varying), operands)
        # In float16, the gradients would underflow before a loss scale could reach them.
        wide = widen(alike)
        return _total_in_one_pass(wide, ids, weights, smoothing)

    return meshes.automatically(reduce, PartitionSpec(), logits, ids)


def _total(logits: Logits, ids: jax.Array, weights: jax.Array, smoothing: float) -> jax.Array:
    return (_by_position(logits, ids, smoothing) * weights).sum()


def _total_forward(logits: Logits, *others: Any) -> tuple[jax.Array, Logits]:
    """Computes the gradients while each block's logits exist. The backward pass scales them."""
    total, of_x, of_table = _total_and_gradients(logits, *others)
    return total, dataclasses.replace(logits, x=of_x, table=of_table)


def _total_backward(_: float, gradients: Logits, factor: jax.Array) -> tuple[Logits, None, None]:
    return jax.tree.map(lambda each: each * factor, gradients), None, None


_total_in_one_pass = jax.custom_vjp(_total, nondiff_argnums=(3,))
_total_in_one_pass.defvjp(_total_forward, _total_backward)


def _total_and_gradients(
    logits: Logits, ids: jax.Array, weights: jax.Array, smoothing: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    size = min(max(len(ids) // 16, _MIN_POSITIONS), _MAX_POSITIONS)
    rows, tokens = Blocks.of(len(ids), size), Blocks.of(logits.vocabulary, _TOKENS_AT_ONCE)
    inputs = [rows.in_runs(array, 0) for array in (logits.x, ids, weights)]
    table = tokens.in_runs(jnp.asarray(logits.table), 0)

    def add_rows(block: jax.Array, sums: Any) -> Any:
        total, of_x, of_table = sums
        x, ids, weights = (rows.take(block, array, 0) for array in inputs)
        weights *= rows.indices(block)[1]
        own = dataclasses.replace(logits, x=x)
        loss, of_rows, of_table = _of_rows(own, table, tokens, ids, weights, smoothing, of_table)
        return total + loss, rows.add(block, of_x, of_rows, 0), of_table

    zeros = jnp.zeros_like(weights, shape=()), jnp.zeros_like(inputs[0]), jnp.zeros_like(table)
    total, of_x, of_table = lax.fori_loop(0, rows.number, add_rows, zeros)
    return total, of_x.reshape(logits.x.shape), of_table.reshape(logits.table.shape)


def _of_rows(
    logits: Logits,
    table: jax.Array,
    tokens: Blocks,
    ids: jax.Array,
    weights: jax.Array,
    smoothing: float,
    of_table: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns some rows' weighted loss and their gradient, and adds to the table's gradient."""
    x, blocks = logits.x, jnp.arange(tokens.number, dtype=jnp.int32)

    def target_of(numbers: jax.Array) -> jax.Array:
        on_target = jnp.where(ids[:, None] == numbers[None], jnp.float32(1 - smoothing), 0)
        return on_target + smoothing / logits.vocabulary

    def forward(block: jax.Array) -> Any:
        raw = x @ tokens.take(block, table, 0).T
        capped, (numbers, is_new) = logits.capped(raw), tokens.indices(block)
        where = None if is_new is True else is_new[None]
        score = (target_of(numbers) * capped).sum(1, where=where)
        return raw, jax.nn.logsumexp(capped, 1, where=where), score

    raws, normalizers, scores = lax.map(forward, blocks)
    normalizer = jax.nn.logsumexp(normalizers, 0)
    losses = normalizer - scores.sum(0)

    def backward(block: jax.Array, sums: Any) -> Any:
        numbers, is_new = tokens.indices(block)
        capped, through_cap = jax.vjp(logits.capped, raws[block])
        target = target_of(numbers)
        errors = (jnp.exp(capped - normalizer[:, None]) - target) * jnp.reshape(is_new, (1, -1))
        (slopes,) = through_cap(weights[:, None] * errors)
        of_x = sums[0] + slopes @ tokens.take(block, table, 0)
        return of_x, tokens.add(block, sums[1], slopes.T @ x, 0)

    gradients = lax.fori_loop(0, tokens.number, backward, (jnp.zeros_like(x), of_table))
    return (weights * losses).sum(), *gradients
