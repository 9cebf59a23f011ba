"""`models.transcribe`: a recording's windows go through the engine, several at a time."""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.generation.engine import Engine
from bitfold.models.inputs.audio import RATE, samples_of
from bitfold.models.inputs.spectrograms import LogMel
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.models.language_model import AnyModel
from bitfold.models.speech import windows
from bitfold.models.speech.tokens import Tokens
from bitfold.models.speech.windows import Span, Window, WindowJob
from bitfold.ops.sampling import Sampling
from bitfold.transform.wrappers.quantized import unwrapped

SLOTS = 8  # Windows that are decoded together.
_WARMER = 0.2  # The rise in temperature with which a window that loops is tried again.
_SURE, _MAX_GUESSES = 0.5, 4  # Noise and music get some language too, but a less likely one.

_front_ends = weakref.WeakKeyDictionary[Tokenizer, tuple[Tokens, LogMel]]()


@dataclasses.dataclass(frozen=True)
class Segment:
    """A phrase, and when it starts and ends, in seconds."""

    start: float
    end: float
    text: str


@dataclasses.dataclass(frozen=True)
class Transcription:
    """`language` is the code of the spoken one, or None if none was given and nobody speaks."""

    text: str
    language: str | None
    segments: list[Segment]
    duration: float  # Of the recording, in seconds.


def transcribe(
    model: AnyModel,
    audio: Any,
    language: str | None = None,
    *,
    task: str | None = None,
    timestamps: bool = True,
    prompt: str = "",
    rate: int = RATE,
    progress: Callable[[int, int], None] | None = None,
) -> Transcription:
    """Returns the words of a recording of up to 24 hours.

    Args:
        audio: A file, or samples `[n]` or `[n, channels]` as floats from -1 to 1 or as int16.
        language: Its code or English name. By default it is detected near the start.
        task: "transcribe", or "translate" for English text. By default it is the model's own.
        timestamps: Without them, a segment is a whole window of up to 30 seconds.
        prompt: Text whose spellings and style the model should follow.
        rate: The samples a second of an array.
        progress: Is called with the samples done and their total.
    """
    transcriber = Transcriber(listener(model), language, task, timestamps, prompt)
    samples = samples_of(audio, rate)
    for done in transcriber.steps(samples):
        if progress:
            progress(done, len(samples))
    return transcriber.result()


def is_speech_model(model: Any) -> bool:
    return isinstance(model, EncoderDecoder) and bool(model.config.source_features)


def listener(model: AnyModel) -> EncoderDecoder:
    inner: Any = unwrapped(model)
    if not is_speech_model(inner):
        found = getattr(getattr(inner, "config", None), "family", type(inner).__name__)
        raise InputError(f"This needs a speech model, such as openai/whisper-base, not {found}.")
    return inner


def _front_end(model: EncoderDecoder) -> tuple[Tokens, LogMel]:
    if (tokenizer := model.tokenizer) not in _front_ends:
        _front_ends[tokenizer] = (
            Tokens.of(model),
            LogMel.read(tokenizer.files, *model.config.window),
        )
    return _front_ends[tokenizer]


