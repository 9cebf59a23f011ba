"""Prompt-lookup speculative decoding (Saxena, 2023): drafts are copied from earlier text."""

import itertools

from bitfold.models.generation.constraints.masks import Constraint
from bitfold.models.generation.jobs import Job

DRAFT_STEP = 4  # The tokens in a step that verifies a draft.
_MIN_MATCH, _MAX_MATCH = 3, 8
_MAX_PAUSE = 64


class Drafter:
    """After each rejected draft, it pauses for longer and requires a longer n-gram match."""

    def __init__(self, job: Job) -> None:
        self.job, self._failures, self._resumes_at = job, 0, 0
        self._succeeded_at = -_MAX_MATCH
        self._is_forced = False
        self._text = ""  # A character for each token, since strings are searched quickly.

    @property
    def is_warm(self) -> bool:
        """Whether a draft was just accepted, so that another match is likely soon."""
        return self.job.length < self._succeeded_at + _MAX_MATCH

    def propose(self) -> list[int]:
        """Returns `DRAFT_STEP - 1` tokens, or none. Those that a grammar forces come first."""
        self._is_forced = bool(forced := forced_draft(self.job.constraint))
        return forced or self._look_up()

    def record(self, accepted: int) -> None:
        if self._is_forced:  # That says nothing of whether the text repeats.
            return
        if accepted > 1:
            self._failures, self._succeeded_at = 0, self.job.length
        elif not accepted:
            self._resumes_at = self.job.length + min(2**self._failures, _MAX_PAUSE)
            self._failures += 1

    def _look_up(self) -> list[int]:
        if self.job.length < self._resumes_at:
            return []
        text = self._text or "".join(map(chr, self.job.given.tolist()))
        text += "".join(map(chr, self.job.ids[len(text) - len(self.job.given) :]))
        self._text, shortest = text, min(_MIN_MATCH + self._failures, _MAX_MATCH)
        for size in range(_MAX_MATCH, shortest - 1, -1):
            if (place := text.rfind(text[-size:], 0, -1)) >= 0:
                following = itertools.cycle(text[place + size :][:DRAFT_STEP])
                return [ord(next(following)) for _ in range(DRAFT_STEP - 1)]
        return []


def forced_draft(constraint: Constraint | None) -> list[int]:
    """Returns a whole draft of tokens that a grammar leaves no choice about, or none."""
    forced = constraint.forced[: DRAFT_STEP - 1] if constraint else []
    return forced if len(forced) == DRAFT_STEP - 1 else []
