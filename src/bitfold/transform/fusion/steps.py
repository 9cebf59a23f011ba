"""Follows a value through the simple steps that are its only readers."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp

from bitfold.transform.fusion.compact import broadcast
from bitfold.transform.fusion.graph import MOVES, Node

_NEUTRAL: dict[str | None, int] = {"add": 0, "sub": 0, "mul": 1, "div": 1}


class Step(NamedTuple):
    """`node` is the value after the step. `operand` has that shape too.

    Attributes:
      kind: "move", "cast", "tanh"; "add", "sub", "mul" or "div" with the operand second; or "keep"
        or "hide", which keep the value where the operand is true or false, and else give `fill`.
    """

    kind: str
    node: Node
    operand: Node | None = None
    fill: float = 0.0


def simple_steps(value: Node, may_overflow: bool = True) -> Iterator[Step]:
    """Values that cannot overflow may pass through float16."""
    source = value.dtype
    while (node := value.only_reader) and (step := _step(value, node)):
        is_harmless = node.dtype == jnp.float16 and not may_overflow
        if node.op == "cast" and node.cast_matters(source) and not is_harmless:
            return
        yield step
        value = node


def _step(value: Node, node: Node) -> Step | None:
    others = [operand for operand in node.inputs if operand is not value]
    if not node.is_float or node.size != value.size or len(others) != len(node.inputs) - 1:
        return None
    if node.op in MOVES:
        return Step("move", node)
    if node.op in ("cast", "identity", "stop_gradient") and not others:
        return Step("cast", node)
    if node.op == "tanh":
        return Step("tanh", node)
    if node.shape != value.shape:
        return None
    if node.op in ("add", "mul") or (node.op in ("sub", "div") and node.inputs[0] is value):
        if others[0].scalar == _NEUTRAL[node.op]:  # Converters spell out a default factor or mask.
            return Step("cast", node)
        return Step(str(node.op), node, broadcast(others[0], node.shape))
    if node.op == "select" and others[0].dtype == bool and (fill := others[1].scalar) is not None:
        kind = "keep" if node.inputs[2] is value else "hide"
        return Step(kind, node, broadcast(others[0], node.shape), float(fill))
    return None