class Transcriber:
    """The work of one transcription, which checks its options before it has any audio."""

    def __init__(
        self,
        model: EncoderDecoder,
        language: str | None = None,
        task: str | None = None,
        timestamps: bool = True,
        prompt: str = "",
    ) -> None:
        self._model, (tokens, self._features) = model, _front_end(model)
        self._tokens, self._task, self._timestamps = tokens, task or tokens.usual_task, timestamps
        if self._task not in (tasks := tokens.tasks or ["transcribe"]):
            raise InputError(f"The model's tasks are {' and '.join(tasks)}, not {task!r}.")
        language = language or tokens.usual_language or (None if tokens.languages else "en")
        self._language = language and tokens.language_code(language)
        before: list[int] = []
        if (
            prompt and prompt.strip()
        ):  # As in OpenAI's Whisper, its end takes up to half of the context.
            ids = model.tokenizer.encode(f" {prompt.strip()}", special=False)
            before = [tokens.previous, *ids[1 - model.config.context // 2 :]]
        self._prompt = model.check_ids([*before, tokens.start], "The prompt")
        self._spans: list[Span] = []
        self._guesses: list[tuple[float, str]] = []  # Languages, after their log probabilities.
        self._loops: dict[int, tuple[float, list[int]]] = {}  # The best try, by a window's start.
        self._length, self._temperature, self.window_size = 0, 0.0, self._features.samples

    def steps(self, samples: np.ndarray, temperature: float = 0.0) -> Iterator[int]:
        """Yields how many samples are done, after each step of the engine."""
        self._length, self._temperature = len(samples), temperature
        waiting = collections.deque(
            Window(*ends, temperature) for ends in windows.cut(samples, self.window_size)
        )
        engine, running = self.engine(SLOTS if len(waiting) > 1 else 1), dict[WindowJob, Window]()
        while waiting or running:
            # Until one of them has told the language, windows go one at a time.
            while waiting and len(running) < (engine.slots if self._language else 1):
                window = waiting.popleft()
                if not windows.is_soundless(own := samples[window.start : window.stop]):
                    engine.add(job := self.job(own, window.temperature))
                    running[job] = window
            engine.step()
            for job in [each for each in running if each.is_over]:
                waiting.extendleft(self._finish(job, running.pop(job)))
            yield len(samples) - sum(w.stop - w.start for w in (*waiting, *running.values()))

    def warm_up(self) -> None:
        """Compiles the programs that `steps` needs without a prompt."""
        for slots, count in (1, 1), (SLOTS, 1), (SLOTS, SLOTS // 4 + 1):
            jobs = [self.job(np.zeros(1), 0) for _ in range(count)]
            next(self.engine(slots).run(jobs))

    def engine(self, slots: int, endless: bool = False) -> Engine:
        model, tokens = self._model, self._tokens
        rules = tokens.rules(endless)
        return Engine(model, slots, model.config.context, top=1, stops=[tokens.end], narrow=rules)

    def job(self, samples: np.ndarray, temperature: float, seed: int = 0) -> WindowJob:
        opening = self._tokens.opening(self._language, self._task, self._timestamps)
        room, sampling = self._model.config.context - len(self._prompt), Sampling.of(temperature)
        source = self._features(samples)
        return WindowJob(opening, samples, self._prompt, room, sampling, seed=seed, source=source)

    def result(self) -> Transcription:
        spans = sorted(self._spans, key=lambda span: span.start)
        texts = [self._model.tokenizer.decode(span.ids) for span in spans]
        segments = [
            Segment(span.start / RATE, span.stop / RATE, text.strip())
            for span, text in zip(spans, texts, strict=True)
            if text.strip()
        ]
        language = self._language or self._likeliest_language()
        return Transcription("".join(texts).strip(), language, segments, self._length / RATE)

    def _likeliest_language(self) -> str | None:
        return max(self._guesses)[1] if self._guesses else None

    def _finish(self, job: WindowJob, window: Window) -> list[Window]:
        """Keeps a job's segments, and returns what is left to do of its window."""
        tokens = self._tokens
        if job.error:
            raise job.error
        if job.lacks_speech(tokens):
            return []
        ids = job.ids[tokens.header :]
        text = self._model.tokenizer.decode(id for id in ids if id < tokens.end)
        own = windows.repetition(text), ids
        repetition, ids = best = min(own, self._loops.pop(window.start, own))
        if repetition > 1 and (warmer := round(window.temperature + _WARMER, 1)) <= 1:
            self._loops[window.start] = best
            return [window._replace(temperature=warmer)]
        if not self._language:
            code = {id: code for code, id in tokens.languages.items()}[job.ids[0]]
            self._guesses.append((logprob := job.logprobs[0].logprob, code))
            if logprob > np.log(_SURE) or len(self._guesses) == _MAX_GUESSES:
                self._language = self._likeliest_language()
        spans, reached = windows.read_spans(ids, window, tokens)
        self._spans += spans
        return (
            [Window(reached, window.stop, self._temperature)]
            if window.start < reached < window.stop
            else []
        )
