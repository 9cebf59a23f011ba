"""Rules for matrix products with a weight."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold._compat.jaxprs import Equation, type_of
from bitfold.transform.views.view import PICKS, Unsupported, Value, View, stored_axes
from bitfold.transform.views.weights import Weights, conform


class Factor(NamedTuple):
    """The role of each dimension of one operand of a dot."""

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]


class Joined(NamedTuple):
    """Weights that are concatenated only to be multiplied. Their products are joined instead."""

    views: tuple[View, ...]


def factor(eqn: Equation, side: int) -> Factor:
    summed, batch = (tuple(pair[side]) for pair in eqn.options["numbers"])
    dims = range(type_of(eqn.inputs[side]).ndim)
    return Factor(batch, summed, tuple(dim for dim in dims if dim not in batch + summed))


def weight_side(operands: Sequence[Value]) -> int:
    """Which operand of a dot is the weight: the view, or the larger of two."""

    def claim(side: int) -> tuple[bool, int]:
        view = operands[side]
        if not isinstance(view, View):
            return False, 0
        return not view.picked_axes, math.prod(view.shape)

    return max((1, 0), key=claim)


def dot(weights: Weights, x: Value, dots: Sequence[tuple[Equation, int, View]]) -> list[jax.Array]:
    """Runs dots, each given with the side and view of its weight, that treat `x` alike."""
    eqns, sides, views = zip(*dots, strict=True)

    def run(weights: Weights, x: Value, views: Sequence[View]) -> list[jax.Array]:
        sums = _multiply(weights, x, list(zip(eqns, sides, views, strict=True)))
        return list(map(_as_result, sums, eqns, sides))

    return weights.compute([eqn.outputs[0] for eqn in eqns], run, x, views)


def sums_picks(eqn: Equation, side: int, view: View) -> bool:
    """Whether a dot sums over gathered matrices, such as the experts that a token was sent to."""
    return any(piece.axis == PICKS for dim in factor(eqn, side).summed for piece in view.dims[dim])


def dot_over_picks(weights: Weights, x: Value, eqn: Equation, side: int, view: View) -> jax.Array:
    """Multiplies by each gathered matrix alone, and then adds the results."""
    ours, theirs = factor(eqn, 1 - side), factor(eqn, side)
    is_pick = [any(piece.axis == PICKS for piece in view.dims[dim]) for dim in theirs.summed]

    def regrouped(roles: Factor) -> Factor:
        picks = tuple(itertools.compress(roles.summed, is_pick))
        return Factor(
            roles.batch + picks, tuple(d for d in roles.summed if d not in picks), roles.free
        )

    def run(weights: Weights, x: Value, view: View) -> list[jax.Array]:
        batch, summed, free = regrouped(ours)
        rows = merge(activation(weights, eqn, x, 1 - side), batch, free, summed)
        (y,) = weights.multiply("matmul", rows, [view.group(*regrouped(theirs))])
        entries = math.prod(view.shape[dim] for dim in theirs.batch)
        return [_as_result(y.reshape(entries, -1, *y.shape[1:]).sum(1), eqn, side)]

    return weights.compute(eqn.outputs, run, x, view)[0]


def joined_dot(weights: Weights, x: Value, eqn: Equation, side: int, joined: Joined) -> jax.Array:
    def run(weights: Weights, x: Value, joined: Joined) -> list[jax.Array]:
        sums = _multiply(weights, x, [(eqn, side, view) for view in joined.views])
        sums = [y.astype(type_of(eqn.outputs[0]).dtype) for y in sums]
        return [_as_result(jnp.concatenate(sums, axis=2), eqn, side)]

    return weights.compute(eqn.outputs, run, x, joined)[0]


def can_join(eqn: Equation, side: int, dim: int) -> bool:
    """Whether `joined_dot` can serve a dot whose operand `side` is concatenated along `dim`."""
    return eqn.op == "dot" and factor(eqn, side).free[:1] == (dim,) and not _obstacle(eqn)


def _multiply(
    weights: Weights, x: Value, dots: Sequence[tuple[Equation, int, View]]
) -> list[jax.Array]:
    first, side, _ = dots[0]
    ours = factor(first, 1 - side)
    x = merge(activation(weights, first, x, 1 - side), ours.batch, ours.free, ours.summed)
    views = [view.group(*factor(eqn, side)) for eqn, side, view in dots]
    keeps_type = all(type_of(eqn.outputs[0]).dtype == x.dtype for eqn, _, _ in dots)
    return weights.multiply("matmul", x, views, x.dtype if keeps_type else np.float32)


def _as_result(y: jax.Array, eqn: Equation, side: int) -> jax.Array:
    (output,) = eqn.outputs
    return conform((y.swapaxes(1, 2) if side == 0 else y).reshape(type_of(output).shape), output)


def ragged_dot(
    weights: Weights,
    eqn: Equation,
    x: Value,
    view: Value,
    sizes: jax.Array,
    *,
    numbers: lax.RaggedDotDimensionNumbers,
    offset: Any,
) -> list[jax.Array]:
    (x_summed, summed), (x_batch, _) = numbers.dot_dimension_numbers
    groups = tuple(numbers.rhs_group_dimensions)
    if not isinstance(view, View) or view.in_range is not None or offset is not None:
        raise Unsupported
    free = [dim for dim in range(len(view.dims)) if dim not in (*groups, *summed)]
    view, rows = view.group(groups, summed, free), tuple(numbers.lhs_ragged_dimensions)
    is_plain = not x_batch and groups and len(x.shape) == len(x_summed) + 1 and sizes.ndim == 1
    if not is_plain or len(stored_axes(view.dims[2])) < len(view.dims[2]):
        raise Unsupported("used by a ragged_dot that is not rows by a stack of matrices")
    x = merge(activation(weights, eqn, x, 0), rows, x_summed)
    y = weights.multiply_ragged(x, view, sizes.astype(np.int32))
    return [conform(y.reshape(type_of(eqn.outputs[0]).shape), eqn.outputs[0])]


def activation(weights: Weights, eqn: Equation, x: Value, side: int) -> jax.Array:
    """The operand that is not the weight, in a dtype that the kernels take."""
    if obstacle := _obstacle(eqn):
        raise Unsupported(obstacle)
    x = jnp.asarray(weights.as_array(x, eqn.inputs[side], eqn.name, "multiplied by another weight"))
    return x if x.dtype in (jnp.bfloat16, jnp.float16) else x.astype(np.float32)


def _obstacle(eqn: Equation) -> str | None:
    dtype = type_of(eqn.outputs[0]).dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        return f"used in a product of type {dtype}"
    if any(0 in type_of(var).shape for var in (*eqn.inputs, *eqn.outputs)):
        return "multiplied by an empty array"
    return None


def merge(x: jax.Array, *groups: Iterable[int]) -> jax.Array:
    """Makes one axis of each group of axes, as `View.group` does."""
    axes = [list(group) for group in groups]
    shape = [math.prod(x.shape[axis] for axis in group) for group in axes]
    return x.transpose([axis for group in axes for axis in group]).reshape(shape)
