"""Finds a layer norm or an RMS norm along the last axis, with its scale and bias."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from bitfold.ops import fused
from bitfold.ops.backends.reference import Norm
from bitfold.transform.fusion.compact import Getter
from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.rows import RowFunction, descendants, row_function
from bitfold.transform.fusion.terms import Term, X, as_term, call, maximum, rsqrt, where

_MAX_STEPS = 12  # From the input to any node of the norm that does not follow its first sum.
_SCALE, _BIAS = Term("scale"), Term("bias")


@dataclasses.dataclass(frozen=True)
class NormMatch:
    """`scale` and `bias` have an entry for each feature."""

    nodes: Sequence[Node]
    x: Node
    scale: Node | None
    bias: Node | None
    norm: Norm

    @property
    def description(self) -> str:
        return "layer norm" if self.norm.centers else "RMS norm"

    def run(self, get: Getter) -> jax.Array:
        """Returns the value of the last node."""
        features = self.x.shape[-1]
        scale, bias = (
            get(node).astype(jnp.float32).ravel()
            if node
            else jnp.full(features, usual, jnp.float32)
            for node, usual in ((self.scale, 1), (self.bias, 0))
        )
        rows = get(self.x).astype(jnp.float32).reshape(-1, features)
        y = fused.normalize(rows, scale, bias, self.norm)
        return y.reshape(self.x.shape).astype(self.nodes[-1].dtype)


def find_norm(total: Node) -> NormMatch | None:
    """Returns the norm whose first sum this is, if there is one."""
    if total.options.get("axes") != (len(total.shape),) or not total.inputs[0].size:
        return None
    runs = list(itertools.takewhile(_has_no_product, descendants(total)))
    for x in _inputs(total.inputs[0]):
        for after in reversed(runs):
            nodes = after[-1].shape == x.shape and _between(x, [total, *after])
            if nodes and (function := row_function(x, nodes)) and (match := _as_norm(function)):
                return match if fused.can_normalize(x.shape, match.norm) else None
    return None


def _has_no_product(nodes: Sequence[Node]) -> bool:
    return not any(node.op in ("dot", "convolution") for node in nodes)


def _inputs(summed: Node) -> list[Node]:
    """What the norm's input may be: the summed value, or what that is a power or a cast of."""
    found = [summed]
    while len(found) < 4 and found[-1].is_elementwise:
        if len(operands := {x for x in found[-1].inputs if not x.is_scalar}) != 1:
            break
        found += operands
    return [node for node in found if node.is_float]


def _between(x: Node, known: Sequence[Node]) -> list[Node] | None:
    """Adds the other nodes on the way from `x` to these, if only the last has other readers."""
    nodes = {*known}

    def add_if_after_x(node: Node, steps: int) -> bool:
        if node is x or node in nodes:
            return True
        is_open = steps > 0 and node.position > x.position
        if is_after := is_open and any([add_if_after_x(each, steps - 1) for each in node.inputs]):
            nodes.add(node)
        return is_after

    for operand in (operand for node in known for operand in node.inputs):
        add_if_after_x(operand, _MAX_STEPS)
    if any(reader not in nodes for node in nodes - {known[-1]} for reader in node.readers):
        return None
    return sorted(nodes, key=lambda node: node.position)


def _as_norm(function: RowFunction) -> NormMatch | None:
    x, nodes, axis, others = function
    features, roots = x.shape[-1], list({root for root, _ in others.values()})
    is_by_feature = all(
        root.is_float and root.size == features and axes[-1:] != (None,) and axes
        for root, axes in others.values()
    )
    if axis != len(x.shape) - 1 or len(roots) > 2 or not is_by_feature:
        return None
    added = (operand.scalar for node in nodes if node.op == "add" for operand in node.inputs)
    epsilons = [float(value) for value in added if value is not None and 0 < value < math.inf]
    for scale, bias in itertools.permutations([*roots, None, None][:2]):
        term = function.term({root: _SCALE if root is scale else _BIAS for root in roots})
        for epsilon in epsilons:
            if norm := _spellings(features, epsilon).get(term):
                return NormMatch(nodes, x, scale, bias, norm)
    return None


@functools.lru_cache(maxsize=64)
def _spellings(features: int, epsilon: float) -> dict[Term, Norm]:
    known = {}
    mean = _mean(X, features)
    for norm, factor in _factors(features, epsilon):
        for scaled, bias in itertools.product((factor, factor * _SCALE), (as_term(0), _BIAS)):
            known[(X - mean if norm.centers else X) * scaled + bias] = norm
            if norm.centers:
                known[X * scaled + (-mean * scaled + bias)] = norm
    return known


def _factors(features: int, epsilon: float) -> Iterator[tuple[Norm, Term]]:
    """Yields the ways to compute what a norm multiplies its centered row by."""
    mean, second = _mean(X, features), _mean(X**2, features)
    powers = {
        Norm(epsilon, centers=False): second,
        Norm(epsilon, centers=True): _mean((X - mean) ** 2, features),
        Norm(epsilon, centers=True, by_moments=True): second - mean**2,
    }
    for norm, exact in powers.items():
        for power in (exact, maximum(exact, 0)):
            yield norm, (factor := rsqrt(power + epsilon))
            guarded = where(call("lt", power, math.inf), factor, math.nan)
            yield norm._replace(overflow_is_nan=True), guarded


def _mean(x: Term, features: int) -> Term:
    return call("reduce_sum", x) * (1 / features)
