"""The interpreter: runs a traced program again, with views in place of its float weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.errors import InconclusiveDimensionOperation

from bitfold.transform import calls, control, products, rearrange
from bitfold.transform.convolution import convolution
from bitfold.transform.jaxprs import Program, Step, Var, conform, is_literal, literal_value
from bitfold.transform.learning import Learning
from bitfold.transform.manual import shard_map
from bitfold.transform.products import Joined
from bitfold.transform.siblings import MOST_FUSED, Siblings
from bitfold.transform.views import Unsupported, Value, View, stored_axes
from bitfold.transform.weights import Weights


def replay(weights: Weights, program: Program, operands: Sequence[Value]) -> list[Value]:
    """Runs `program` on operands that may be views of `weights`. Results may be views too.

    A step with no view among its operands runs as it was traced. A step that no rule can serve
    runs on the float values of its views, and `weights` records why.
    """
    return _Frame(weights, program, operands).run()


def _stop_gradient(weights: Weights, step: Step, view: View) -> list[Value]:
    return [view.replace(frozen=isinstance(weights.leaves[view.source], Learning))]


def _compute(
    rule: Callable[..., list[Value]], weights: Weights, step: Step, *operands: Value, **options: Any
) -> list[Value]:
    return weights.compute(step.outputs, lambda own, *x: rule(own, step, *x, **options), *operands)


_RULES: dict[str | None, Callable[..., list[Value]]] = {
    "stop_gradient": _stop_gradient,
    "ragged_dot": functools.partial(_compute, products.ragged_dot),
    "convolution": functools.partial(_compute, convolution),
    "jit": functools.partial(calls.jit, replay),
    "remat": functools.partial(calls.remat, replay),
    "custom_derivative": functools.partial(calls.custom_derivative, replay),
    "shard_map": functools.partial(shard_map, replay),
    "scan": functools.partial(control.scan, replay),
    "while": functools.partial(control.while_loop, replay),
    "cond": functools.partial(control.cond, replay),
}


class _Frame:
    """The values of one program's variables."""

    def __init__(self, weights: Weights, program: Program, operands: Sequence[Value]) -> None:
        self._weights, self._program, self._steps = weights, program, program.steps()
        self._values = program.constants() | dict(zip(program.inputs, operands, strict=True))
        self._done: set[Step] = set()  # Fusing dots runs some steps ahead of their turn.

    def run(self) -> list[Value]:
        for step in self._steps:
            self._run_step(step)
        return [self._get(var) for var in self._program.outputs]

    @functools.cached_property
    def _siblings(self) -> Siblings:
        return Siblings(self._steps, self._program.outputs)

    def _get(self, var: Var) -> Value:
        return literal_value(var) if is_literal(var) else self._values[var]

    def _finish(self, step: Step, results: Sequence[Value]) -> None:
        self._done.add(step)
        self._values.update(zip(step.outputs, results, strict=True))

    def _run_step(self, step: Step) -> None:
        if step in self._done:
            return
        operands = [self._get(var) for var in step.inputs]
        with step.context():
            if not any(isinstance(operand, View | Joined) for operand in operands):
                return self._finish(step, step.bind(*operands))
            try:
                return self._finish(step, self._apply_rule(step, operands))
            except Unsupported as refusal:
                reason = str(refusal)
            arrays = [
                self._weights.as_array(operand, var, step.name, reason)
                for operand, var in zip(operands, step.inputs, strict=True)
            ]
            self._finish(step, step.bind(*arrays))

    def _apply_rule(self, step: Step, operands: Sequence[Value]) -> list[Value]:
        if step.op in ("dot", "convolution", "gather") and 0 in step.outputs[0].aval.shape:
            return [conform(jnp.zeros(step.outputs[0].aval.shape), step.outputs[0])]
        if step.op == "concatenate":
            return [self._join(step, operands)]
        if step.op == "dot":
            return self._dot(step, operands)
        if step.op in _RULES:
            return _RULES[step.op](self._weights, step, *operands, **step.options)
        if step.op not in rearrange.RULES:
            raise Unsupported
        try:
            results = rearrange.RULES[step.op](*operands, **step.options)
        except InconclusiveDimensionOperation:
            raise Unsupported("rearranged by a size that is left open") from None
        # Gathered rows are activations from here on. Gathered matrices are still weights.
        if step.op == "gather" and sum(bool(stored_axes(dim)) for dim in results[0].dims) < 2:
            return [self._weights.as_array(results[0], step.outputs[0], step.name)]
        return results

    def _join(self, step: Step, operands: Sequence[Value]) -> Joined:
        (output,) = step.outputs
        reader = self._siblings.only_reader(output)
        if reader is None or not all(isinstance(operand, View) for operand in operands):
            raise Unsupported
        others = [self._values.get(var) for var in reader.inputs if not is_literal(var)]
        is_first = not any(isinstance(other, Joined) for other in others)
        if not (
            is_first and products.can_join(reader, reader.inputs.index(output), **step.options)
        ):
            raise Unsupported
        return Joined(tuple(operands))

    def _dot(self, step: Step, operands: Sequence[Value]) -> list[Any]:
        """Runs a dot, and with it the later dots of the same activation by other weights."""
        for side, operand in enumerate(operands):
            if isinstance(operand, Joined):
                return [products.joined_dot(self._weights, operands[1 - side], step, side, operand)]
        side = products.weight_side(operands)
        x, dots = operands[1 - side], [(step, side, operands[side])]
        for other, other_side in [] if isinstance(x, View) else self._siblings.of(step, 1 - side):
            if other is step or other in self._done or len(dots) == MOST_FUSED:
                continue
            var = other.inputs[other_side]
            if (early := self._siblings.prerequisites(var, self._values)) is not None:
                for prerequisite in early:
                    self._run_step(prerequisite)
                if isinstance(view := self._get(var), View):
                    dots.append((other, other_side, view))
        ours, *theirs = products.dot(self._weights, x, dots)
        for (other, _, _), result in zip(dots[1:], theirs, strict=True):
            self._finish(other, [result])
        return [ours]
