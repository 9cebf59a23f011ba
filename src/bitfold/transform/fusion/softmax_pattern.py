"""Finds a softmax, which may take a mask of its own."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from bitfold.transform.fusion.compact import broadcast, follow, transposed
from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.rows import descendants, row_function
from bitfold.transform.fusion.terms import Term, X, call, where

_MASK = Term("mask")


class Softmax(NamedTuple):
    """Where its boolean `mask` is false, a score counts as -infinity."""

    nodes: Sequence[Node]
    moves: Sequence[Node]  # From the scores to the result, since `vmap` may transpose between them.
    axis: int  # Of the result.
    mask: Node | None  # Shaped as the result.


def find_softmax(scores: Node) -> Softmax | None:
    for nodes in descendants(scores):
        if any(node.op == "dot" for node in nodes):
            break
        if (function := row_function(scores, nodes)) and len({*function.others.values()}) < 2:
            mask = next(iter(function.others), None)
            symbols = {root: _MASK for root, _ in function.others.values() if root.dtype == bool}
            if bool(symbols) == bool(mask) and function.term(symbols) in _spellings(bool(mask)):
                order = function.order
                moves = [] if order == sorted(order) else [transposed(scores, order)]
                mask = mask and follow(broadcast(mask, scores.shape), moves)
                return Softmax(nodes, moves, order.index(function.axis), mask)
    return None


@functools.cache
def _spellings(is_masked: bool) -> list[Term]:
    x = where(_MASK, X, -math.inf) if is_masked else X
    shifted = x - call("reduce_max", x)
    weights = call("exp", shifted)
    summed = [weights, where(_MASK, weights, 0)] if is_masked else [weights]
    return [
        spelling
        for total in (call("reduce_sum", each) for each in summed)
        for spelling in (weights / total, call("exp", shifted - call("log", total)))
    ]
