"""Finds the matrices that a model closes over, which no copy of it can replace."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from bitfold._compat.jaxprs import Program, Var, is_literal, literal_value
from bitfold.transform.reports import Weight
from bitfold.transform.rules import rearrange

_USES = {"dot": "matmul", "ragged_dot": "experts", "convolution": "convolution", "gather": "lookup"}
_MIN_ELEMENTS = 4096  # Smaller constants are not reported.
_NOTE = "closed over by the call"


def closed_over(program: Program) -> list[Weight]:
    """Returns a report's row for each constant that is used as a weight is, with its first use."""
    rows: dict[int, Weight] = {}
    for x, use in _uses(program, {}):
        path, size = f"<closure {len(rows)}>", x.size * x.dtype.itemsize
        row = Weight(path, tuple(x.shape), None, size, x.dtype.name, uses=(use,), note=_NOTE)
        rows.setdefault(id(x), row)
    return list(rows.values())


def _uses(program: Program, given: Mapping[Var, Any]) -> Iterator[tuple[Any, str]]:
    held = {**given, **{var: x for var, x in program.constants().items() if _is_weight(x)}}

    def get(var: Var) -> Any:
        if not is_literal(var):
            return held.get(var)
        return literal_value(var) if _is_weight(literal_value(var)) else None

    for eqn in program.eqns():
        operands = list(map(get, eqn.inputs))
        if eqn.op in _USES:
            yield from ((x, _USES[eqn.op]) for x in operands if x is not None)
        elif eqn.op in rearrange.RULES or eqn.op == "stop_gradient":
            held |= dict.fromkeys(eqn.outputs, operands[0])
        for body, places in eqn.bodies():
            passed = (operands[place] for place in places)
            yield from _uses(body, dict(zip(body.inputs, passed, strict=True)))


def _is_weight(x: Any) -> bool:
    return np.ndim(x) >= 2 and x.size >= _MIN_ELEMENTS and jnp.issubdtype(x.dtype, jnp.floating)
