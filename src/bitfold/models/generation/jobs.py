"""One prompt to continue: its settings, and its output so far."""

import operator
from collections.abc import Hashable
from typing import Literal, NamedTuple

import jax
import numpy as np

from bitfold.errors import InputError
from bitfold.models.generation.logits import Logprobs, Penalties, read_logprobs
from bitfold.models.generation.sampling import Sampling, sample
from bitfold.models.generation.transcripts import Transcript

Ending = Literal["stop", "max_tokens", "context"]

_sample = jax.jit(sample)


class Update(NamedTuple):
    """A job's output since the last call of `take`."""

    pieces: list[str]
    logprobs: list[Logprobs]
    is_last: bool


class Job:
    """Only an engine's thread changes a job that it has been given, but any may `cancel` it.

    Attributes:
      top: If not None, `logprobs` are kept, each with this many of the likeliest tokens.
      logprobs: One for each of `ids`, and one more for a stop token.
      prompt_logprobs: If set to a list, it receives one for each prompt token but the first.
      scope: Jobs share cached prefixes only if their scopes are equal.
      cached_tokens: How many prompt tokens came from the prefix cache.
    """

    def __init__(
        self,
        prompt: np.ndarray,
        max_tokens: int,
        sampling: Sampling,
        *,
        seed: int | None = None,
        penalties: Penalties | None = None,
        top: int | None = None,
        transcript: Transcript | None = None,
    ) -> None:
        if seed is not None and seed < 0:
            raise InputError(f"The seed must be 0 or more, not {seed}.")
        if top is not None and operator.index(top) < 0:
            raise InputError(f"logprobs must be 0 or more, not {top}.")
        self.prompt, self.max_tokens, self.sampling = prompt, max_tokens, sampling
        self.penalties, self.top, self.transcript = penalties, top, transcript
        self.ids: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] | None = None
        self.scope: Hashable = None
        self.cached_tokens = 0
        self.ended_by: Ending | None = None
        self.error: Exception | None = None
        self._is_cancelled, self._taken = False, (0, 0)
        # Token `i` gets draw `i`, whatever the batch and the scheduling.
        self._random, self._draws = np.random.default_rng(seed), np.empty(0, np.float32)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.ids)

    @property
    def is_over(self) -> bool:
        return self._is_cancelled or self.ended_by is not None or self.error is not None

    @property
    def needs_logits(self) -> bool:
        return bool(self.penalties) or self.top is not None

    def cancel(self) -> None:
        self._is_cancelled = True

    def draws(self, count: int) -> np.ndarray:
        """Returns the uniform draws for the next tokens."""
        if (missing := len(self.ids) + count - len(self._draws)) > 0:
            self._draws = np.append(self._draws, self._random.random(missing, np.float32))
        return self._draws[len(self.ids) :][:count]

    def choose(self, logits: np.ndarray) -> int:
        """Picks the next token, and notes its logprobs."""
        edited = self.penalties.apply(logits, self.prompt, self.ids) if self.penalties else logits
        if self.sampling.temperature > 0:
            token = int(np.asarray(_sample(edited[None], self.sampling, self.draws(1)))[0])
        else:
            token = int(edited.argmax())
        if self.top is not None:
            self.logprobs.append(read_logprobs(logits, token, self.top))
        return token

    def append(self, token: int) -> None:
        self.ids.append(token)
        if self.transcript:
            self.transcript.add(token)
            if self.transcript.is_stopped:
                self.end("stop")

    def end(self, cause: Ending) -> None:
        if self.transcript:
            self.transcript.close()
        self.ended_by = cause

    def take(self) -> Update:
        pieces, (text, scored) = self.transcript.pieces if self.transcript else [], self._taken
        self._taken = len(pieces), len(self.logprobs)
        return Update(pieces[text:], self.logprobs[scored:], self.is_over)
