"""Counts the steps of long work."""

import math
from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from typing import TypeVar

T = TypeVar("T")
Progress = Callable[[int, int], None]  # Takes the steps done and their total.


class StepCounter:
    """Calls `tidy` and then `progress` as work advances. A step is as long as encoding a weight."""

    def __init__(
        self, progress: Progress | None = None, tidy: Callable[[], None] = lambda: None
    ) -> None:
        self._progress, self.tidy = progress, tidy
        self._done = self._total = Fraction()

    def expect(self, steps: Fraction | int) -> None:
        self._total += steps

    def count(
        self, items: Iterable[T], each: Fraction | int = 1, tidies: bool = True
    ) -> Iterator[T]:
        for item in items:
            yield item
            if tidies:
                self.tidy()
            self._advance(self._done + each)

    def finish(self) -> None:
        """Counts any steps that turned out not to be needed."""
        self._advance(Fraction(math.ceil(max(self._done, self._total))))

    def _advance(self, done: Fraction) -> None:
        steps, self._done = range(int(self._done) + 1, int(done) + 1), done
        if self._progress:
            for step in steps:
                self._progress(step, max(step, math.ceil(self._total)))
