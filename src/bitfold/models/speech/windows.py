"""One window of a recording: where it is cut, its job, and the segments in its tokens."""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bitfold.models.generation.jobs import Job
from bitfold.models.inputs.audio import RATE
from bitfold.models.inputs.spectrograms import HOP
from bitfold.models.speech.tokens import Tokens

TICK = 2 * HOP  # Samples from one timestamp to the next.
_PAUSE = 15  # Ticks.
_SYLLABLE = RATE // 10
_SILENCE = 1e-3  # The span of samples below which a window holds no sound: -66 dB.
# Whisper's authors' thresholds.
_MAX_COMPRESSION, _NO_SPEECH, _LOW_LOGPROB = 2.4, 0.6, -1.0


class Window(NamedTuple):
    start: int  # In samples, like `stop`.
    stop: int
    temperature: float


class Span(NamedTuple):
    start: int  # In samples, like `stop`.
    stop: int
    ids: list[int]


def cut(samples: np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """Yields windows of at most `size`, cut at the quietest place in their last quarter."""
    start = 0
    while len(samples) - start > size:
        first = start + size - size // 4 // TICK * TICK
        energy = np.square(samples[first : start + size]).reshape(-1, TICK).sum(axis=1)
        length = min(_PAUSE, len(energy))
        quietest = int(np.convolve(energy, np.ones(length), "valid").argmin())
        yield start, (start := first + (quietest + length // 2) * TICK)
    yield start, len(samples)


def is_soundless(samples: np.ndarray) -> bool:
    """Whisper invents words for digital silence, and is often sure of them."""
    return len(samples) <= _SYLLABLE or np.ptp(samples) < _SILENCE


def _is_steady(samples: np.ndarray) -> bool:
    """Syllables change the loudness by far more than hiss or hum does. A single one may not."""
    steps = np.diff(samples)  # Rumble would vary by chance.
    energy = np.square(steps[: len(steps) // _SYLLABLE * _SYLLABLE]).reshape(-1, _SYLLABLE).sum(1)
    return len(samples) >= RATE and bool(energy.max() < 1.5 * np.median(energy))


class WindowJob(Job):
    """Its first tokens keep to the masks of an `opening`."""

    def __init__(
        self, opening: Sequence[np.ndarray], sound: np.ndarray, *args: Any, **options: Any
    ) -> None:
        super().__init__(*args, **options, top=1)
        self.allowed, *self._later = opening
        self._sound = sound

    def append(self, token: int) -> None:
        super().append(token)
        self.allowed = self._later.pop(0) if self._later else None

    def lacks_speech(self, tokens: Tokens) -> bool:
        """Whether two of three agree: the model's first token, its doubt, and a steady sound."""
        [(likeliest, logprob)] = self.logprobs[0].top
        scores = [each.logprob for each in self.logprobs[tokens.header + 1 :]]
        says_so = likeliest == tokens.no_speech and logprob > np.log(_NO_SPEECH)
        doubts = sum(scores) < _LOW_LOGPROB * len(scores)
        return sum([says_so, doubts, _is_steady(self._sound)]) >= 2


def repetition(text: str) -> float:
    """Returns a measure of repetition, which is over 1 for a text that loops."""
    data = text.encode()
    return len(data) / len(zlib.compress(data)) / _MAX_COMPRESSION


def read_spans(ids: Sequence[int], window: Window, tokens: Tokens) -> tuple[list[Span], int]:
    """Returns the segments in the tokens after the header, and the sample that they reach.

    Two timestamps in a row lie between segments. If a last segment is then not closed, the model
    asks to hear it again from its start.
    """
    first = tokens.first_timestamp

    def place(stamp: int) -> int:
        return min(window.start + (stamp - first) * TICK, window.stop)

    def text(part: Sequence[int]) -> list[int]:
        return [id for id in part if id < tokens.end]

    if not ids or ids[0] < first:
        return [Span(window.start, window.stop, text(ids))], window.stop
    starts = [i for i in range(1, len(ids)) if min(ids[i - 1 : i + 1]) >= first]
    *closed, last = [ids[a:b] for a, b in itertools.pairwise([0, *starts, len(ids)])]
    spans = [Span(place(part[0]), place(part[-1]), text(part)) for part in closed]
    is_closed = len(last) > 1 and last[-1] >= first
    if spans and not is_closed:
        return spans, spans[-1].stop
    stop = place(last[-1]) if is_closed else window.stop
    return [*spans, Span(place(last[0]), stop, text(last))], window.stop
