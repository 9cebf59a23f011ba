"""Finds dots that share an input, such as those of a query, key and value, to run as one."""

import collections
import itertools
from collections.abc import Container, Hashable, Iterator, Sequence

import jax.numpy as jnp

from bitfold.transform import rearrange
from bitfold.transform.jaxprs import Step, Var, is_literal
from bitfold.transform.products import factor

# Results of a fused call are all alive at once, so a longer list costs memory for little gain.
MOST_FUSED = 8

# Two of these, with equal options and the same input, give the same value.
_REPEATABLE = ("cast", "transpose", "reshape", "broadcast", "slice")


class Siblings:
    """The dots of one program, by the value and the roles of the dimensions of each operand."""

    def __init__(self, steps: Sequence[Step], outputs: Sequence[Var]) -> None:
        self._producers = {var: step for step in steps for var in step.outputs}
        self._readers: dict[Var, list[Step | None]] = collections.defaultdict(list)
        for reader, variables in [*((step, step.inputs) for step in steps), (None, outputs)]:
            for var in itertools.filterfalse(is_literal, variables):
                self._readers[var].append(reader)
        self._originals: dict[Var, Var] = {}
        self._dots: dict[Hashable, list[tuple[Step, int]]] = collections.defaultdict(list)
        seen: dict[Hashable, Var] = {}
        # Fusing a dot whose result nobody reads would keep XLA from removing it.
        for step in _live(steps, outputs):
            if any(map(is_literal, step.inputs)):
                continue
            if step.op in _REPEATABLE:
                key = (step.op, repr(step.options), self._original(step.inputs[0]))
                self._originals[step.outputs[0]] = seen.setdefault(key, step.outputs[0])
            elif step.op == "dot":
                for side in (0, 1):
                    self._dots[self._key(step, side)].append((step, 1 - side))

    def of(self, step: Step, side: int) -> list[tuple[Step, int]]:
        """Dots that treat operand `side` of `step` as it does, with their other operand's side."""
        return [] if is_literal(step.inputs[side]) else self._dots.get(self._key(step, side), [])

    def only_reader(self, var: Var) -> Step | None:
        """The step that reads `var`, if it does so once and nothing else needs it."""
        readers = self._readers[var]
        return readers[0] if len(readers) == 1 else None

    def prerequisites(self, var: Var, known: Container[Var]) -> list[Step] | None:
        """The steps that compute `var` from `known`, or None if any is too costly to run early."""
        order: dict[Step, None] = {}
        pending = [var]
        while pending:
            if is_literal(pending[-1]) or pending[-1] in known:
                pending.pop()
                continue
            step = self._producers[pending[-1]]
            if not _is_cheap(step):
                return None
            needed = [v for v in step.inputs if not is_literal(v) and v not in known]
            if missing := [v for v in needed if self._producers[v] not in order]:
                pending += missing
            else:
                order[step] = None
                pending.pop()
        return list(order)

    def _original(self, var: Var) -> Var:
        return self._originals.get(var, var)

    def _key(self, step: Step, side: int) -> Hashable:
        return self._original(step.inputs[side]), factor(step, side)


def _live(steps: Sequence[Step], outputs: Sequence[Var]) -> Iterator[Step]:
    needed = {var for var in outputs if not is_literal(var)}
    live = []
    for step in reversed(steps):
        if step.has_effects or not needed.isdisjoint(step.outputs):
            needed.update(var for var in step.inputs if not is_literal(var))
            live.append(step)
    return reversed(live)


def _is_cheap(step: Step) -> bool:
    """Whether a step only rearranges an array, or works out an index."""
    if step.has_effects:
        return False
    return step.op in rearrange.RULES or not any(
        jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in (*step.inputs, *step.outputs)
    )
