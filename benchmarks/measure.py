"""Interleaved timing, and tables of results."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax

Key = TypeVar("Key")
Timer = Callable[[], float]  # Does the work once, and returns the seconds that count.


def timed(work: Callable[[], object]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return timer


def warm(function: Callable[[], object], seconds: float = 0.15) -> Timer:
    """Returns a timer that warms up, and gives the median of the calls that fit in some time."""
    once = timed(lambda: jax.block_until_ready(function()))

    def timer() -> float:
        once()
        times = [once()]
        while sum(times) < seconds:
            times.append(once())
        return statistics.median(times)

    return timer


def race(timers: Mapping[Key, Timer], rounds: int) -> dict[Key, float]:
    """Returns median seconds. The timers take turns, so that noise falls on all alike."""
    runs: dict[Key, list[float]] = {name: [] for name in timers}
    for _ in range(rounds + 1):
        for name, timer in timers.items():
            time.sleep(0.1)  # Until the last one's threads have stopped spinning.
            runs[name].append(timer())
    return {name: statistics.median(seconds[1:]) for name, seconds in runs.items()}


class Table:
    """Prints Markdown, a row as soon as it is known."""

    def __init__(self, title: str, *columns: str) -> None:
        print(f"\n{title}\n")
        self.add(columns)
        self.add(["---"] * len(columns))

    def add(self, cells: Sequence[object]) -> None:
        print("|", " | ".join(map(str, cells)), "|", flush=True)
