"""Generation on token ids alone, for timing and for the text that a model is calibrated on."""

from collections.abc import Iterator, Sequence

import numpy as np

from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.models.generation.programs import ENDED
from bitfold.models.generation.sampling import Sampling
from bitfold.models.language_model import LanguageModel


class Decoder:
    """Continues a batch of prompts, past any stop token. Prompt `i` has the seed `seed + i`."""

    def __init__(
        self,
        lm: LanguageModel,
        prompts: Sequence[np.ndarray],
        max_tokens: int,
        *,
        sampling: Sampling | None = None,
        seed: int | None = None,
        cache: str | None = None,
    ) -> None:
        self._engine, sampling = Engine(lm, (len(prompts),), cache=cache), sampling or Sampling.of()
        self._jobs = [
            Job(prompt, max_tokens, sampling, seed=None if seed is None else seed + row)
            for row, prompt in enumerate(prompts)
        ]
        for job in self._jobs:
            self._engine.add(job)

    def run(self) -> Iterator[np.ndarray]:
        """Yields the first tokens `[1, B]`, and then the rest, with -1 after a row's end."""
        while not all(job.ids or job.is_over for job in self._jobs):
            self._engine.step()
        yield self._tokens()[:1]
        while not all(job.is_over for job in self._jobs):
            self._engine.step()
        yield self._tokens()[1:]

    def _tokens(self) -> np.ndarray:
        tokens = np.full(
            (max(len(job.ids) for job in self._jobs), len(self._jobs)), ENDED, np.int32
        )
        for row, job in enumerate(self._jobs):
            if job.error:
                raise job.error
            tokens[: len(job.ids), row] = job.ids
        return tokens
