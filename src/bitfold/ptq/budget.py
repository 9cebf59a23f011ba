"""Bit allocation: shares out a size among weights, so that their errors cost the least."""

import dataclasses
import heapq
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.packing import packed_bytes
from bitfold.transform.planning import Plan

MIN_BITS, MAX_BITS = 2.1, 8.5
# The formats to choose from, and their mean squared errors on standard normal weights. Rotated
# weights are close to normal, so wide groups lose less than more scales would cost.
ROTATED_ERRORS = {
    "trellis2/row": 0.0980,
    "trellis3/row": 0.0250,
    "trellis4/row": 0.00652,
    "trellis5/row": 0.00163,
    "int6/g128": 0.000619,
    "int7/g128": 0.000154,
    "int8/g128": 0.0000384,
    "int8": 0.0000245,
}
# The same for the formats that other tools hold. They have no rotation, and so need small groups.
PLAIN_ERRORS = {
    "int2": 0.127,
    "int3": 0.0277,
    "mxfp4": 0.0125,
    "int4": 0.00667,
    "nl4": 0.00544,
    "int5": 0.00163,
    "int6": 0.000400,
    "int7": 0.0000990,
    "int8": 0.0000245,
}

Candidates = Mapping[Format, float]  # The formats to choose from, smallest first, and their errors.
Choices = Mapping[str, Format | str]  # By path: a weight's format, or why it stays in float.
Group = tuple[str, ...]  # The paths of weights that must share a format.


def candidates_of(errors: Mapping[str, float], suffix: str, activations: str | None) -> Candidates:
    return {Format.parse(name + suffix, activations): error for name, error in errors.items()}


@dataclasses.dataclass(frozen=True)
class Budget:
    """A size to give `quantize` in place of a format. Scales and weights left in float count."""

    bits_per_weight: float

    def __post_init__(self) -> None:
        bits = self.bits_per_weight
        if not isinstance(bits, numbers.Real) or not MIN_BITS <= bits <= MAX_BITS:
            raise InputError(f"A budget is {MIN_BITS} to {MAX_BITS} bits a weight, not {bits!r}.")

    def spare_bytes(self, weights: Mapping[str, Any], least: int) -> int:
        """Returns what is left beyond the `least` bytes that these weights can take."""
        count = sum(math.prod(w.shape) for w in weights.values())
        if (spare := math.floor(self.bits_per_weight * count / 8) - least) < 0:
            raise InputError(
                f"This model needs at least {math.ceil(800 * least / count) / 100} bits a weight, "
                f"with its scales and what stays as it is, so {self.bits_per_weight} is too few."
            )
        return spare


class BitAllocation:
    """The formats open to each of a plan's targets, and the bytes that a budget leaves for them.

    Args:
        groups: The weights of each get one format.
        fixed: Choices that are already made. Those that are packed do not count toward the budget.
    """

    def __init__(
        self,
        budget: Budget,
        plan: Plan,
        candidates: Candidates,
        groups: Iterable[Group] = (),
        fixed: Choices | None = None,
    ) -> None:
        self.channels = next(iter(candidates)).channels
        self._errors: dict[Format | None, float] = {None: 0.0}
        self._errors |= candidates.items()
        self._fixed = dict(fixed or {})
        self.paths = [p for p in plan.targets if not isinstance(self._fixed.get(p), str)]
        free = [path for path in plan.targets if path not in self._fixed]
        group_of = {path: group for group in groups for path in group}
        self._options: dict[Group, list[tuple[int, Format | None]]] = {}
        for group in dict.fromkeys(group_of.get(path, (path,)) for path in free):
            own = [plan.targets[path] for path in group]
            options: list[tuple[int, Format | None]] = [
                (sum(packed_bytes(w.shape, format, axes) for w, axes in own), format)
                for format in candidates
            ]
            size = sum(map(plan.float_bytes, group))
            smaller = [option for option in options if option[0] < size]
            # Float is an option too, if it is as small.
            self._options[group] = smaller if smaller == options else [*smaller, (size, None)]
        least = sum(options[0][0] for options in self._options.values())
        least += sum(map(plan.float_bytes, plan.weights.keys() - self.paths))
        counted = plan.weights.keys() - (self._fixed.keys() & self.paths)
        self._spare = budget.spare_bytes({path: plan.weights[path] for path in counted}, least)

    def choose(self, sensitivities: Mapping[str, float]) -> Choices:
        """Starts from the smallest formats, and keeps taking the step that gains most for a byte.

        A weight whose sensitivity is 0, for unknown, is taken to be typical for its size.
        """
        costs = {group: sum(sensitivities[path] for path in group) for group in self._options}
        sizes = {group: options[0][0] for group, options in self._options.items()}
        known = [value / sizes[group] for group, value in costs.items() if value > 0]
        typical = float(np.median(known)) if known else 1.0
        chosen, spare = dict.fromkeys(self._options, 0), self._spare
        steps: list[tuple[float, Group, int, int]] = []

        def offer(group: Group) -> None:
            (size, format), *larger = self._options[group][chosen[group] :]
            sensitivity = costs[group] or typical * sizes[group]
            for place, (new_size, new) in enumerate(larger, chosen[group] + 1):
                if (gain := sensitivity * (self._errors[format] - self._errors[new])) > 0:
                    priority = -gain / max(new_size - size, 1)
                    heapq.heappush(steps, (priority, group, chosen[group], place))

        for group in chosen:
            offer(group)
        while steps:
            _, group, old, new = heapq.heappop(steps)
            extra = self._options[group][new][0] - self._options[group][old][0]
            if chosen[group] == old and extra <= spare:
                chosen[group], spare = new, spare - extra
                offer(group)
        formats = {group: self._options[group][place][1] for group, place in chosen.items()}
        choices = {p: f or "no smaller when packed" for group, f in formats.items() for p in group}
        return choices | self._fixed
