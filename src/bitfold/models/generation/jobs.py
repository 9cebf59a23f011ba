"""One prompt to continue: its settings, and its output so far."""

import dataclasses
import operator
from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np

from bitfold.errors import InputError
from bitfold.models.generation.constraints.masks import Constraint
from bitfold.models.generation.replies import Piece
from bitfold.models.generation.transcripts import Transcript
from bitfold.ops.sampling import Biases, Sampling

Ending = Literal["stop", "max_tokens", "context"]


@dataclasses.dataclass(frozen=True)
class Logprobs:
    """A token's log probability under the model itself, before any bias, penalty or mask.

    `top` has the ids and log probabilities of the likeliest tokens in its place, best first.
    """

    id: int
    logprob: float
    top: list[tuple[int, float]]


class Update(NamedTuple):
    """A job's output since the last call of `take`."""

    pieces: list[Piece]
    logprobs: list[Logprobs]
    is_last: bool


class Job:
    """Only an engine's thread changes a job that it has been given, but any may `cancel` it.

    Attributes:
      top: If not None, `logprobs` are kept, each with this many of the likeliest tokens.
      logprobs: One for each of `ids`, and one more for a stop token.
      prompt_logprobs: If set to a list, it receives one for each prompt token but the first.
      allowed: If set, the tokens that may come next, as the bits of uint32 words, lowest first. The
        engine reads it again before each token.
      constraint: If set, the engine keeps `allowed` at what its grammar allows.
      source: What an encoder-decoder reads: token ids, or a window of frames.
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
        top: int | None = None,
        transcript: Transcript | None = None,
        biases: Biases | None = None,
        constraint: Constraint | None = None,
        source: np.ndarray | None = None,
    ) -> None:
        if seed is not None and seed < 0:
            raise InputError(f"The seed must be 0 or more, not {seed}.")
        if top is not None and operator.index(top) < 0:
            raise InputError(f"logprobs must be 0 or more, not {top}.")
        self.prompt, self.max_tokens, self.sampling = prompt, max_tokens, sampling
        self.top, self.transcript = top, transcript
        self.biases, self.constraint, self.source = biases, constraint, source
        self.allowed: np.ndarray | None = constraint.allowed if constraint else None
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
    def given(self) -> np.ndarray:
        """The tokens that the user gave: a text source if there is one, and else the prompt."""
        return self.source if self.source is not None and self.source.ndim == 1 else self.prompt

    @property
    def is_over(self) -> bool:
        return self._is_cancelled or self.ended_by is not None or self.error is not None

    @property
    def is_scoring(self) -> bool:
        return self.first_unpredicted < len(self.prompt) - 1

    @property
    def first_unpredicted(self) -> int:
        """The first position whose logits are still needed."""
        is_scored = self.prompt_logprobs is not None and not self.ids
        return len(self.prompt_logprobs or ()) if is_scored else self.length - 1

    @property
    def has_stop_strings(self) -> bool:
        return bool(self.transcript and self.transcript.stops)

    def cancel(self) -> None:
        self._is_cancelled = True

    def tokens(self, start: int, count: int) -> list[int]:
        """Returns up to `count` tokens of the prompt and the new text, from position `start`."""
        ids = self.prompt[start : start + count].tolist()
        first = max(start - len(self.prompt), 0)
        return ids + self.ids[first : first + count - len(ids)]

    def draws(self, position: int, count: int) -> np.ndarray:
        """Returns the uniform draws for the tokens from `position` on."""
        first = position - len(self.prompt)
        if (missing := first + count - len(self._draws)) > 0:
            self._draws = np.append(self._draws, self._random.random(missing, np.float32))
        return self._draws[first : first + count]

    def append(self, token: int) -> None:
        self.ids.append(token)
        if self.transcript:
            self.transcript.add(token)
            if self.transcript.is_stopped:
                self.end("stop")

    def end(self, cause: Ending) -> None:
        if self.transcript:
            self.transcript.close()
            cause = "stop" if self.transcript.is_stopped else cause
        self.ended_by = cause

    def take(self) -> Update:
        pieces, (text, scored) = self.transcript.pieces if self.transcript else [], self._taken
        self._taken = len(pieces), len(self.logprobs)
        return Update(pieces[text:], self.logprobs[scored:], self.is_over)
