"""Finds the matrices that a model closes over, which no copy of it can replace."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from bitfold._compat.jaxprs import Program, Var, is_literal, literal_value
from bitfold.transform.rules import rearrange

_USES = {"dot": "matmul", "ragged_dot": "experts", "convolution": "convolution", "gather": "lookup"}
_MIN_ELEMENTS = 4096  # Smaller constants are not reported.


def closed_over(program: Program) -> list[tuple[Any, str]]:
    """Returns each constant that is used as a weight is, with its first use."""
    found: dict[int, tuple[Any, str]] = {}
    for array, use in _uses(program, {}):
        found.setdefault(id(array), (array, use))
    return list(found.values())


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
            yield from _uses(
                body, dict(zip(body.inputs, (operands[p] for p in places), strict=True))
            )


def _is_weight(x: Any) -> bool:
    return np.ndim(x) >= 2 and x.size >= _MIN_ELEMENTS and jnp.issubdtype(x.dtype, jnp.floating)
