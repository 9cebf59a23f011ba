"""Follows a reply through its grammar, and gives the mask of the tokens that may come next."""

import copy
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import llguidance
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.layout import ceil_div

LIMITS = llguidance.LLParserLimits(verbose_errors=False)  # Its defaults bound the time of a mask.
_MAX_FORCED = 10_000  # Bytes in a row, which are encoded at once.
_DETAILS = r"<non-verbose/>|<backtrace>|\n *\d+ \| "  # The last is a line of our own grammar.
_SHARE = 0.07  # Of a shared engine's time, for one job's masks.
_CREDIT = 0.3  # The seconds over which that share is averaged.


class SchemaError(InputError):
    """A schema cannot be enforced, which may show only when a reply reaches that part of it."""


class Constraint:
    """One job's place in a grammar.

    Attributes:
      allowed: The mask for the next token, as `Job.allowed`.
      failure: Why the reply cannot go on, if it cannot. `follow` raises that.
      forced: The next tokens, as far as the grammar leaves no choice.
    """

    allowed: np.ndarray
    forced: list[int]

    def __init__(self, vocabulary: llguidance.LLTokenizer, grammar: str) -> None:
        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=LIMITS)
        self._words, self._stops = ceil_div(vocabulary.vocab_size, 32), vocabulary.eos_tokens
        self._count, self._rests_until, self.failure = 0, 0.0, ""
        self._look_ahead()
        self._check()

    def copy(self) -> Self:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    @property
    def is_resting(self) -> bool:
        """Whether its masks have had their share of the time, so that other jobs go first."""
        return time.monotonic() < self._rests_until

    def add(self, token: int) -> None:
        """Takes a token that is `allowed`."""
        self._matcher.consume_token(token)
        self._count += 1
        if forced := self.forced[1:]:
            self.allowed, self.forced = np.zeros(self._words, np.uint32), forced
            self.allowed[forced[0] // 32] = 1 << forced[0] % 32
            return
        start = time.thread_time()
        self._look_ahead()
        now, seconds = time.monotonic(), time.thread_time() - start
        self._rests_until = min(max(self._rests_until, now - _CREDIT), now) + seconds / _SHARE

    def follow(self, ids: Sequence[int]) -> np.ndarray:
        """Returns the mask after a reply's tokens so far, some of which it may have been given."""
        self._check()
        for token in ids[self._count :]:
            self.add(token)
            self._check()
        return self.allowed

    def preview(self, draft: Sequence[int]) -> list[np.ndarray]:
        """Returns the mask after each token of a draft, as far as the draft is allowed."""
        masks: list[np.ndarray] = []
        before = self.allowed, self.forced, self._count
        for token in draft:
            if token in self._stops or not self.allowed[token // 32] >> token % 32 & 1:
                break
            self.add(token)
            if self.failure:
                break
            masks.append(self.allowed)
        self._matcher.rollback(self._count - before[2])
        self.allowed, self.forced, self._count = before
        self.failure = self._matcher.get_error()  # llguidance's own errors cannot be rolled back.
        return masks

    def _look_ahead(self) -> None:
        matcher = self._matcher
        if len(matcher.compute_ff_bytes()) > _MAX_FORCED:
            self.failure = f"it dictates over {_MAX_FORCED:,} bytes in a row, or has no end"
            return
        self.forced = matcher.compute_ff_tokens()
        self.allowed = np.frombuffer(matcher.compute_bitmask(), np.uint32, self._words)
        self.failure = matcher.get_error()  # Its mask then allows a stop token, as if all was well.

    def _check(self) -> None:
        if self.failure:
            raise refusal("The schema", self.failure)


class Masker:
    """Makes the masks between the steps of a run: see `programs.step`.

    `constraints` are by row. A row leaves the run when it fails, or `pauses` says so.
    """

    def __init__(
        self, constraints: Mapping[int, Constraint], pauses: Callable[[Constraint], bool]
    ) -> None:
        self._constraints, self._pauses, self._steps = constraints, pauses, 0
        self.left_after: dict[int, int] = {}  # By row, the steps that it took.

    def __call__(self, token_buffer: Any, mask_buffer: Any) -> None:
        tokens = np.frombuffer(token_buffer, np.int32).tolist()
        masks = np.frombuffer(mask_buffer, np.uint32).reshape(len(tokens), -1)
        self._steps += 1
        for row, constraint in self._constraints.items():
            if (token := tokens[row]) >= 0:
                constraint.add(token)
                if constraint.failure or self._pauses(constraint):
                    masks[row], self.left_after[row] = 0, self._steps
                else:
                    masks[row] = constraint.allowed


def refusal(subject: str, cause: str) -> SchemaError:
    """llguidance's `cause` names the keyword or the pattern, and may go on for many lines."""
    brief = " ".join(re.split(_DETAILS, cause)[0].split()).rstrip(".")
    brief = brief.rpartition("failed to compile JSON schema: ")[2]
    brief = brief if len(brief) <= 400 else f"{brief[:200]} ... {brief[-200:]}"
    return SchemaError(f"{subject} cannot be enforced: {brief}. Simplify it.")
