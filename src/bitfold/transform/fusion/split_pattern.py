"""Finds a product that is only split into ranges of columns, as a joined q, k and v is."""

import dataclasses
from collections.abc import Iterator

from bitfold.transform.fusion.compact import reshaped
from bitfold.transform.fusion.epilogue_pattern import EpilogueMatch, linear_steps, moves_from_matrix
from bitfold.transform.fusion.graph import MOVES, Node
from bitfold.transform.fusion.siblings import MAX_FUSED
from bitfold.transform.rules import rearrange
from bitfold.transform.views.view import Piece, Unsupported, View, simplify

_CUTS = ("slice", "split", "unstack")


def find_parts(product: EpilogueMatch) -> list[EpilogueMatch]:
    """Returns a match that ends at each part, in the order of their columns, or none at all."""
    *_, whole = product, *linear_steps(product)
    try:
        parts = sorted(_parts(whole), key=lambda part: part.start or 0)
    except Unsupported:
        return []
    bounds = [(part.start or 0) + size for part in parts for size in (0, part.matrix.shape[1])]
    is_disjoint = bounds == sorted(bounds)
    return parts if is_disjoint and len(parts) <= MAX_FUSED and not whole.residual else []


def _parts(whole: EpilogueMatch) -> Iterator[EpilogueMatch]:
    for node in whole.nodes[-1].readers:
        if node and node.op in _CUTS and node.size:
            yield _part(whole, node)
        elif node and node.op in MOVES:
            nodes, moves = (*whole.nodes, node), (*whole.moves, node)
            yield from _parts(dataclasses.replace(whole, nodes=nodes, moves=moves))
        else:
            raise Unsupported


def _part(whole: EpilogueMatch, cut: Node) -> EpilogueMatch:
    """Follows a view of the kernel's result through the moves, to see which elements are cut."""
    view, (rows, columns) = View.whole(0, whole.matrix), whole.matrix.shape
    for move in whole.moves:
        if move.op == "reshape":
            view = view.reshape(move.shape)
        else:
            view = view.group(*([dim] for dim in move.options["order"]))
    view = rearrange.RULES[cut.op](view, **cut.options)[cut.index]
    pieces, count = [piece for dim in view.dims for piece in dim], cut.size // rows
    stored = sorted(pieces, key=lambda piece: (piece.axis, -piece.stride))
    is_range = simplify(stored) == simplify([Piece(0, 1, rows), Piece(1, 1, count)])
    if not is_range or not 0 < count < columns:
        raise Unsupported
    down, across = ([pieces.index(p) for p in stored if p.axis == axis] for axis in (0, 1))
    moves = moves_from_matrix([piece.size for piece in pieces], down, across, whole.matrix.dtype)
    return dataclasses.replace(
        whole,
        nodes=(*whole.nodes, cut),
        moves=(*moves, reshaped(moves[-1], cut.shape)),
        start=view.starts[1],
    )
