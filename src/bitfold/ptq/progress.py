"""Counts the steps of long work."""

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
            self._done += each
            if self._progress:
                self._progress(int(self._done), int(max(self._done, self._total, Fraction(1))))

    def finish(self) -> None:
        """Counts any steps that turned out not to be needed."""
        if self._done < self._total:
            list(self.count([None], self._total - self._done))
