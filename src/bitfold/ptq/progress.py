"""Counts the steps of long work."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
Progress = Callable[[int, int], None]  # Takes the steps done and their total.


class StepCounter:
    """After each item of the loops that it counts, calls `tidy` and then `progress`."""

    def __init__(
        self, progress: Progress | None = None, tidy: Callable[[], None] = lambda: None
    ) -> None:
        self._progress, self._tidy, self._done, self._total = progress, tidy, 0, 0

    def expect(self, steps: int) -> None:
        self._total += steps

    def count(self, items: Iterable[T], tidies: bool = True) -> Iterator[T]:
        for item in items:
            yield item
            if tidies:
                self._tidy()
            self._done += 1
            if self._progress:
                self._progress(self._done, max(self._done, self._total))
