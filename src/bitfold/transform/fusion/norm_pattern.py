"""Finds a layer norm or an RMS norm along the last axis, with its scale and bias."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from bitfold.ops import fused
from bitfold.ops.norms import Norm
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

    def operands(self, get: Getter) -> tuple[jax.Array, Norm]:
        """Returns the rows `[rows, features]`, and the norm with its arrays."""
        scale, bias = (get(node).reshape(-1) if node else None for node in (self.scale, self.bias))
        # A kernel widens its input itself, which on a GPU saves a launch.
        x = self.x
        is_widened = x.op == "cast" and x.dtype == jnp.float32 and x.inputs[0].is_float
        rows = get(x.inputs[0] if is_widened else x).reshape(-1, x.shape[-1])
        return rows, self.norm.replace(scale=scale, bias=bias)

    def run(self, get: Getter) -> jax.Array:
        """Returns the value of the last node."""
        y = fused.normalize(*self.operands(get))
        return y.reshape(self.x.shape).astype(self.nodes[-1].dtype)


def find_norm(total: Node) -> NormMatch | None:
    """Returns the norm whose first sum this is, if there is one."""
    if total.options.get("axes") != (len(total.shape),) or not total.inputs[0].size:
        return None
    runs = list(itertools.takewhile(_has_no_product, descendants(total)))
    for after, x in itertools.product(reversed(runs), _inputs(total.inputs[0])):
        nodes = after[-1].shape == x.shape and _between(x, [total, *after])
        function = row_function(x, nodes) if nodes else None
        if function and function.order == sorted(function.order) and (match := _as_norm(function)):
            return match
    return None


def find_products(match: NormMatch) -> tuple[NormMatch, dict[Node, int]] | None:
    """If only dots read a norm's result, returns them, each with the side on which it does so.

    The match then includes the casts and reshapes on the way, which leave each row as it is.
    """
    values, dots = [match.nodes[-1]], {}
    for value in values:
        for node in value.readers:
            if node is None:
                return None
            is_cast = node.op == "cast" and node.is_float and not node.cast_matters(match.x.dtype)
            if is_cast or (node.op == "reshape" and node.shape[-1:] == value.shape[-1:]):
                values.append(node)
            elif node.op == "dot":
                dots[node] = side = node.inputs.index(value)
                if tuple(node.options["numbers"][0][side]) != (len(value.shape) - 1,):
                    return None
            else:
                return None
    return (dataclasses.replace(match, nodes=[*match.nodes, *values[1:]]), dots) if dots else None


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
    x, nodes, axis, others, _ = function
    features, roots = x.shape[-1], list({root for root, _ in others.values()})
    is_by_feature = all(
        root.is_float and root.size == features and axes[-1:] != (None,) and axes
        for root, axes in others.values()
    )
    # A lone row's residual could pass for a bias, and would then be rounded unlike a batch's.
    has_residual = len(x.shape) > 1 and any(root.shape == x.shape for root in roots)
    if axis != len(x.shape) - 1 or len(roots) > 2 or has_residual or not is_by_feature:
        return None
    added = (operand.scalar for node in nodes if node.op == "add" for operand in node.inputs)
    epsilons = [float(value) for value in added if value is not None and 0 < value < math.inf]
    for scale, bias in itertools.permutations([*roots, None, None][:2]):
        term = function.term({root: _SCALE if root is scale else _BIAS for root in roots})
        for epsilon in epsilons:
            if norm := _spellings(features, epsilon).get(term):
                scale, offset = _less_offset(scale)
                return NormMatch(nodes, x, scale, bias, norm.replace(scale_offset=offset))
    return None


def _less_offset(scale: Node | None) -> tuple[Node | None, float]:
    """Takes a constant out of a scale, as the 1 out of Gemma's `1 + weight`."""
    if scale and scale.op == "add":
        for weight, offset in itertools.permutations(scale.inputs):
            if offset.scalar is not None and weight.size == scale.size:
                return weight, float(offset.scalar)
    return scale, 0.0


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
            yield norm.replace(overflow_is_nan=True), guarded


def _mean(x: Term, features: int) -> Term:
    return call("reduce_sum", x) * (1 / features)
