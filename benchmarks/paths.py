"""bitfold against itself: on each instruction set of this CPU, and with too many threads."""

import concurrent.futures
import contextlib
import functools
import multiprocessing
import os
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

import bitfold
from benchmarks import checkpoints
from benchmarks.measure import Table, Timer, race, warm
from bitfold import models
from bitfold.ops.backends import cpu
from bitfold.ops.backends.cpu import threads

WIDTH = 4096
_MATMULS = [(f, rows) for f in ("int4", "trellis4/row/rotated") for rows in (16, 256)]

Job = tuple[str | Path, int]  # A format and rows, or a model and a prompt's tokens. 0 decodes.


def compare_instruction_sets(name: str, work: Path, rounds: int) -> None:
    jobs: dict[str, Job] = {f"Matmul in `{f}`, {rows} rows": (f, rows) for f, rows in _MATMULS}
    jobs |= _model_jobs(name, "int4", work) | _model_jobs(name, checkpoints.DEFAULT, work)
    sets = [each for each in cpu.instruction_sets() if each != "portable"]
    _compare("Each instruction set", "BITFOLD_KERNELS", sets, jobs, rounds)


def oversubscribe(name: str, work: Path, rounds: int) -> None:
    counts = [str(min(threads() * factor, 256)) for factor in (1, 2, 8, 32)]
    _compare("So many threads", "BITFOLD_THREADS", counts, _model_jobs(name, "int4", work), rounds)


def _model_jobs(name: str, recipe: str, work: Path) -> dict[str, Job]:
    folder, label = checkpoints.quantized(name, recipe, work), checkpoints.short_name(name)
    return {
        f"{label}, {recipe}, prefill 256": (folder, 256),
        f"{label}, {recipe}, decode 32": (folder, 0),
    }


def _compare(
    title: str, variable: str, values: list[str], jobs: Mapping[str, Job], rounds: int
) -> None:
    """Each value of the environment variable gets a process."""
    table, context = (
        Table(f"{title}, milliseconds", "Job", *values),
        multiprocessing.get_context("spawn"),
    )
    with contextlib.ExitStack() as stack:
        processes = {
            value: stack.enter_context(
                concurrent.futures.ProcessPoolExecutor(1, context, _set, (variable, value))
            )
            for value in values
        }
        for label, job in jobs.items():
            timers = {v: functools.partial(_time_in, each, job) for v, each in processes.items()}
            table.add([label, *(f"{1e3 * time:.1f}" for time in race(timers, rounds).values())])


def _set(variable: str, value: str) -> None:
    os.environ[variable] = value


def _time_in(process: concurrent.futures.Executor, job: Job) -> float:
    return process.submit(_time, job).result()


def _time(job: Job) -> float:
    return _timer(*job)()


@functools.cache
def _timer(subject: str | Path, size: int) -> Timer:
    if isinstance(subject, Path):
        lm = models.load(subject)
        return lambda: models.time_prefill(lm, size) if size else models.time_decode(lm, 32)
    rng = np.random.default_rng(0)
    x, dense = (rng.standard_normal((rows, WIDTH), np.float32) for rows in (size, WIDTH))
    return warm(functools.partial(bitfold.matmul, jax.device_put(x), bitfold.pack(dense, subject)))
