"""The interpreter: runs a traced program again, with views in place of its float weights."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.errors import InconclusiveDimensionOperation

from bitfold._compat.jaxprs import Equation, Program, Var, is_literal, literal_value, type_of
from bitfold.transform.fusion.fuser import Fuser, can_fuse, holds_fusions
from bitfold.transform.fusion.graph import wraps_one_operation
from bitfold.transform.fusion.regions import Dot
from bitfold.transform.fusion.siblings import MAX_FUSED, DotIndex, is_cheap
from bitfold.transform.hooks.training import TrainingWeight
from bitfold.transform.rules import calls, control_flow, products, rearrange
from bitfold.transform.rules.convolution import convolution
from bitfold.transform.rules.products import Joined
from bitfold.transform.rules.shard_map import shard_map
from bitfold.transform.views.view import Unsupported, Value, View, stored_axes
from bitfold.transform.views.weights import Weights, conform


def replay(weights: Weights, program: Program, operands: Sequence[Value]) -> list[Value]:
    """Runs `program` on operands that may be views of `weights`. Results may be views too.

    An equation with no view among its operands runs as it was traced. One that no rule can serve
    runs on the float values of its views, and `weights` records why.
    """
    return _Interpreter(weights, program.inlined(wraps_one_operation), operands).run()


def _stop_gradient(weights: Weights, eqn: Equation, view: View) -> list[Value]:
    return [view.replace(frozen=isinstance(weights.leaves[view.source], TrainingWeight))]


def _compute(
    rule: Callable[..., list[Value]],
    weights: Weights,
    eqn: Equation,
    *operands: Value,
    **options: Any,
) -> list[Value]:
    return weights.compute(eqn.outputs, lambda own, *x: rule(own, eqn, *x, **options), *operands)


_CALLS: dict[str | None, Callable[..., list[Value]]] = {
    "jit": functools.partial(calls.jit, replay),
    "remat": functools.partial(calls.remat, replay),
    "custom_derivative": functools.partial(calls.custom_derivative, replay),
    "shard_map": functools.partial(shard_map, replay),
    "scan": functools.partial(control_flow.scan, replay),
    "while": functools.partial(control_flow.while_loop, replay),
    "cond": functools.partial(control_flow.cond, replay),
}
_RULES: dict[str | None, Callable[..., list[Value]]] = {
    "stop_gradient": _stop_gradient,
    "ragged_dot": functools.partial(_compute, products.ragged_dot),
    "convolution": functools.partial(_compute, convolution),
    **_CALLS,
}


class _Interpreter:
    """The values of one program's variables."""

    def __init__(self, weights: Weights, program: Program, operands: Sequence[Value]) -> None:
        self.weights, self.program, self.eqns = weights, program, program.eqns()
        self.values = program.constants() | dict(zip(program.inputs, operands, strict=True))
        self.done: set[Equation] = set()  # Fusion runs some equations ahead of their turn.
        self._fuser = Fuser(self, replay) if can_fuse(program, self.eqns) else None

    def run(self) -> list[Value]:
        for eqn in self.eqns:
            self.run_eqn(eqn)
        return [self._get(var) for var in self.program.outputs]

    @functools.cached_property
    def dots(self) -> DotIndex:
        return DotIndex(self.eqns, self.program.outputs)

    def _get(self, var: Var) -> Value:
        return literal_value(var) if is_literal(var) else self.values[var]

    def finish(self, eqn: Equation, results: Sequence[Value]) -> None:
        self.done.add(eqn)
        self.values.update(zip(eqn.outputs, results, strict=False))  # A fusion sets its own.

    def run_eqn(self, eqn: Equation) -> None:
        if eqn in self.done:
            return
        operands = [self._get(var) for var in eqn.inputs]
        with eqn.context():
            if self._fuser and self._fuser.run(eqn, operands):
                return
            has_weight = any(isinstance(operand, View | Joined) for operand in operands)
            stepwise = self._fuser.stepwise_inputs(eqn) if self._fuser else {}
            if not (has_weight or stepwise or self._is_worth_entering(eqn)):
                return self.finish(eqn, eqn.bind(*operands))
            try:
                given = [stepwise.get(place, x) for place, x in enumerate(operands)]
                return self.finish(eqn, self._apply_rule(eqn, given))
            except Unsupported as refusal:
                reason = str(refusal)
            arrays = [
                self.weights.as_array(operand, var, eqn.name, reason)
                for operand, var in zip(operands, eqn.inputs, strict=True)
            ]
            self.finish(eqn, eqn.bind(*arrays))

    def _is_worth_entering(self, eqn: Equation) -> bool:
        return self._fuser is not None and eqn.op in _CALLS and holds_fusions(eqn)

    def _apply_rule(self, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
        if eqn.op in ("dot", "convolution", "gather") and 0 in type_of(eqn.outputs[0]).shape:
            return [conform(jnp.zeros(type_of(eqn.outputs[0]).shape), eqn.outputs[0])]
        if eqn.op == "concatenate":
            return [self._join(eqn, operands)]
        if eqn.op == "dot":
            return self._dot(eqn, operands)
        if eqn.op in _RULES:
            return _RULES[eqn.op](self.weights, eqn, *operands, **eqn.options)
        if eqn.op not in rearrange.RULES:
            raise Unsupported
        try:
            results = rearrange.RULES[eqn.op](*operands, **eqn.options)
        except InconclusiveDimensionOperation:
            raise Unsupported("rearranged by a size that is left open") from None
        # Gathered rows are activations from here on. Gathered matrices are still weights.
        if eqn.op == "gather" and sum(bool(stored_axes(dim)) for dim in results[0].dims) < 2:
            return [self.weights.as_array(results[0], eqn.outputs[0], eqn.name)]
        return results

    def _join(self, eqn: Equation, operands: Sequence[Value]) -> Joined:
        (output,) = eqn.outputs
        reader = self.dots.only_reader(output)
        if reader is None or not all(isinstance(operand, View) for operand in operands):
            raise Unsupported
        others = [self.values.get(var) for var in reader.inputs if not is_literal(var)]
        is_first = not any(isinstance(other, Joined) for other in others)
        if not (is_first and products.can_join(reader, reader.inputs.index(output), **eqn.options)):
            raise Unsupported
        return Joined(tuple(operands))

    def _dot(self, eqn: Equation, operands: Sequence[Value]) -> list[Any]:
        """Runs a dot, and with it the later dots of the same activation by other weights."""
        for side, operand in enumerate(operands):
            if isinstance(operand, Joined):
                return [products.joined_dot(self.weights, operands[1 - side], eqn, side, operand)]
        side = products.weight_side(operands)
        x, dots = operands[1 - side], [(eqn, side, operands[side])]
        if products.sums_picks(*dots[0]):
            return [products.dot_over_picks(self.weights, x, *dots[0])]
        if not isinstance(x, View):
            others = (dot for dot in self.weighted_dots(eqn, 1 - side) if dot[0] is not eqn)
            dots += itertools.islice(others, MAX_FUSED - 1)
        if self._fuser and self._fuser.run_dots(x, dots):
            return []
        ours, *theirs = products.dot(self.weights, x, dots)
        for (other, _, _), result in zip(dots[1:], theirs, strict=True):
            self.finish(other, [result])
        return [ours]

    def weighted_dots(self, eqn: Equation, side: int) -> Iterator[Dot]:
        """Yields the dots left that multiply operand `side` of `eqn` by a weight, as it does."""
        for other, weight_side in self.dots.sharing_input(eqn, side):
            view = None if other in self.done else self.value_ahead(other.inputs[weight_side])
            if isinstance(view, View) and not products.sums_picks(other, weight_side, view):
                yield other, weight_side, view

    def value_ahead(self, var: Var) -> Value | None:
        """Returns a later equation's operand, if cheap equations can give it now."""
        early = self.dots.prerequisites([var], self.values, is_cheap)
        if early is None or not self.done.isdisjoint(early):
            return None
        for prerequisite in early:
            self.run_eqn(prerequisite)
        return self._get(var)
