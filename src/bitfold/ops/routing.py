"""Routes tokens to experts, and groups their rows by expert for `ragged_dot`, with no sort."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import partitioned
from bitfold.formats.qarray import widen
from bitfold.ops.backends import cpu, native
from bitfold.ops.backends.dispatch import Op, cpu_kernel, cuda_kernel, current, with_definition


class Routes(NamedTuple):
    """A pick is one of a token's chosen experts. Grouped by expert, each pick has a place."""

    ids: jax.Array  # [tokens, chosen]: the experts, best first.
    weights: jax.Array  # [tokens, chosen]
    places: jax.Array  # [tokens, chosen]
    token_at: jax.Array  # [places]
    expert_at: jax.Array  # [places]
    sizes: jax.Array  # [experts]: each one's number of places.


def route(
    x: jax.Array, w: jax.Array, bias: jax.Array | None, chosen: int, normalized: bool
) -> Routes:
    """Sends each row of `x` to the `chosen` experts with the largest logits `x @ w + bias`.

    The weights are the softmax of all logits, or if `normalized` that of the chosen ones.
    """
    operands = widen((x, w, bias))
    return _run(ROUTE, (chosen, normalized), *operands)


def sum_rows(x: jax.Array, indices: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Returns `[sums, width]`: for `indices` `[sums, terms]`, the weighted sums of rows of `x`."""
    return _run(SUM_ROWS, (), x.astype(jnp.float32), indices, weights)


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """As `x[indices]`, which XLA copies on a CPU one element at a time."""
    return sum_rows(x, indices[:, None])


def _route(chosen: int, normalized: bool, x: jax.Array, w: jax.Array, bias: Any) -> Routes:
    logits = x @ w if bias is None else x @ w + bias[None]
    experts = jnp.arange(w.shape[1], dtype=jnp.int32)
    # NaN counts as the largest, so that it reaches the weights. Of equals, the first wins.
    keys = jnp.nan_to_num(logits, nan=jnp.inf)
    # One at a time, since XLA may round each copy of the logits differently. Ranks from comparing
    # two copies could then repeat.
    picked, is_met = [], jnp.zeros(keys.shape, bool)
    for _ in range(chosen):
        picked.append(jax.lax.argmax(jnp.where(is_met, -jnp.inf, keys), 1, jnp.int32))
        is_met |= picked[-1][:, None] == experts[None]
    ids = jnp.stack(picked, axis=1)
    if normalized:
        weights = jax.nn.softmax(jnp.take_along_axis(logits, ids, 1))
    else:
        weights = jnp.take_along_axis(jax.nn.softmax(logits), ids, 1)

    meets = is_met.astype(jnp.int32)
    sizes = meets.sum(0, dtype=jnp.int32)
    every_place = (jnp.cumsum(sizes) - sizes)[None] + jnp.cumsum(meets, 0) - meets
    places = jnp.take_along_axis(every_place, ids, 1)
    picks = jnp.arange(places.size, dtype=jnp.int32)
    at = picks.at[places.ravel()].set(picks, unique_indices=True)
    return Routes(ids, weights, places, at // chosen, ids.ravel()[at], sizes)


def _sum_rows(x: jax.Array, indices: jax.Array, weights: jax.Array | None) -> jax.Array:
    rows = x.at[indices].get(mode="clip", wrap_negative_indices=False)
    return (rows if weights is None else rows * weights[..., None]).sum(1)


def _route_on_cpu(instruction_set: str, chosen: int, normalized: bool, *operands: Any) -> Routes:
    types = jax.eval_shape(functools.partial(_route, chosen, normalized), *operands)
    arrays, flag = jax.tree.leaves(operands), np.bool_(normalized)
    return Routes(*cpu.call("route", instruction_set, types, *arrays, normalized=flag))


def _route_on_cuda(chosen: int, normalized: bool, x: jax.Array, w: jax.Array, bias: Any) -> Routes:
    """Grouping is a call of its own, so that XLA drops it if only the choice is used."""
    types = jax.eval_shape(functools.partial(_route, chosen, normalized), x, w, bias)
    logits = jnp.matmul(x, w, precision="highest")
    operands, flag = jax.tree.leaves((logits, bias)), np.bool_(normalized)
    ids, weights = native.call("bitfold_choose_experts_cuda", types[:2], *operands, normalized=flag)
    return Routes(ids, weights, *native.call("bitfold_group_picks_cuda", types[2:], ids))


def _sum_rows_on_cpu(instruction_set: str, *operands: Any) -> jax.Array:
    shape = len(operands[1]), operands[0].shape[1]
    return cpu.call("sum_rows", instruction_set, [shape], *jax.tree.leaves(operands))[0]


ROUTE = Op(cpu_kernel(_route_on_cpu), cuda_kernel(_route_on_cuda), reference=_route)
# On a GPU, XLA makes one launch of the definition and of what is done to its result.
SUM_ROWS = Op(cpu_kernel(_sum_rows_on_cpu), reference=_sum_rows)


def _run(op: Op, options: tuple[Any, ...], *operands: Any) -> Any:
    run = functools.partial(op.reference, *options)
    if op.kernel(backend := current(), *options, *operands):
        kernel = functools.partial(_on_each_device, functools.partial(op, backend, *options))
        run = with_definition(jax.custom_batching.sequential_vmap(kernel), run)
    return meshes.automatically(run, PartitionSpec(), *operands)


def _on_each_device(run: Callable[..., Any], *operands: Any) -> Any:
    """Gives every device all the rows, as a ragged product needs."""

    def labels() -> Any:
        return jax.tree.map(lambda _: PartitionSpec(), (operands, jax.eval_shape(run, *operands)))

    return partitioned(run, operands, labels)
