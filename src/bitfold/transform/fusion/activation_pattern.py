"""Finds an activation function that the kernels have."""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from bitfold.ops.epilogue import Activation
from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.rows import descendants
from bitfold.transform.fusion.terms import Term, X, call, maximum, minimum, sigmoid, terms_of, where

_ROOT_HALF, _SLOPE, _CUBIC, _SIXTH = 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, 1 / 6
_FACTORS = _ROOT_HALF, _SLOPE, 2 * _SLOPE, _CUBIC, _SIXTH
_MAX_CONSTANTS = 5  # In an activation that has parameters, the coefficient 1 among them.


def find_activation(x: Node, source: np.dtype) -> tuple[Activation, list[Node]]:
    """Returns the activation that follows `x`, with its nodes. There may be none.

    The kernel has `x` from a product of the type `source`.
    """
    found: tuple[Activation, list[Node]] = Activation(), []
    for nodes in descendants(x):
        inputs = {operand for node in nodes for operand in node.inputs} - {x, *nodes}
        if not all(n.is_elementwise and n.shape == x.shape for n in nodes):
            break
        if not all(operand.is_scalar for operand in inputs):
            break
        terms = terms_of(nodes, {x: X}, source, _FACTORS)
        constants = frozenset(term.coefficient for term in terms.values())
        own = _with_parameters(constants) if len(constants) <= _MAX_CONSTANTS else {}
        term = terms[nodes[-1]]
        if nodes[-1].is_float and (activation := own.get(term) or _fixed().get(term)):
            found = activation, nodes
    return found


@functools.cache
def _fixed() -> dict[Term, Activation]:
    def halfway(t: Term) -> list[Term]:
        return [0.5 * (1 + t), 0.5 + 0.5 * t]

    def sigmoids(x: Term) -> list[Term]:
        return [sigmoid(x), *halfway(call("tanh", 0.5 * x))]

    cubics = _SLOPE * (X + _CUBIC * X**3), _SLOPE * X * (1 + _CUBIC * X**2)
    gates = {
        "hard_swish": [
            *(_SIXTH * each for each in _clamps(X + 3, 0, 6)),
            *_clamps(_SIXTH * X + 0.5, 0, 1),
        ],
        "gelu": [*halfway(call("erf", _ROOT_HALF * X)), 0.5 * call("erfc", -_ROOT_HALF * X)],
        "tanh_gelu": [each for cubic in cubics for each in sigmoids(2 * cubic)],
    }
    gated = {X * gate: Activation(kind) for kind, own in gates.items() for gate in own}
    gated |= {X * gate: Activation("swish", 1.0) for gate in sigmoids(X)}
    return gated | dict.fromkeys(sigmoids(X), Activation("sigmoid"))


@functools.lru_cache(maxsize=256)
def _with_parameters(constants: frozenset[float]) -> dict[Term, Activation]:
    known: dict[Term, Activation] = {}
    for low, high in itertools.combinations(sorted({-math.inf, *constants, math.inf}), 2):
        known |= dict.fromkeys(_clamps(X, low, high), Activation("clamp", low, high))
    for a in {sign * each for each in constants for sign in (1, -1) if 0 < abs(each) < math.inf}:
        leaky = [maximum(X, 0) + a * minimum(X, 0), maximum(X, 0) - a * maximum(-X, 0)]
        for less in ("lt", "le"):
            leaky += where(call(less, X, 0), a * X, X), where(call(less, 0, X), X, a * X)
        leaky += [maximum(X, a * X)] * (0 < a < 1)
        known |= dict.fromkeys(leaky, Activation("leaky_relu", a))
        known[X * sigmoid(a * X)] = Activation("swish", a)
    known.pop(X, None)
    return known


def _clamps(x: Term, low: float, high: float) -> Iterator[Term]:
    """Yields the spellings that pass NaN on, as the kernels do."""
    yield from (minimum(maximum(x, low), high), maximum(minimum(x, high), low))
    for less in ("lt", "le"):
        is_low, is_high = call(less, x, low), call(less, high, x)
        if high == math.inf:
            yield where(is_low, low, x)
        yield where(is_high, high, where(is_low, low, x))
        yield where(is_low, low, where(is_high, high, x))
        raised, lowered = where(is_low, low, x), where(is_high, high, x)
        yield where(call(less, high, raised), high, raised)
        yield where(call(less, lowered, low), low, lowered)
