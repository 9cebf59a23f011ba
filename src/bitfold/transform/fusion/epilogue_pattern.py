"""Finds what follows a product: factors and terms for each column, a residual, an activation."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from bitfold.ops.epilogue import MAX_EARLIER, Activation, Affine, Epilogue
from bitfold.transform.fusion.activation_pattern import find_activation
from bitfold.transform.fusion.compact import (
    Getter,
    compact,
    compact_shape,
    follow,
    origin,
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
    matrix: Node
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

    @property
    def affines(self) -> list[dict[str, tuple[str, Node]]]:
        """The terms for each column, in order, as few maps `y * scale + bias` as hold them."""
        maps: list[dict[str, tuple[str, Node]]] = [{}]
        for kind, operand in self.terms:
            if kind != "residual":
                role = "bias" if kind in ("add", "sub") else "scale"
                if role in maps[-1] or "bias" in maps[-1]:
                    maps.append({})
                maps[-1][role] = kind, operand
        return maps

    def epilogue(self, get: Getter) -> Epilogue:
        columns = self.matrix.shape[1]

        def array(kind: str, operand: Node) -> jax.Array:
            x = compact(operand, get).astype(jnp.float32)
            if kind == "residual":
                return jnp.broadcast_to(x, self.matrix.shape)
            return jnp.broadcast_to(
                (-x if kind == "sub" else 1 / x if kind == "div" else x)[0], [columns]
            )

        *earlier, last = (
            Affine(**{role: array(*term) for role, term in each.items()}) for each in self.affines
        )
        residual = next((array(*term) for term in self.terms if term[0] == "residual"), None)
        return Epilogue(last.scale, last.bias, residual, self.activation, tuple(earlier))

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
    yield (match := EpilogueMatch((product,), matrix, moves))
    for kind, node, operand, _ in simple_steps(product):
        if kind == "move":
            longer = dataclasses.replace(match, moves=(*match.moves, node))
        elif kind == "cast":
            longer = match
        elif operand and (term := _term(match, kind, operand)):
            longer = dataclasses.replace(match, terms=(*match.terms, term))
            if len(longer.affines) > MAX_EARLIER + 1:
                break
        else:
            break
        match = dataclasses.replace(longer, nodes=(*match.nodes, node))
        if operand:
            yield match
    activation, nodes = find_activation(match.nodes[-1], product.dtype)
    if nodes:
        yield dataclasses.replace(match, nodes=(*match.nodes, *nodes), activation=activation)


def _term(match: EpilogueMatch, kind: str, operand: Node) -> tuple[str, Node] | None:
    (given,), has_residual = operand.inputs, any(own == "residual" for own, _ in match.terms)
    operand = retrace(operand, match.moves)
    shape = compact_shape(operand)
    # With one row, a residual is shaped as a bias. It is still added last, as it is to more rows.
    is_whole = given.size == operand.size and given.op not in ("broadcast", "reshape")
    is_whole &= len(given.shape) > 1 or bool(match.terms)
    # A broadcast operand would have to be written out in full, so XLA adds that one.
    is_residual = origin(given)[0].size == operand.size and (is_whole or shape[0] > 1)
    if kind == "add" and is_residual and not has_residual:
        return "residual", operand
    # A bias may be added before the residual that it follows, if it is the only one there.
    fits = not has_residual or (kind in ("add", "sub") and "bias" not in match.affines[-1])
    return (
        (kind, operand) if kind in ("add", "sub", "mul", "div") and fits and shape[0] == 1 else None
    )
