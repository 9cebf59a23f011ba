"""Bit allocation: shares out a size among weights, so that their errors cost the least."""

import dataclasses
import heapq
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.packing import matrix_sizes, packed_bytes
from bitfold.ptq.tiering import Tier
from bitfold.transform.planning import Plan

MIN_BITS, MAX_BITS = 2.1, 8.5
_CURVATURE = 4  # The loss grows faster than the squared error, which shows at 2 bits.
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
# By path: a weight's format or tiers, or why it stays in float.
Choices = Mapping[str, Format | tuple[Tier, ...] | str]
Group = tuple[str, ...]  # The paths of weights that must share a format.
_Options = list[tuple[int, Format | None]]  # Each one's bytes, smallest first. None is float.


class Sensitivity(NamedTuple):
    """The loss that a weight adds for each unit of relative squared error. 0 is unknown."""

    whole: float
    tiers: Sequence[tuple[int, float]] = ()  # If it may have tiers: their columns, and the same.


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
        knows_frequencies: Whether the data shows which tokens are common. If not, a table gets one
            width, and a tier only to hold its mean.
    """

    def __init__(
        self,
        budget: Budget,
        plan: Plan,
        candidates: Candidates,
        groups: Iterable[Group] = (),
        fixed: Choices | None = None,
        knows_frequencies: bool = True,
    ) -> None:
        self._knows_frequencies = knows_frequencies
        self.channels = next(iter(candidates)).channels
        self._errors: dict[Format | None, float] = {None: 0.0}
        self._errors |= {f: error * (1 + _CURVATURE * error) for f, error in candidates.items()}
        self._targets, self._fixed = plan.targets, dict(fixed or {})
        self.paths = [p for p in plan.targets if not isinstance(self._fixed.get(p), str)]
        free = [path for path in plan.targets if path not in self._fixed]
        group_of = {path: group for group in groups for path in group}
        self._options: dict[Group, _Options] = {}
        for group in dict.fromkeys(group_of.get(path, (path,)) for path in free):
            own = [plan.targets[path] for path in group]
            options: _Options = [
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

    def choose(self, sensitivities: Mapping[str, Sensitivity]) -> Choices:
        """A weight whose sensitivity is unknown is taken to be typical for its size."""
        options, spare = self._options, self._spare
        costs = {group: sum(sensitivities[path].whole for path in group) for group in options}
        known = [cost / options[group][0][0] for group, cost in costs.items() if cost > 0]
        typical = float(np.median(known)) if known else 1.0
        items: dict[Any, tuple[float, _Options]] = {}
        sizes: dict[Group, list[int]] = {}  # Of each one's tiers.
        for group, own in options.items():
            can_be_float = own[-1][1] is None  # Then some formats would make it larger.
            tiers = () if can_be_float else sensitivities[group[0]].tiers
            if tiers and not self._knows_frequencies:
                tiers = [(sum(n for n, _ in tiers), sum(cost for _, cost in tiers))]
            sizes[group] = [columns for columns, _ in tiers]
            parts = [(cost, self._tier_options(group[0], columns)) for columns, cost in tiers]
            # Each tier has a mean and channel scales, which the smallest budgets cannot afford.
            if parts and (extra := sum(each[0][0] for _, each in parts) - own[0][0]) <= spare:
                spare -= extra
                items |= {(group, place): part for place, part in enumerate(parts)}
            else:
                items[group] = costs[group] or typical * own[0][0], own
        formats = dict(zip(items, self._share_out([*items.values()], spare), strict=True))

        def choice(group: Group) -> Any:
            if group in formats:
                return formats[group] or "no smaller when packed"
            runs = itertools.groupby(enumerate(sizes[group]), lambda tier: formats[group, tier[0]])
            return tuple(Tier(sum(columns for _, columns in run), format) for format, run in runs)

        return {path: choice(group) for group in options for path in group} | self._fixed

    def _tier_options(self, path: str, columns: int) -> _Options:
        weight, axes = self._targets[path]
        depth = matrix_sizes(weight.shape, axes)[2]
        return [(packed_bytes((depth, columns), f) + 4 * depth, f) for f in self._errors if f]

    def _share_out(self, items: Sequence[tuple[float, _Options]], spare: int) -> list[Any]:
        """From the smallest formats on, keeps taking the step that gains most for a byte."""
        chosen = [0] * len(items)
        steps: list[tuple[float, int, int, int]] = []

        def offer(item: int) -> None:
            sensitivity, options = items[item]
            (size, format), *larger = options[chosen[item] :]
            for place, (new_size, new) in enumerate(larger, chosen[item] + 1):
                if (gain := sensitivity * (self._errors[format] - self._errors[new])) > 0:
                    priority = -gain / max(new_size - size, 1)
                    heapq.heappush(steps, (priority, item, chosen[item], place))

        for item in range(len(items)):
            offer(item)
        while steps:
            _, item, old, new = heapq.heappop(steps)
            extra = items[item][1][new][0] - items[item][1][old][0]
            if chosen[item] == old and extra <= spare:
                chosen[item], spare = new, spare - extra
                offer(item)
        return [options[place][1] for (_, options), place in zip(items, chosen, strict=True)]
