"""Shares out a size among weights, so that their errors cost the least at the model's output."""

import dataclasses
import heapq
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bitfold.formats import Format, packed_bytes
from bitfold.transform import Target

LEAST_BITS, MOST_BITS = 2.2, 8.5
# The formats to choose from, and their mean squared errors on standard normal weights. Rotated
# weights are close to normal, so wide groups lose less than more scales would cost.
LADDER = {
    "int2/row": 0.172,
    "int3/row": 0.0403,
    "int3/g128": 0.0361,
    "bell4/g128": 0.00759,
    "int5/g128": 0.00250,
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

Ladder = Mapping[Format, float]  # From the smallest format up.
Bundle = tuple[str, ...]


def rotated_ladder(activations: str | None = None) -> Ladder:
    return {Format.parse(f"{name}/rotated", activations): error for name, error in LADDER.items()}


@dataclasses.dataclass(frozen=True)
class Budget:
    """A size to give `quantize` in place of a format. Scales and weights left in float count."""

    bits_per_weight: float

    def __post_init__(self) -> None:
        bits = self.bits_per_weight
        if not isinstance(bits, numbers.Real) or not LEAST_BITS <= bits <= MOST_BITS:
            raise ValueError(
                f"A budget is {LEAST_BITS} to {MOST_BITS} bits a weight, not {bits!r}."
            )

    def spare_bytes(self, weights: Mapping[str, Any], least: int) -> int:
        """Returns what is left beyond the `least` bytes that these weights can take."""
        count = sum(math.prod(w.shape) for w in weights.values())
        if (spare := math.floor(self.bits_per_weight * count / 8) - least) < 0:
            raise ValueError(
                f"This model needs at least {math.ceil(800 * least / count) / 100} bits a weight, "
                f"with its scales and what stays in float, so {self.bits_per_weight} is too few."
            )
        return spare


class Allotment:
    """The formats open to each target, and the bytes that a budget leaves for them all.

    The targets of each of `bundles` get one format. Those in `fixed` are not chosen, nor counted.
    """

    def __init__(
        self,
        budget: Budget,
        weights: Mapping[str, Any],
        targets: Mapping[str, Target],
        ladder: Ladder,
        bundles: Iterable[Bundle] = (),
        fixed: Mapping[str, Format] | None = None,
    ) -> None:
        self.channels = next(iter(ladder)).channels
        self._errors: dict[Format | None, float] = {None: 0.0}
        self._errors |= ladder.items()
        self._fixed = dict(fixed or {})
        weights = {path: w for path, w in weights.items() if path not in self._fixed}
        bundle_of = {path: bundle for bundle in bundles for path in bundle}
        free = (bundle_of.get(path, (path,)) for path in targets if path in weights)
        self._options: dict[Bundle, list[tuple[int, Format | None]]] = {}
        for bundle in dict.fromkeys(free):
            own = [targets[path] for path in bundle]
            options: list[tuple[int, Format | None]] = [
                (sum(packed_bytes(w.shape, format, axes) for w, axes in own), format)
                for format in ladder
            ]
            size = sum(weights[path].nbytes for path in bundle)
            smaller = [option for option in options if option[0] < size]
            # Float is an option too, if it is as small.
            self._options[bundle] = smaller if smaller == options else [*smaller, (size, None)]
        least = sum(options[0][0] for options in self._options.values())
        least += sum(w.nbytes for path, w in weights.items() if path not in targets)
        self._spare = budget.spare_bytes(weights, least)

    def choose(self, sensitivities: Mapping[str, float]) -> dict[str, Format | None]:
        """Starts from the smallest formats, and keeps taking the step that gains most for a byte.

        A weight whose sensitivity is unknown, 0, is taken to be typical for its size.
        """
        costs = {bundle: sum(sensitivities[path] for path in bundle) for bundle in self._options}
        sizes = {bundle: options[0][0] for bundle, options in self._options.items()}
        known = [value / sizes[bundle] for bundle, value in costs.items() if value > 0]
        typical = float(np.median(known)) if known else 1.0
        chosen, spare = dict.fromkeys(self._options, 0), self._spare
        steps: list[tuple[float, Bundle, int, int]] = []

        def offer(bundle: Bundle) -> None:
            (size, format), *larger = self._options[bundle][chosen[bundle] :]
            sensitivity = costs[bundle] or typical * sizes[bundle]
            for place, (new_size, new) in enumerate(larger, chosen[bundle] + 1):
                if (gain := sensitivity * (self._errors[format] - self._errors[new])) > 0:
                    heapq.heappush(
                        steps, (-gain / max(new_size - size, 1), bundle, chosen[bundle], place)
                    )

        for bundle in chosen:
            offer(bundle)
        while steps:
            _, bundle, old, new = heapq.heappop(steps)
            extra = self._options[bundle][new][0] - self._options[bundle][old][0]
            if chosen[bundle] == old and extra <= spare:
                chosen[bundle], spare = new, spare - extra
                offer(bundle)
        formats = {p: self._options[b][place][1] for b, place in chosen.items() for p in b}
        return formats | self._fixed
