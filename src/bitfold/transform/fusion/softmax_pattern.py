"""Finds a softmax, which may take a mask of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.probing import AxisMap, RowFunction, descendants, row_function


class Softmax(NamedTuple):
    """Where its boolean `mask` is false, a score is hidden or else its weight is dropped."""

    nodes: Sequence[Node]
    axis: int
    mask: Node | None  # The node behind it, with the axes in `mask_axes`.
    mask_axes: AxisMap
    drops: bool
    empty_is_nan: bool  # What a row that has no score above -infinity gives, or else 0.


def find_softmax(scores: Node, is_masked: bool) -> Softmax | None:
    """`is_masked` says that whole rows of scores may be far below 0."""
    found = None
    for nodes in descendants(scores):
        if any(node.op == "dot" for node in nodes):
            break
        if function := row_function(scores, nodes):
            found = _as_softmax(function, is_masked) or found
    return found


def _as_softmax(function: RowFunction, is_masked: bool) -> Softmax | None:
    scores, nodes, axis, others = function
    mask, mask_axes = next(iter(others.values()), (None, ()))
    if len({*others.values()}) > 1 or (mask and mask.dtype != bool):
        return None
    rng, keys = np.random.default_rng(0), scores.shape[axis]
    # Rows of several spreads and offsets, then some that are partly or wholly masked.
    x = rng.normal(size=(9, keys)) * np.c_[[0.01, 1, 4, 12, 1, 1, 1, 1, 1]]
    x += np.c_[[0, 0, 0, 0, -60, 60, 0, 0, 0]]
    if is_masked:
        x[6, 1::2], x[7], x[8] = -np.inf, -1e9, -np.inf
    seen = rng.random(x.shape) < 0.6
    seen[:, 0], seen[2] = True, False
    x[5, -1], seen[5, -1] = 260, False  # The largest by far is one that the mask hides.
    x, seen = x.astype(np.float32), seen | (mask is None)
    y = function.run(x, {mask: seen} if mask else {})
    for drops in (False, True):
        hidden = x if drops else np.where(seen, x, -np.inf)
        with np.errstate(all="ignore"):
            weights = np.exp(hidden - hidden.max(1, keepdims=True))
            weights *= seen / weights.sum(1, keepdims=True)
        is_empty = np.isneginf(hidden).all(1)
        # A row with nothing in its mask decides. What the mask lets through may still be NaN.
        empty = y[np.argmax(is_empty)] if is_empty.any() else np.zeros(1)
        is_close = np.allclose(y[~is_empty], weights[~is_empty], rtol=2e-5, atol=1e-12)
        if is_close and drops and is_empty.any() and not np.nan_to_num(y[is_empty]).any():
            return Softmax(nodes, axis, mask, mask_axes, drops, bool(np.isnan(empty).all()))
        if is_close and (np.isnan(empty).all() or not empty.any()):
            return Softmax(nodes, axis, mask, mask_axes, drops, bool(empty.any()))
    return None
