"""Finds dots that share an input, such as those of a query, key and value, to run as one."""

import collections
from collections.abc import Callable, Container, Hashable, Iterator, Sequence

import jax.numpy as jnp

from bitfold._compat.jaxprs import Equation, Var, is_literal, type_of
from bitfold.transform.fusion.graph import readers_of
from bitfold.transform.rules import rearrange
from bitfold.transform.rules.products import factor

# Results of a fused call are all alive at once, so a longer list costs memory for little gain.
MAX_FUSED = 8

# Two of these, with equal options and the same input, give the same value.
_REPEATABLE = ("cast", "transpose", "reshape", "broadcast", "slice")


class DotIndex:
    """The dots of one program, by the value and the roles of the dimensions of each operand."""

    def __init__(self, eqns: Sequence[Equation], outputs: Sequence[Var]) -> None:
        self._producers = {var: eqn for eqn in eqns for var in eqn.outputs}
        self.readers = readers_of(eqns, outputs)
        self._originals: dict[Var, Var] = {}
        self._dots: dict[Hashable, list[tuple[Equation, int]]] = collections.defaultdict(list)
        seen: dict[Hashable, Var] = {}
        # Fusing a dot whose result nobody reads would keep XLA from removing it.
        for eqn in _live(eqns, outputs):
            if any(map(is_literal, eqn.inputs)):
                continue
            if eqn.op in _REPEATABLE:
                key = (eqn.op, repr(eqn.options), self._original(eqn.inputs[0]))
                self._originals[eqn.outputs[0]] = seen.setdefault(key, eqn.outputs[0])
            elif eqn.op == "dot":
                for side in (0, 1):
                    self._dots[self._key(eqn, side)].append((eqn, 1 - side))

    def sharing_input(self, eqn: Equation, side: int) -> list[tuple[Equation, int]]:
        """Dots that treat operand `side` of `eqn` as it does, with their other operand's side."""
        return [] if is_literal(eqn.inputs[side]) else self._dots.get(self._key(eqn, side), [])

    def only_reader(self, var: Var) -> Equation | None:
        """The equation that reads `var`, if it does so once and nothing else needs it."""
        readers = self.readers[var]
        return readers[0] if len(readers) == 1 else None

    def prerequisites(
        self, variables: Sequence[Var], known: Container[Var], allows: Callable[[Equation], bool]
    ) -> list[Equation] | None:
        """The equations that compute `variables` from `known`, if it `allows` them to run early."""
        order: dict[Equation, None] = {}
        pending = list(variables)
        while pending:
            if is_literal(pending[-1]) or pending[-1] in known:
                pending.pop()
                continue
            eqn = self._producers[pending[-1]]
            if eqn.has_effects or not allows(eqn):
                return None
            needed = [v for v in eqn.inputs if not is_literal(v) and v not in known]
            if missing := [v for v in needed if self._producers[v] not in order]:
                pending += missing
            else:
                order[eqn] = None
                pending.pop()
        return list(order)

    def _original(self, var: Var) -> Var:
        return self._originals.get(var, var)

    def _key(self, eqn: Equation, side: int) -> Hashable:
        return self._original(eqn.inputs[side]), factor(eqn, side)


def _live(eqns: Sequence[Equation], outputs: Sequence[Var]) -> Iterator[Equation]:
    needed = {var for var in outputs if not is_literal(var)}
    live = []
    for eqn in reversed(eqns):
        if eqn.has_effects or not needed.isdisjoint(eqn.outputs):
            needed.update(var for var in eqn.inputs if not is_literal(var))
            live.append(eqn)
    return reversed(live)


def is_cheap(eqn: Equation) -> bool:
    """Whether an equation only rearranges an array, or works out an index."""
    return eqn.op in rearrange.RULES or not any(
        jnp.issubdtype(type_of(var).dtype, jnp.inexact) for var in (*eqn.inputs, *eqn.outputs)
    )
