"""Finds what follows a product: factors and terms for each column, a residual, an activation."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.ops.epilogue import Activation, Epilogue
from bitfold.transform.fusion.activation_pattern import find_activation
from bitfold.transform.fusion.compact import (
    Getter,
    compact,
    compact_shape,
    follow,
    reshaped,
    retrace,
    transposed,
)
from bitfold.transform.fusion.graph import Node
from bitfold.transform.fusion.steps import simple_steps

_CLAMPS = {Activation("clamp", 0, math.inf): "relu", Activation("clamp", 0, 6): "relu6"}


@dataclasses.dataclass(frozen=True)
class EpilogueMatch:
    """The operands of `terms` are `[rows, columns]`. `moves` lead from there to the last node."""

    nodes: tuple[Node, ...]
    moves: tuple[Node, ...]
    terms: tuple[tuple[str, Node], ...] = ()  # As a `Step`'s kind, or "residual".
    activation: Activation = dataclasses.field(default_factory=Activation)

    @property
    def parts(self) -> list[str]:
        kinds = {kind for kind, _ in self.terms}
        names = {"scale": {"mul", "div"}, "bias": {"add", "sub"}, "residual": {"residual"}}
        found = [name for name, own in names.items() if kinds & own]
        kind = _CLAMPS.get(self.activation, self.activation.kind)
        return found if kind == "none" else [*found, kind]

    def epilogue(self, get: Getter) -> Epilogue:
        rows, columns = self.moves[0].inputs[0].shape
        scale: Any = None
        bias: Any = None
        residual = None
        for kind, operand in self.terms:
            x = compact(operand, get).astype(jnp.float32)
            if kind == "residual":
                residual = jnp.broadcast_to(x, (rows, columns))
                continue
            x = jnp.broadcast_to(x[0], (columns,))
            if kind in ("add", "sub"):
                x = x if kind == "add" else -x
                bias = x if bias is None else bias + x
            else:
                x = x if kind == "mul" else 1 / x
                scale, bias = x if scale is None else scale * x, None if bias is None else bias * x
        return Epilogue(scale, bias, residual, self.activation)

    def result(self, y: jax.Array) -> jax.Array:
        """Returns the value of the last node, given the kernel's."""
        leaf = Node(y.shape, y.dtype)
        return compact(follow(leaf, self.moves), lambda _: y).astype(self.nodes[-1].dtype)


def find_epilogue(
    product: Node, rows: Sequence[int], columns: Sequence[int]
) -> list[EpilogueMatch]:
    """Returns ever shorter matches, down to the product alone.

    `rows` and `columns` are the product's axes that make up those of the kernel's result.
    """
    return list(_matches(product, [*rows, *columns], len(rows)))[::-1]


def find_gate(first: EpilogueMatch, second: EpilogueMatch) -> Node | None:
    """Returns the product of two results that lie alike, if nothing else reads either."""
    ends = first.nodes[-1], second.nodes[-1]
    gate = ends[0].readers[0] if ends[0].readers else None
    if not gate or gate.op != "mul" or any(end.readers != [gate] for end in ends):
        return None
    layouts = [[(m.op, m.shape, m.options) for m in each.moves] for each in (first, second)]
    return gate if layouts[0] == layouts[1] and gate.dtype == ends[0].dtype else None


def _matches(product: Node, order: Sequence[int], split: int) -> Iterator[EpilogueMatch]:
    sizes = [product.shape[dim] for dim in order]
    matrix = Node((math.prod(sizes[:split]), math.prod(sizes[split:])), product.dtype)
    unmerged = reshaped(matrix, sizes)
    moves = unmerged, transposed(unmerged, [order.index(dim) for dim in range(len(order))])
    yield (match := EpilogueMatch((product,), moves))
    for kind, node, operand, _ in simple_steps(product):
        if kind == "move":
            longer = dataclasses.replace(match, moves=(*match.moves, node))
        elif kind == "cast":
            if _undoes_rounding(match.nodes, node):
                return
            longer = match
        elif operand and (term := _term(match, kind, operand)):
            longer = dataclasses.replace(match, terms=(*match.terms, term))
        else:
            break
        match = dataclasses.replace(longer, nodes=(*match.nodes, node))
        if operand:
            yield match
    activation, nodes = find_activation(match.nodes[-1])
    if nodes:
        yield dataclasses.replace(match, nodes=(*match.nodes, *nodes), activation=activation)


def _undoes_rounding(nodes: Sequence[Node], cast: Node) -> bool:
    """A cast to half precision and back is there for its rounding."""
    return nodes[-1].dtype.itemsize < min(cast.dtype.itemsize, nodes[0].dtype.itemsize)


def _term(match: EpilogueMatch, kind: str, operand: Node) -> tuple[str, Node] | None:
    (given,), has_residual = operand.inputs, any(own == "residual" for own, _ in match.terms)
    operand = retrace(operand, match.moves)
    rows, columns = compact_shape(operand)
    # With one row, a residual is shaped as a bias. It is still added last, as it is to more rows.
    is_whole = given.size == operand.size and given.op not in ("broadcast", "reshape")
    is_whole &= len(given.shape) > 1 or bool(match.terms)
    if kind == "add" and not has_residual and (is_whole or min(rows, columns) > 1):
        return "residual", operand
    is_affine = kind in ("add", "sub") or (kind in ("mul", "div") and not has_residual)
    return (kind, operand) if is_affine and rows == 1 else None
