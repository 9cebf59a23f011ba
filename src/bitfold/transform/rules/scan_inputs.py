"""Computes a scan's large inputs inside it, a step at a time, from the small arrays that make them.

A state-space model is often written with `exp(dt * A)` and `dt * B * u` for all tokens before its
loop. Writing those out takes longer than all its matmuls, while one step's share stays in cache.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from bitfold import meshes
from bitfold._compat.jaxprs import Equation, Var, is_literal, literal_value, type_of
from bitfold._compat.tracers import varying_axes
from bitfold.ops.backends.dispatch import current

_MIN_STEP_ELEMENTS, _MIN_ELEMENTS = 2**10, 2**16


@dataclasses.dataclass(eq=False)
class _Recipe:
    """How to compute one step of an input, with a size of 1 along each value's axis of time."""

    eqns: dict[Equation, int]  # In the program's order, with the axis of time of the result.
    sliced: dict[Var, int]  # The small operands, likewise.
    constants: dict[Var, Any]

    def __call__(self, slices: Sequence[jax.Array]) -> jax.Array:
        pairs = zip(self.sliced.items(), slices, strict=True)
        values = self.constants | {var: jnp.expand_dims(x, axis) for (var, axis), x in pairs}
        for eqn, axis in self.eqns.items():
            operands = [literal_value(v) if is_literal(v) else values[v] for v in eqn.inputs]
            if eqn.op == "broadcast":
                shape = [1 if dim == axis else n for dim, n in enumerate(eqn.options["shape"])]
                result = lax.broadcast_in_dim(operands[0], shape, eqn.options["places"])
            else:
                (result,) = eqn.bind(*operands)
            values[eqn.outputs[0]] = result
        return result[0]


def stepwise_inputs(
    scan: Equation,
    eqns: Sequence[Equation],
    values: Mapping[Var, Any],
    readers: Mapping[Var, Sequence[Equation | None]],
) -> dict[int, Partial]:
    """Returns operands by their places. Sliced and then called, each gives one step's input."""
    first = scan.options["constants"] + scan.options["carries"]
    scanned = enumerate(scan.inputs[first:], first)
    found = {place: r for place, var in scanned if (r := _find_recipe(var, eqns, values))}
    moved = {eqn for recipe in found.values() for eqn in recipe.eqns}
    if not all({scan, *moved}.issuperset(readers[eqn.outputs[0]]) for eqn in moved):
        return {}  # A value that is needed whole would be computed twice.
    return {
        place: Partial(r, [jnp.moveaxis(values[var], axis, 0) for var, axis in r.sliced.items()])
        for place, r in found.items()
    }


def _find_recipe(root: Var, eqns: Sequence[Equation], values: Mapping[Var, Any]) -> _Recipe | None:
    """Follows `root` back through all the values that are as large as it is."""
    whole = type_of(root)
    if whole.size < max(_MIN_ELEMENTS, _MIN_STEP_ELEMENTS * whole.shape[0]) or is_literal(root):
        return None
    if current().library != "cpu" or meshes.sharding_of(whole) or varying_axes(whole):
        return None
    axes: dict[Var, int | None] = {root: 0}
    steps: list[tuple[Equation, int]] = []
    for eqn in reversed(eqns):
        var = eqn.outputs[0] if len(eqn.outputs) == 1 else None
        if (axis := axes.get(var)) is None or type_of(var).size < whole.size:
            continue
        if (own := _time_axes(eqn, axis)) is None:
            return None
        pairs = (pair for pair in zip(eqn.inputs, own, strict=True) if not is_literal(pair[0]))
        if any(axes.setdefault(operand, each) != each for operand, each in pairs):
            return None
        steps.append((eqn, axis))
        del axes[var]
    if not all(isinstance(values.get(v), jax.Array) and type_of(v).size < whole.size for v in axes):
        return None
    sliced = {var: axis for var, axis in axes.items() if axis is not None}
    return _Recipe(dict(reversed(steps)), sliced, {v: values[v] for v in axes if v not in sliced})


def _time_axes(eqn: Equation, axis: int) -> list[int | None] | None:
    """Returns the axis of each operand that gives the result's, or None if steps are mixed."""
    shapes = [type_of(var).shape for var in eqn.inputs]
    if eqn.op == "dot":
        (summed, _), batches = eqn.options["numbers"]
        if summed:
            return None
        pairs = zip(shapes, batches, strict=True)
        left, right = ([dim for dim in range(len(s)) if dim not in batch] for s, batch in pairs)
        sources = [*zip(*batches, strict=True), *((d, None) for d in left)]
        return list([*sources, *((None, d) for d in right)][axis])
    if eqn.op == "transpose":
        return [eqn.options["order"][axis]]
    if eqn.op == "broadcast":
        dims = [{place: dim for dim, place in enumerate(eqn.options["places"])}.get(axis)]
    elif eqn.in_numpy:
        dims = [axis if shape else None for shape in shapes]
    else:
        return None
    return [None if d is None or s[d] == 1 else d for s, d in zip(shapes, dims, strict=True)]
