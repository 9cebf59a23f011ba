"""Finds what follows a product: factors and terms for each column, a residual, an activation."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
_ROLES = {"mul": "scale", "div": "scale", "add": "bias", "sub": "bias"}  # By a `Step`'s kind.


@dataclasses.dataclass(frozen=True)
class EpilogueMatch:
    """Operands are `[rows, columns]`, and `moves` lead from there to the last node.

    Each of `affines` is a map `y * scale + bias`, which has a step's kind and operand for a role.

    If the product is split, the match has only its columns from `start` on. The operands of steps
    before the split still have them all.
    """

    nodes: tuple[Node, ...]
    moves: tuple[Node, ...]
    affines: tuple[dict[str, tuple[str, Node]], ...] = ({},)
    residual: Node | None = None
    activation: Activation = dataclasses.field(default_factory=Activation)
    start: int | None = None

    @property
    def matrix(self) -> Node:
        return self.moves[0].inputs[0]

    @property
    def parts(self) -> list[str]:
        found = [role for role in Affine._fields if any(role in each for each in self.affines)]
        found += [] if self.start is None else ["split"]
        found += ["residual"] if self.residual else []
        kind = _CLAMPS.get(self.activation, self.activation.kind)
        return found if kind == "none" else [*found, kind]

    def epilogue(self, get: Getter) -> Epilogue:
        def values(operand: Node, shape: Sequence[int]) -> Any:
            if operand.scalar is not None:  # XLA would write out a broadcast at every call.
                return np.full(shape, operand.scalar, np.float32)
            x = compact(operand, get)  # Half precision stays, since a cast takes a GPU a launch.
            return jnp.broadcast_to(x if operand.is_float else x.astype(jnp.float32), shape)

        def row(kind: str, operand: Node) -> jax.Array:
            x = values(operand, (1, operand.shape[1])).reshape(-1)
            with np.errstate(all="ignore"):
                return -x if kind == "sub" else 1 / x.astype(np.float32) if kind == "div" else x

        *earlier, last = (
            Affine(**{role: row(*term) for role, term in each.items()}) for each in self.affines
        )
        residual = values(self.residual, self.matrix.shape) if self.residual else None
        return Epilogue(*last, residual, self.activation, tuple(earlier), self.start or 0)

    def result(self, y: jax.Array) -> jax.Array:
        """Returns the value of the last node, given the kernel's."""
        leaf = Node(y.shape, y.dtype)
        return compact(follow(leaf, self.moves), lambda _: y).astype(self.nodes[-1].dtype)


def bare_product(product: Node, rows: Sequence[int], columns: Sequence[int]) -> EpilogueMatch:
    """`rows` and `columns` are the product's axes that make up those of the kernel's result."""
    return EpilogueMatch((product,), moves_from_matrix(product.shape, rows, columns, product.dtype))


def moves_from_matrix(
    shape: Sequence[int], rows: Sequence[int], columns: Sequence[int], dtype: Any
) -> tuple[Node, Node]:
    """Returns the moves that give an array of `shape`, from the matrix `[rows, columns]`."""
    order = [*rows, *columns]
    matrix = Node(tuple(math.prod(shape[dim] for dim in dims) for dims in (rows, columns)), dtype)
    unmerged = reshaped(matrix, [shape[dim] for dim in order])
    return unmerged, transposed(unmerged, [order.index(dim) for dim in range(len(order))])


def find_epilogue(first: EpilogueMatch) -> list[EpilogueMatch]:
    """Returns ever shorter matches that continue `first`, down to that one."""
    steps = [first, *linear_steps(first)]
    found = [first, *(match for match in steps[1:] if match.nodes[-1].op in _ROLES)]
    last = steps[-1]
    activation, nodes = find_activation(last.nodes[-1], first.matrix.dtype)
    if nodes:
        found.append(dataclasses.replace(last, nodes=(*last.nodes, *nodes), activation=activation))
    return found[::-1]


def linear_steps(match: EpilogueMatch) -> Iterator[EpilogueMatch]:
    """Yields the match after each further move, cast, factor or term."""
    for kind, node, operand, _ in simple_steps(match.nodes[-1]):
        if kind == "move":
            match = dataclasses.replace(match, moves=(*match.moves, node))
        elif operand and kind in _ROLES and (longer := _with_term(match, kind, operand)):
            match = longer
        elif kind != "cast":
            return
        yield (match := dataclasses.replace(match, nodes=(*match.nodes, node)))


def find_gate(first: EpilogueMatch, second: EpilogueMatch) -> Node | None:
    """Returns the product of two results that lie alike, if nothing else reads either."""
    ends = first.nodes[-1], second.nodes[-1]
    gate = ends[0].readers[0] if ends[0].readers else None
    if not gate or gate.op != "mul" or any(end.readers != [gate] for end in ends):
        return None
    layouts = [[(m.op, m.shape, m.options) for m in each.moves] for each in (first, second)]
    return gate if layouts[0] == layouts[1] and gate.dtype == ends[0].dtype else None


def _with_term(match: EpilogueMatch, kind: str, operand: Node) -> EpilogueMatch | None:
    (given,), role, last = operand.inputs, _ROLES[kind], match.affines[-1]
    if match.start is not None and _follows(given, match.nodes[0]):
        return None  # It is another part of the same product.
    operand = retrace(operand, match.moves)
    is_by_column = compact_shape(operand)[0] == 1
    # With one row, a residual is shaped as a bias. It is still added last, as it is to more rows.
    is_whole = given.size == operand.size and given.op not in ("broadcast", "reshape")
    is_whole &= len(given.shape) > 1 or bool(match.parts)
    # A broadcast operand would have to be written out in full, so XLA adds that one.
    is_residual = origin(given)[0].size == operand.size and (is_whole or not is_by_column)
    if kind == "add" and is_residual and not match.residual:
        return dataclasses.replace(match, residual=operand)
    is_new = role in last or "bias" in last
    # A bias may be added before the residual that it follows, if it is the only one there.
    if not is_by_column or (match.residual and (is_new or role != "bias")):
        return None
    term = {role: (kind, operand)}
    affines = (*match.affines, term) if is_new else (*match.affines[:-1], last | term)
    return dataclasses.replace(match, affines=affines) if len(affines) <= MAX_EARLIER + 1 else None


def _follows(node: Node, earlier: Node) -> bool:
    """Whether a node is computed from another."""
    seen, pending = {node}, [node]
    while pending and earlier not in seen:
        later = {x for x in pending.pop().inputs if x.position >= earlier.position} - seen
        seen |= later
        pending += later
    return earlier in seen
