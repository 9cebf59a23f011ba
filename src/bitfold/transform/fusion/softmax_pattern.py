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
    is_safe: bool  # Whether a row of -infinity gives zeros, as in PyTorch, rather than NaN.


def find_softmax(scores: Node) -> Softmax | None:
    for nodes in descendants(scores):
        if any(node.op == "dot" for node in nodes):
            break
        if (function := row_function(scores, nodes)) and len({*function.others.values()}) < 2:
            mask = next(iter(function.others), None)
            symbols = {root: _MASK for root, _ in function.others.values() if root.dtype == bool}
            spellings = _spellings(bool(mask))
            if bool(symbols) == bool(mask) and (term := function.term(symbols)) in spellings:
                order = function.order
                moves = [] if order == sorted(order) else [transposed(scores, order)]
                mask = mask and follow(broadcast(mask, scores.shape), moves)
                return Softmax(nodes, moves, order.index(function.axis), mask, spellings[term])
    return None


@functools.cache
def _spellings(is_masked: bool) -> dict[Term, bool]:
    """Returns whether each is safe."""
    x = where(_MASK, X, -math.inf) if is_masked else X
    shifted = x - call("reduce_max", x)
    weights = call("exp", shifted)
    summed = [weights, where(_MASK, weights, 0)] if is_masked else [weights]
    plain = [
        spelling
        for total in (call("reduce_sum", each) for each in summed)
        for spelling in (weights / total, call("exp", shifted - call("log", total)))
    ]
    is_hidden = call("eq", x, -math.inf)
    tests = call("reduce_and", is_hidden), call("not", call("reduce_or", call("not", is_hidden)))
    safe = (where(is_empty, 0, spelling) for is_empty in tests for spelling in plain)
    return dict.fromkeys(plain, False) | dict.fromkeys(safe, True)
