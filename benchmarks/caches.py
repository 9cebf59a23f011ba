"""What each type of KV cache costs in quality, and gains in speed."""

import functools
import time
from pathlib import Path

import numpy as np

from benchmarks import checkpoints
from benchmarks.measure import Table, Timer, race
from benchmarks.quality import OTHER_MODELS
from bitfold import models
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.models.generation.memory import sequence_bytes
from bitfold.ops.sampling import Sampling

TYPES = "float16", "int8", "int4"
_LONG, _STEPS, _MOST_ROUNDS = 8000, 16, 9  # All rounds must fit the model's context.


def divergences(text: str) -> None:
    table = Table("KL that a cache adds to the float model", "Model", "Context", *TYPES[1:])
    for name, chunks in zip((checkpoints.SMALL, *OTHER_MODELS), (4, 2, 4, 1), strict=True):
        lm = models.load(name)
        context = min(2048, lm.config.context)
        score = functools.partial(models.evaluate, lm, text, lm, chunks=chunks, context=context)
        figures = (f"{score(cache=cache).kl:.5f}" for cache in TYPES[1:])
        table.add([checkpoints.short_name(name), context, *figures])


def speeds(work: Path, rounds: int) -> None:
    lm = models.load(checkpoints.quantized(checkpoints.SMALL, checkpoints.DEFAULT, work))
    table = Table("Speed with each cache, relative to float16", "Job", *TYPES[1:])

    def add(job: str, values: list[float]) -> None:
        table.add([job, *(f"{values[0] / each:.2f}" for each in values[1:])])

    jobs = {"Prefill 256": models.time_prefill, "Decoding, from the start": models.time_decode}
    for job, timer in jobs.items():
        timers = {cache: functools.partial(timer, lm, cache=cache) for cache in TYPES}
        add(job, list(race(timers, 3 * rounds).values()))
    timers = {cache: _steps_after_a_long_prompt(lm, cache) for cache in TYPES}
    add("Decoding, after 8,000 tokens", list(race(timers, min(rounds, _MOST_ROUNDS)).values()))
    add("Tokens in the same memory", [sequence_bytes(lm, _LONG, each) for each in TYPES])


def _steps_after_a_long_prompt(lm: models.LanguageModel, cache: str) -> Timer:
    prompt = np.random.default_rng(0).integers(lm.config.vocabulary, size=_LONG, dtype=np.int32)
    job = Job(prompt, _STEPS * (_MOST_ROUNDS + 2) + 1, Sampling.of())
    (engine := Engine.for_jobs(lm, [job], cache=cache, steps=_STEPS)).add(job)
    while not job.ids:
        engine.step()

    def timer() -> float:
        start, before = time.perf_counter(), len(job.ids)
        engine.step()
        return (time.perf_counter() - start) / (len(job.ids) - before)

    return timer
