"""The part of a decoding step that threads cannot share, which limits what more cores give."""

import concurrent.futures
import multiprocessing
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.measure import Table
from bitfold import models
from bitfold.ops.backends import cpu, native

TOKENS = 128


def measure(names: Sequence[str], work: Path, rounds: int) -> None:
    columns = "Model", "Step, ms", "Kernel calls", "Serial, ms", "Serial share"
    table = Table("A decoding step on one thread, int4", *columns)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for name in names:
            folder = checkpoints.quantized(name, "int4", work)
            step, calls, serial = process.submit(time_step, folder, rounds).result()
            cells = f"{1e3 * step:.2f}", f"{calls:.0f}", f"{1e3 * serial:.2f}"
            table.add([checkpoints.short_name(name), *cells, f"{serial / step:.1%}"])


def time_step(folder: Path, rounds: int) -> tuple[float, ...]:
    """Returns a step's seconds, its kernel calls, and its seconds outside the thread pool's jobs.

    It needs a process in which no kernel has run, since that fixes the number of threads.
    """
    os.environ["BITFOLD_THREADS"] = "1"
    lm = models.load(folder)

    def decode(tokens: int) -> tuple[float, float, float]:
        calls, shared = native.kernel_calls().total(), cpu.time_jobs(on=True)
        seconds = models.time_decode(lm, tokens)
        return seconds, native.kernel_calls().total() - calls, cpu.time_jobs(on=False) - shared

    def step() -> list[float]:
        # The counters include the untimed first token, which the difference of two runs cancels.
        pairs = zip(decode(1), decode(1 + TOKENS), strict=True)
        seconds, calls, shared = ((long - short) / TOKENS for short, long in pairs)
        return [seconds, calls, seconds - shared]

    step()
    return tuple(map(statistics.median, zip(*(step() for _ in range(rounds)), strict=True)))
