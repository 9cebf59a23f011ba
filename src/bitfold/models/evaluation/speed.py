"""Speed, counted as llama.cpp's `llama-bench` counts it: greedy, and from an empty cache."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import numpy as np

from bitfold.errors import InputError
from bitfold.models.encoder_decoder import prompt_and_source
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.models.language_model import AnyModel, LanguageModel, unwrap
from bitfold.ops.sampling import Sampling


@dataclasses.dataclass(frozen=True)
class Speed:
    """What `bench` measures."""

    prefill_tokens_per_s: float
    decode_tokens_per_s: float


def time_prefill(lm: AnyModel, tokens: int = 256, *, cache: str | None = None) -> float:
    """Returns the seconds to prefill `tokens`. The first call for a size compiles."""
    _check_count(tokens)
    return _time(unwrap(lm), tokens, 1, cache)[0]


def time_decode(
    lm: AnyModel, tokens: int = 64, *, context: int = 0, cache: str | None = None
) -> float:
    """Returns the seconds to decode `tokens`, after an untimed prompt of `context` tokens.

    The first call for a size compiles.
    """
    _check_count(tokens)
    return _time(unwrap(lm), max(context, 1), tokens + 1, cache)[1]


def bench(
    lm: AnyModel,
    prompt_tokens: int = 256,
    new_tokens: int = 64,
    *,
    repeats: int = 5,
    progress: Callable[[int, int], None] | None = None,
) -> Speed:
    """Returns the median speeds of `repeats` runs, after one that compiles.

    `progress` is called with the runs done and their total.
    """
    if min(prompt_tokens, new_tokens, repeats) < 1:
        raise InputError("The prompt tokens, new tokens and repeats must each be at least 1.")
    unwrap(lm).check_length(max(prompt_tokens, new_tokens + 1) + 1, "The benchmark")
    runs = []
    for done in range(1, repeats + 2):
        runs.append((time_prefill(lm, prompt_tokens), time_decode(lm, new_tokens)))
        if progress:
            progress(done, repeats + 1)
    prefill, decode = map(statistics.median, zip(*runs[1:], strict=True))
    return Speed(prompt_tokens / prefill, new_tokens / decode)


def _check_count(tokens: int) -> None:
    if tokens < 1:
        raise InputError(f"There must be at least 1 token to time, not {tokens}.")


def _time(lm: LanguageModel, prompt_tokens: int, new_tokens: int, cache: str | None) -> list[float]:
    """Returns the seconds to the first new token, and from there to the last."""
    lm.check_length(prompt_tokens + new_tokens, "The benchmark")
    prompt = np.random.default_rng(0).integers(lm.config.vocabulary, size=prompt_tokens)
    prompt, source = prompt_and_source(lm, prompt)
    job, seconds = Job(prompt, new_tokens, Sampling.of(), source=source), []
    (engine := Engine.for_jobs(lm, [job], cache=cache)).add(job)
    for tokens in (1, new_tokens):
        start = time.perf_counter()
        while len(job.ids) < tokens and not job.is_over:
            engine.step()
        seconds.append(time.perf_counter() - start)
    if job.error:
        raise job.error
    return seconds
