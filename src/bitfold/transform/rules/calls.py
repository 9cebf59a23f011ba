"""Rules for equations that run an inner program once: jit, remat and custom derivatives.

Each replays the inner program inside the same construct, rebuilt with JAX's public functions.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bitfold._compat.jaxprs import Equation, Program, type_of
from bitfold.transform.hooks.hooked import Hooked, Packed
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.views.uses import Use
from bitfold.transform.views.view import Value, View, stored_axes
from bitfold.transform.views.weights import Leaf, Weights, conform

Replay = Callable[[Weights, Program, Sequence[Value]], list[Value]]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Unchanged:
    """Stands for a result that is one of the operands, so that the weight need not be returned."""

    operand: int


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Record:
    """Returns uses from a `jax.jit` as static data, so that a cache hit returns them too."""

    uses: tuple[tuple[int, Use], ...]
    fusions: tuple[str, ...]


def mark_unchanged(results: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
    views = [(place, view) for place, view in enumerate(operands) if isinstance(view, View)]

    def mark(result: Value) -> Value:
        if isinstance(result, View):
            for place, view in views:
                if view.source == result.source and view.same_as(result):
                    return Unchanged(place)
        return result

    return [mark(result) for result in results]


def restore_unchanged(results: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
    return [operands[r.operand] if isinstance(r, Unchanged) else r for r in results]


def jit(
    replay: Replay, weights: Weights, eqn: Equation, *operands: Value, body: Program
) -> list[Value]:
    # Layers that share a jitted block differ only in which weights, or which matrix of a stack,
    # they pass. With that taken out of the views' structure, the block is lowered only once.
    own = weights.leaves_of(operands)
    sources = list(own)
    places = {source: place for place, source in enumerate(sources)}

    def generalize(view: View) -> View:
        if isinstance(leaf := weights.leaves[view.source], Packed):
            spanned = stored_axes(piece for dim in view.dims for piece in dim)
            for axis in range(len(leaf.stack)):
                if leaf.shape[axis] > 1 and axis not in spanned:
                    view = view.trace_start(axis)
        return view.replace(source=places[view.source])

    results, record = _block(replay, body, list(own.values()), _map_views(generalize, operands))
    weights.uses += [(sources[place], use) for place, use in record.uses]
    weights.fusions += record.fusions
    results = _map_views(lambda view: view.replace(source=sources[view.source]), results)
    return restore_unchanged(results, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _block(
    replay: Replay, body: Program, leaves: Sequence[Leaf], operands: Sequence[Value]
) -> tuple[list[Value], _Record]:
    weights = Weights(dict(enumerate(leaves)))
    results = mark_unchanged(replay(weights, body, operands), operands)
    return results, _Record(tuple(weights.uses), tuple(weights.fusions))


def remat(
    replay: Replay, weights: Weights, eqn: Equation, *operands: Value, body: Program, **options: Any
) -> list[Value]:
    def run() -> list[Value]:
        return mark_unchanged(replay(weights, body, operands), operands)

    return restore_unchanged(jax.checkpoint(run, **options)(), operands)


def custom_derivative(
    replay: Replay, weights: Weights, eqn: Equation, *operands: Value, body: Program
) -> list[Value]:
    """Computes the value with kernels, and derivatives by the author's rule on float weights."""
    if eqn.function == "kernel_with_definition":  # In ops/backends/dispatch.py.
        # That kernel reads only floats. Differentiating it gives the equations of its definition.
        trace = jax.make_jaxpr(lambda *arrays: jax.vjp(eqn.bind, *arrays)[0])
        return replay(weights, Program(trace(*map(type_of, eqn.inputs))).pruned(), operands)

    @jax.custom_jvp
    def call(leaves: dict[int, Leaf], operands: Sequence[Value]) -> list[Value]:
        inner = Weights(leaves)
        results = mark_unchanged(replay(inner, body, operands), operands)
        arrays = [
            inner.as_array(result, var, eqn.name)
            for result, var in zip(results, body.outputs, strict=True)
        ]
        weights.uses += inner.uses
        weights.fusions += inner.fusions
        return arrays

    def derivative(primals: Any, tangents: Any) -> Any:
        def original(own: Weights, values: Sequence[Value]) -> list[jax.Array]:
            arrays = [
                conform(own.read(v), var) if isinstance(v, View) else v
                for v, var in zip(values, eqn.inputs, strict=True)
            ]
            return eqn.bind(*arrays)

        results, (_, changes) = call(*primals), jvp_of(original, primals, tangents, _learns)
        pairs = zip(results, changes, strict=True)
        return results, [r if isinstance(r, Unchanged) else change for r, change in pairs]

    call.defjvp(derivative, symbolic_zeros=True)
    return restore_unchanged(call(weights.leaves_of(operands), operands), operands)


def jvp_of(
    function: Callable[[Weights, Sequence[Value]], Any],
    primals: Any,
    tangents: Any,
    learns: Callable[[Leaf], bool],
) -> Any:
    """As `jax.jvp` at `(leaves, operands)`, by the operands and by the leaves that learn."""
    leaves, operands = primals
    # An author's rule may refuse tangents for what it closed over, so pass only real ones.
    learning = {source: leaf for source, leaf in leaves.items() if learns(leaf)}
    structure: Any
    inputs, structure = jax.tree.flatten((learning, operands))
    changes = structure.flatten_up_to(({s: tangents[0][s] for s in learning}, tangents[1]))
    moving = {
        place: change
        for place, change in enumerate(changes)
        if not isinstance(change, jax.custom_derivatives.SymbolicZero)
    }

    def run(moved: dict[int, jax.Array]) -> Any:
        own, values = structure.unflatten([moved.get(p, x) for p, x in enumerate(inputs)])
        return function(Weights(leaves | own), values)

    return jax.jvp(run, ({place: inputs[place] for place in moving},), (moving,))


def _learns(leaf: Leaf) -> bool:
    return isinstance(leaf, Hooked) and not isinstance(leaf, Observed)


def _map_views(change: Callable[[View], View], values: Sequence[Value]) -> list[Value]:
    return [change(value) if isinstance(value, View) else value for value in values]
