"""Shares out a size among weights, so that their errors cost the least at the model's output."""

import dataclasses
import heapq
import math
import numbers
from collections.abc import Mapping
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
    """The formats open to each target, and the bytes that a budget leaves for them all."""

    def __init__(
        self,
        budget: Budget,
        weights: Mapping[str, Any],
        targets: Mapping[str, Target],
        activations: str | None,
    ) -> None:
        self._errors: dict[Format | None, float] = {None: 0.0}
        ladder = [Format.parse(f"{name}/rotated", activations) for name in LADDER]
        self._errors |= zip(ladder, LADDER.values(), strict=True)
        self._options: dict[str, list[tuple[int, Format | None]]] = {
            path: [(packed_bytes(w.shape, format, axes), format) for format in ladder]
            for path, (w, axes) in targets.items()
        }
        for path, options in self._options.items():  # Float is an option too, if it is as small.
            size = weights[path].nbytes
            smaller = [option for option in options if option[0] < size]
            self._options[path] = smaller if smaller == options else [*smaller, (size, None)]
        least = sum(
            self._options[path][0][0] if path in targets else w.nbytes
            for path, w in weights.items()
        )
        self._spare = budget.spare_bytes(weights, least)

    def choose(self, sensitivities: Mapping[str, float]) -> dict[str, Format | None]:
        """Starts from the smallest formats, and keeps taking the step that gains most for a byte.

        A weight whose sensitivity is unknown, 0, is taken to be typical for its size.
        """
        sizes = {path: options[0][0] for path, options in self._options.items()}
        known = [value / sizes[path] for path, value in sensitivities.items() if value > 0]
        typical = float(np.median(known)) if known else 1.0
        chosen, spare = dict.fromkeys(self._options, 0), self._spare
        steps: list[tuple[float, str, int, int]] = []

        def offer(path: str) -> None:
            (size, format), *larger = self._options[path][chosen[path] :]
            sensitivity = sensitivities[path] or typical * sizes[path]
            for place, (new_size, new) in enumerate(larger, chosen[path] + 1):
                if (gain := sensitivity * (self._errors[format] - self._errors[new])) > 0:
                    heapq.heappush(
                        steps, (-gain / max(new_size - size, 1), path, chosen[path], place)
                    )

        for path in chosen:
            offer(path)
        while steps:
            _, path, old, new = heapq.heappop(steps)
            extra = self._options[path][new][0] - self._options[path][old][0]
            if chosen[path] == old and extra <= spare:
                chosen[path], spare = new, spare - extra
                offer(path)
        return {path: self._options[path][place][1] for path, place in chosen.items()}
