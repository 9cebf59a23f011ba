"""Rules for loops and branches.

A weight that a loop carries, or that every branch returns, must stay a view if it comes back
unchanged: Flax NNX threads all parameters through control flow. Whether it does shows only once
the body is replayed, so each rule assumes so, and starts again if a result proves otherwise.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.tree_util import Partial

from bitfold._compat.jaxprs import Equation, Program, Var, type_of
from bitfold.transform.rules.calls import Replay, Unchanged, mark_unchanged, restore_unchanged
from bitfold.transform.views.view import Unsupported, Value, View
from bitfold.transform.views.weights import Weights


class _Changed(Exception):
    """The results at these places cannot stay views."""

    def __init__(self, places: set[int]) -> None:
        self.places = places


def _retrying(rule: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
    """Calls a rule again, with more places in `changed`, until it raises `_Changed` no more."""

    @functools.wraps(rule)
    def run(
        replay: Replay, weights: Weights, eqn: Equation, *operands: Value, **options: Any
    ) -> Any:
        changed: set[int] = set()
        uses, fusions = len(weights.uses), len(weights.fusions)
        while True:
            try:
                return rule(replay, weights, eqn, operands, changed, **options)
            except _Changed as error:
                changed |= error.places
                del weights.uses[uses:], weights.fusions[fusions:]

    return run


class _Carry:
    """A loop's state. Its views stay outside the loop, and None holds their places inside."""

    def __init__(
        self, weights: Weights, eqn: Equation, values: Sequence[Value], changed: set[int]
    ) -> None:
        self._weights, self._name = weights, eqn.name
        self._outside = {
            place: value
            for place, value in enumerate(values)
            if isinstance(value, View) and place not in changed
        }
        self._inside = dict(zip(self._outside, _in_loop(list(self._outside.values())), strict=True))
        self.initial = self._arrays(values, eqn.outputs)

    def enter(self, state: Sequence[Any]) -> list[Value]:
        return _fill(state, self._inside)

    def advance(self, results: Sequence[Value], variables: Sequence[Var]) -> list[Any]:
        if places := {p for p, view in self._inside.items() if not view.same_as(results[p])}:
            raise _Changed(places)
        return self._arrays(results, variables)

    def leave(self, state: Sequence[Any]) -> list[Value]:
        return _fill(state, self._outside)

    def _arrays(self, values: Sequence[Value], variables: Sequence[Var]) -> list[Any]:
        reason = f"changed by a {self._name} loop"
        return [
            None if place in self._outside else self._weights.as_array(v, var, self._name, reason)
            for place, (v, var) in enumerate(zip(values, variables, strict=False))
        ]


@_retrying
def scan(
    replay: Replay,
    weights: Weights,
    eqn: Equation,
    operands: Sequence[Value],
    changed: set[int],
    *,
    body: Program,
    constants: int,
    carries: int,
    length: int,
    **options: Any,
) -> list[Value]:
    """Scans over the layer number, since slicing a stack of weights would copy each layer."""
    if length == 0:
        raise Unsupported("used by a scan of no steps")
    fixed = _in_loop(operands[:constants])
    carry = _Carry(weights, eqn, operands[constants : constants + carries], changed)
    scanned = operands[constants + carries :]
    stacks = {place: v for place, v in enumerate(_in_loop(scanned)) if isinstance(v, View)}
    unchanged: dict[int, Value] = {}

    def iterate(state: Sequence[Any], inputs: tuple[Any, Sequence[Any]]) -> tuple[Any, Any]:
        layer, arrays = inputs
        arrays = [x() if isinstance(x, Partial) else x for x in arrays]  # See scan_inputs.py.
        slices = _fill(arrays, {place: view.select(0, layer) for place, view in stacks.items()})
        results = replay(weights, body, [*fixed, *carry.enter(state), *slices])
        state = carry.advance(results[:carries], body.outputs)
        stacked = []
        marked = zip(mark_unchanged(results[carries:], slices), body.outputs[carries:], strict=True)
        for place, (result, var) in enumerate(marked):
            if isinstance(result, Unchanged):
                unchanged[place], result = scanned[result.operand], None
            stacked.append(weights.as_array(result, var, eqn.name))
        return state, stacked

    layers = lax.iota(np.int32, length) if stacks else None
    arrays = _fill(scanned, dict.fromkeys(stacks))
    state, stacked = lax.scan(iterate, carry.initial, (layers, arrays), length, **options)
    return [*carry.leave(state), *_fill(stacked, unchanged)]


@_retrying
def while_loop(
    replay: Replay,
    weights: Weights,
    eqn: Equation,
    operands: Sequence[Value],
    changed: set[int],
    *,
    test: Program,
    body: Program,
    test_constants: int,
    body_constants: int,
) -> list[Value]:
    constants = test_constants + body_constants
    fixed = _in_loop(operands[:constants])
    carry = _Carry(weights, eqn, operands[constants:], changed)
    # Under `vmap` the test is a vector, and elements that are done must keep their state.
    is_batched = bool(type_of(test.outputs[0]).shape)

    def verdicts(state: Sequence[Any]) -> jax.Array:
        return replay(weights, test, [*fixed[:test_constants], *carry.enter(state)])[0]

    def proceed(state: Sequence[Any]) -> jax.Array:
        return verdicts(state).any() if is_batched else verdicts(state)

    def iterate(state: Sequence[Any]) -> list[Any]:
        results = replay(weights, body, [*fixed[test_constants:], *carry.enter(state)])
        after = carry.advance(results, body.outputs)
        if not is_batched:
            return after
        active = verdicts(state)

        def choose(new: jax.Array, old: jax.Array) -> jax.Array:
            return lax.select(lax.broadcast_in_dim(active, old.shape, range(active.ndim)), new, old)

        return jax.tree.map(choose, after, state)

    return carry.leave(lax.while_loop(proceed, iterate, carry.initial))


@_retrying
def cond(
    replay: Replay,
    weights: Weights,
    eqn: Equation,
    operands: Sequence[Value],
    changed: set[int],
    *,
    branches: Sequence[Program],
    platforms: Sequence[Sequence[str] | None] | None,
) -> list[Value]:
    index, *operands = operands
    agreed: dict[int, Unchanged | None] = dict.fromkeys(changed)

    def run(branch: Program) -> list[Value]:
        results = replay(weights, branch, operands)
        marks = [m if isinstance(m, Unchanged) else None for m in mark_unchanged(results, operands)]
        if places := {p for p, m in enumerate(marks) if agreed.setdefault(p, m) != m} - changed:
            raise _Changed(places)
        return [
            agreed[place] or weights.as_array(result, var, eqn.name, "chosen by a cond")
            for place, (result, var) in enumerate(zip(results, branch.outputs, strict=True))
        ]

    runs = [functools.partial(run, branch) for branch in branches]
    if platforms is None:
        return restore_unchanged(lax.switch(index, runs), operands)
    named = {
        name: run
        for names, run in zip(platforms, runs, strict=True)
        for name in names or ["default"]
    }
    return restore_unchanged(lax.platform_dependent(**named), operands)


def _in_loop(values: Sequence[Value]) -> list[Value]:
    return [value.replace(in_loop=True) if isinstance(value, View) else value for value in values]


def _fill(values: Sequence[Any], others: Mapping[int, Any]) -> list[Any]:
    return [others.get(place, value) for place, value in enumerate(values)]
