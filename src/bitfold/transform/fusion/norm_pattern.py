"""Finds a layer norm or an RMS norm along the last axis, with its scale and bias."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.ops import fused
from bitfold.transform.fusion.compact import Getter
from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.probing import RowFunction, descendants, row_function

_MOST_STEPS = 12  # From the input to any node of the norm that does not follow its first sum.
# The probe's rows range from those that epsilon outweighs to those that hide it.
_SPREADS = np.c_[[1e-7, 1e-5, 1e-3, 0.03, 1, 1, 100]]
_OFFSETS = np.c_[[0, 1e-5, 0, 0.03, 0, -3, 20]]


@dataclasses.dataclass(frozen=True)
class NormMatch:
    """`scale` and `bias` have an entry for each feature."""

    nodes: Sequence[Node]
    x: Node
    scale: Node | None
    bias: Node | None
    epsilon: float
    centers: bool

    @property
    def description(self) -> str:
        return "layer norm" if self.centers else "RMS norm"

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
        y = fused.normalize(rows, scale, bias, self.epsilon, self.centers)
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
                return match
    return None


def _has_no_product(nodes: Sequence[Node]) -> bool:
    return not any(node.op in ("dot", "convolution") for node in nodes)


def _inputs(summed: Node) -> list[Node]:
    """What the norm's input may be: the summed value, or what that is a square or a cast of."""
    found = [summed]
    while len(found) < 4 and found[-1].is_elementwise and len({*found[-1].inputs}) == 1:
        found.append(found[-1].inputs[0])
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
        add_if_after_x(operand, _MOST_STEPS)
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
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(len(_SPREADS), features)) * _SPREADS + _OFFSETS
    values = {root: rng.normal(size=features) for root in roots}
    y = function.run(rows, values)
    if not np.isnan(function.run(rows[:1] * np.nan, values)).all():  # It guards against NaN.
        return None
    for epsilon, centers, (scale, bias) in itertools.product(
        _epsilons(nodes), (True, False), itertools.permutations([*roots, None, None][:2])
    ):
        centered = rows - rows.mean(1, keepdims=True) * centers
        expected = centered / np.sqrt(np.square(centered).mean(1, keepdims=True) + epsilon)
        expected = expected * (values[scale] if scale else 1) + (values[bias] if bias else 0)
        if np.allclose(y, expected, rtol=2e-6, atol=1e-6):
            return NormMatch(nodes, x, scale, bias, epsilon, centers)
    return None


def _epsilons(nodes: Sequence[Node]) -> Iterator[float]:
    added = (operand.scalar for node in nodes if node.op == "add" for operand in node.inputs)
    yield from (float(value) for value in added if value is not None and value > 0)
