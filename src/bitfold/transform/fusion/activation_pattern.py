"""Finds an activation function that the kernels have."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from bitfold.ops.epilogue import Activation
from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.probing import descendants, evaluate

_SIZES = np.concatenate([np.geomspace(1e-6, 1e12, 73), np.linspace(0.03, 9, 300)])
_POINTS = np.concatenate([_SIZES, -_SIZES, [0]])


def find_activation(x: Node) -> tuple[Activation, list[Node]]:
    """Returns the activation that follows `x`, with its nodes. There may be none."""
    found: tuple[Activation, list[Node]] = Activation(), []
    for nodes in descendants(x):
        inputs = {operand for node in nodes for operand in node.inputs} - {x, *nodes}
        if not all(n.is_elementwise and n.shape == x.shape for n in nodes):
            break
        if not all(operand.is_scalar for operand in inputs):
            break
        if nodes[-1].is_float and (activation := _as_activation(x, nodes, inputs)):
            found = activation, nodes
    return found


def _as_activation(x: Node, nodes: Sequence[Node], constants: set[Node]) -> Activation | None:
    def run(points: np.ndarray) -> np.ndarray:
        return evaluate(nodes, {x: points})

    # A function with pieces changes at its constants.
    special = np.array([node.scalar for node in constants], float)
    special = np.concatenate([special, -special])[np.tile(np.isfinite(special), 2)]
    points = np.concatenate([_POINTS, special, np.nextafter(special, np.inf)])
    y, (low, slope, high, of_nan) = run(points), run(np.array([-math.inf, -1, math.inf, math.nan]))
    if not np.isnan(of_nan):  # It guards against NaN, and the kernels pass that on.
        return None
    candidates = {
        Activation("clamp", float(low), float(high)): np.clip(points, low, high),
        Activation("leaky_relu", -float(slope)): np.where(points < 0, -slope * points, points),
        **_smooth_activations(tuple(points)),
    }
    scale = np.minimum(abs(points), 1) + 1e-12
    with np.errstate(all="ignore"):
        errors = {k: np.max(abs(y - own) / (abs(own) + scale)) for k, own in candidates.items()}
    best = min(errors, key=lambda activation: np.nan_to_num(errors[activation], nan=math.inf))
    return best if errors[best] <= max(2e-6, float(jnp.finfo(x.dtype).eps) / 2) else None


@functools.lru_cache(maxsize=32)
def _smooth_activations(points: tuple[float, ...]) -> dict[Activation, np.ndarray]:
    def sigmoid(x: np.ndarray) -> np.ndarray:
        return (1 + np.tanh(x / 2)) / 2

    x = np.array(points)
    return {
        Activation("sigmoid"): sigmoid(x),
        Activation("swish", 1.0): x * sigmoid(x),
        Activation("swish", 1.702): x * sigmoid(1.702 * x),
        Activation("hard_swish"): x * np.clip(x / 6 + 0.5, 0, 1),
        Activation("gelu"): x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
        Activation("tanh_gelu"): x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    }
