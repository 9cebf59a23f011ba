"""Symbolic expressions, by which patterns recognise a function.

Two terms are equal only if they take the same steps, but for the order of a sum's two operands and
of a product's factors. Nothing is expanded or cancelled. So a clamp, a select or a constant that a
pattern's formula lacks prevents the match, however rarely it would change a value.
"""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from bitfold.transform.fusion.graph import REDUCTIONS, Node

_MAX_COEFFICIENT = 2.0**20  # Past it, a factor may be there to overflow or to flush a value.
_MIN_TOLERANCE = 4e-6  # People type about six digits of a constant.


@dataclasses.dataclass(frozen=True)
class Term:
    """`coefficient * op(*operands)`. A constant is a product of nothing.

    Each operand is paired with its power in a product, its count where the order does not matter,
    and else its place.
    """

    op: str
    operands: frozenset[tuple["Term", int]] = frozenset()
    coefficient: float = 1.0

    def __add__(self, other: "Term | float") -> "Term":
        other = as_term(other)
        if _ZERO in (self, other):
            return other if self == _ZERO else self
        return _commutative("add", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        other = as_term(other)
        ours, theirs = self._factors(), other._factors()
        coefficients = self.coefficient, other.coefficient, self.coefficient * other.coefficient
        cancels = any(power * theirs.get(base, 0) < 0 for base, power in ours.items())
        if cancels or not all(map(_is_moderate, coefficients)):
            return _commutative("mul", self, other)
        powers = {base: ours.get(base, 0) + theirs.get(base, 0) for base in ours | theirs}
        return _product(coefficients[-1], powers)

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: int) -> "Term":
        if exponent > 0:
            return functools.reduce(operator.mul, [self] * exponent)
        if exponent != -1 or not _is_moderate(self.coefficient):
            return call("pow", self, exponent)
        return _product(1 / self.coefficient, {x: -n for x, n in self._factors().items()})

    def __neg__(self) -> "Term":
        return Term(self.op, self.operands, -self.coefficient)

    def __sub__(self, other: "Term") -> "Term":
        return self + -other

    def __truediv__(self, other: "Term") -> "Term":
        return self * other**-1

    def _factors(self) -> dict["Term", int]:
        return dict(self.operands) if self.op == "product" else {Term(self.op, self.operands): 1}


def as_term(x: Term | float) -> Term:
    if isinstance(x, Term):
        return x
    return Term("nan") if math.isnan(x) else Term("product", coefficient=float(x))


X, _ZERO = Term("x"), as_term(0)


def call(op: str, *operands: Term | float) -> Term:
    return Term(op, frozenset((as_term(x), place) for place, x in enumerate(operands)))


def maximum(a: Term | float, b: Term | float) -> Term:
    return _extremum("max", -math.inf, as_term(a), as_term(b))


def minimum(a: Term | float, b: Term | float) -> Term:
    return _extremum("min", math.inf, as_term(a), as_term(b))


def where(condition: Term, if_true: Term | float, if_false: Term | float) -> Term:
    if condition.op == "product" and not condition.operands:
        return as_term(if_true if condition.coefficient else if_false)
    return call("where", condition, if_true, if_false)


def sigmoid(x: Term) -> Term:
    return (1 + call("exp", -x)) ** -1


def rsqrt(x: Term) -> Term:
    return call("sqrt", x) ** -1


_RULES: dict[str, Callable[..., Term]] = {
    **dict.fromkeys(("copy", "name", "real", "stop_gradient"), lambda x: x),
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "square": lambda x: x**2,
    "rsqrt": rsqrt,
    "logistic": sigmoid,
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "gt": lambda a, b: call("lt", b, a),
    "ge": lambda a, b: call("le", b, a),
}


def terms_of(
    nodes: Sequence[Node], symbols: Mapping[Node, Term], source: np.dtype, factors: Sequence[float]
) -> dict[Node, Term]:
    """Returns each node as a term of `symbols` and constants. `source` is as for `cast_matters`.

    The caller has checked the axes: a node that only moves them is its operand here. A multiplier
    that is one of `factors` to within its type's rounding is read as that one.
    """
    terms = dict(symbols)
    for node in nodes:
        for operand in node.inputs:
            if operand not in terms:
                assert operand.scalar is not None
                terms[operand] = as_term(float(operand.scalar))
        terms[node] = _term(node, [terms[operand] for operand in node.inputs], source, factors)
    return terms


def _term(node: Node, operands: Sequence[Term], source: np.dtype, factors: Sequence[float]) -> Term:
    assert node.eqn
    name, first, last = node.eqn.name, operands[0], node.inputs[-1].scalar
    if node.op in REDUCTIONS:
        return call(name, first)
    if node.op == "cast":
        return call(f"as {node.dtype}", first) if node.cast_matters(source) else first
    if not node.is_elementwise:
        return first
    if node.op == "select" and node.inputs[0].dtype == bool:
        return where(first, operands[2], operands[1])
    if node.op == "power" or (name == "pow" and last is not None):
        exponent = node.options["exponent"] if last is None else float(last)
        if exponent in (-1, 1, 2, 3):
            return first ** int(exponent)
        roots = {0.5: call("sqrt", first), -0.5: rsqrt(first)}
        return roots.get(exponent, call("pow", first, exponent))
    if node.is_float and (name == "mul" or (name == "div" and last is not None)):
        a, b = first, operands[1] if name == "mul" else operands[1] ** -1
        tolerance = max(float(jnp.finfo(node.dtype).eps), _MIN_TOLERANCE)
        return _snapped(a, factors, tolerance) * _snapped(b, factors, tolerance)
    return _RULES[name](*operands) if name in _RULES else call(name, *operands)


def _snapped(x: Term, factors: Sequence[float], tolerance: float) -> Term:
    if x.op == "product" and not x.operands:
        for factor in factors:
            if math.isclose(abs(x.coefficient), factor, rel_tol=tolerance):
                return as_term(math.copysign(factor, x.coefficient))
    return x


def _is_moderate(coefficient: float) -> bool:
    return 1 / _MAX_COEFFICIENT <= abs(coefficient) <= _MAX_COEFFICIENT


def _product(coefficient: float, powers: Mapping[Term, int]) -> Term:
    if list(powers.values()) == [1]:
        (base,) = powers
        return Term(base.op, base.operands, coefficient)
    return Term("product", frozenset(powers.items()), coefficient)


def _commutative(op: str, a: Term, b: Term) -> Term:
    return Term(op, frozenset(collections.Counter([a, b]).items()))


def _extremum(op: str, neutral: float, a: Term, b: Term) -> Term:
    if as_term(neutral) in (a, b):
        return b if a == as_term(neutral) else a
    return _commutative(op, a, b)
