"""Finds the nodes that follow a value, and checks that they treat each of its rows alone."""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from bitfold.transform.fusion.compact import AxisMap, full_axes, origin, source_axes
from bitfold.transform.fusion.graph import REDUCTIONS, Node
from bitfold.transform.fusion.terms import Term, X, terms_of

_MAX_NODES = 40


def descendants(start: Node) -> Iterator[list[Node]]:
    """Yields ever more of the nodes after `start`, whenever only the last has other readers."""
    found: list[Node] = []
    waiting: list[tuple[int, Node]] = []
    node: Node | None = start
    while node and len(found) < _MAX_NODES:
        for reader in node.readers:
            if reader is None:
                return
            if all(reader is not other for _, other in waiting):
                heapq.heappush(waiting, (reader.position, reader))
        if not waiting:
            return
        found.append(node := heapq.heappop(waiting)[1])
        if not waiting:
            yield list(found)


class RowFunction(NamedTuple):
    """Nodes that treat each row of `x` alone. Its rows run along `axis`.

    Attributes:
      others: What they read besides `x` and scalars, each with its `origin`, in the axes of `x`.
      order: The result's axes are those of `x` in this order.
    """

    x: Node
    nodes: Sequence[Node]
    axis: int
    others: Mapping[Node, tuple[Node, AxisMap]]
    order: list[int]

    def term(self, symbols: Mapping[Node, Term]) -> Term:
        """Returns the last node's term, given a symbol for the node behind each of `others`."""
        others = {node: symbols[root] for node, (root, _) in self.others.items()}
        share = 1 / self.x.shape[self.axis]  # The factor of a mean.
        return terms_of(self.nodes, {self.x: X, **others}, self.x.dtype, [share])[self.nodes[-1]]


def row_function(x: Node, nodes: Sequence[Node]) -> RowFunction | None:
    """Follows the axes of `x` through the nodes. A sum broadcast the wrong way is refused here."""
    axes = {x: (whole := full_axes(x))}
    reduced: set[int | None] = set()
    others: dict[Node, tuple[Node, AxisMap]] = {}
    for node in nodes:
        given = [axes[operand] for operand in node.inputs if operand in axes]
        if node.op in REDUCTIONS and len(node.options.get("axes", ())) == 1:
            (dim,) = node.options["axes"]
            reduced.add(given[0][dim])
            axes[node] = (*given[0][:dim], *given[0][dim + 1 :])
        elif (sources := source_axes(node)) is not None:
            axes[node] = tuple(None if dim is None else given[0][dim] for dim in sources)
        elif node.is_elementwise:
            along = [{*dims} - {None} for dims in zip(*filter(None, given), strict=True)]
            named = [dim for dims in along for dim in dims]
            if any(len(dims) > 1 for dims in along) or len(named) != len({*named}):
                return None
            axes[node] = tuple(next(iter(dims), None) for dims in along)
            read = [
                operand for operand in node.inputs if not (operand in axes or operand.is_scalar)
            ]
            is_aligned = len(axes[node]) == len(whole) and all(
                own in (None, dim) for own, dim in zip(axes[node], whole, strict=True)
            )
            if read and not is_aligned:
                return None
            others |= {operand: origin(operand) for operand in read}
        else:
            return None
    last = nodes[-1]
    if len(reduced) != 1 or (axis := reduced.pop()) is None:
        return None
    ones = (dim for dim, own in enumerate(whole) if own is None)
    order = [next(ones, -1) if dim is None else dim for dim in axes[last]]
    is_whole = sorted(order) == [*range(len(whole))] and last.size == x.size and last.is_float
    return RowFunction(x, nodes, axis, others, order) if is_whole else None
