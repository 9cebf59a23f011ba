"""From a head's logits for each token to spans of the user's text: its tags, or an answer."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from bitfold.errors import InputError
from bitfold.models.encoders.batching import outputs_of
from bitfold.models.encoders.encoder import TextEncoder
from bitfold.models.inputs.tokenizer import framed, pieces_of

_MAX_WINDOW = 512  # Tokens. Such heads are trained on no more.
_MAX_ANSWER = 30


@dataclasses.dataclass(frozen=True)
class Span:
    """`text` is the characters from `start` to `end`, and `score` the model's probability of it."""

    text: str
    start: int
    end: int
    label: str
    score: float


class _Window(NamedTuple):
    row: np.ndarray  # As `TextPreprocessor.encode` gives it.
    own: slice  # Where the text's tokens lie in the row.
    first: int  # The index of the first of them in the whole text.


class _Word(NamedTuple):
    start: int
    end: int
    label: str
    score: float


def tagged(model: TextEncoder, texts: Sequence[str]) -> list[list[Span]]:
    pieces = [pieces_of(model.tokenizer, text) for text in texts]
    windows = [_windows(model, each) for each in pieces]
    outputs = iter(outputs_of(model, [window.row for own in windows for window in own]))
    results = []
    for text, tokens, own in zip(texts, pieces, windows, strict=True):
        logits = np.zeros((len(tokens), len(model.labels)))
        for window, output in zip(own, outputs, strict=False):
            # Where two windows overlap, each decides for the half that it has more context for.
            skipped = window.first and _overlap(model) // 2
            found = output[window.own][skipped:]
            logits[window.first + skipped :][: len(found)] = found
        results.append(list(_joined(text, _words(tokens, logits, model.labels))))
    return results


def answer(model: TextEncoder, question: str, text: str) -> Span:
    from scipy.special import log_softmax  # Slow to import.

    tokens, asked = (pieces_of(model.tokenizer, each) for each in (text, question))
    if not (len(tokens) and len(asked)):
        raise InputError(f"The {'text' if len(asked) else 'question'} is empty. Give some words.")
    if len(asked) > (most := _size(model) // 2):
        raise InputError(f"The question has {len(asked)} tokens. Shorten it to {most}.")
    windows, candidates = _windows(model, tokens, asked), []
    for window, output in zip(windows, outputs_of(model, [w.row for w in windows]), strict=True):
        # The first token stands for no answer. It takes its share, but is never chosen.
        logits = np.concatenate([output[:1], output[window.own]])
        starts, ends = log_softmax(logits, axis=0)[1:].T
        lengths = np.arange(len(ends)) - np.arange(len(starts))[:, None]
        scores = np.where((lengths >= 0) & (lengths < _MAX_ANSWER), starts[:, None] + ends, -np.inf)
        first, last = np.unravel_index(scores.argmax(), scores.shape)
        candidates.append((scores[first, last], window.first + first, window.first + last))
    score, first, last = max(candidates, key=lambda each: each[0])
    words, offsets = np.array(tokens.word_ids), np.array(tokens.offsets)
    # A tokenizer that does not split text into words has one word, which would be no answer.
    whole = [np.flatnonzero(words == words[place]) for place in (first, last)]
    if whole[1][-1] - whole[0][0] < _MAX_ANSWER:
        first, last = whole[0][0], whole[1][-1]
    return _span(text, offsets[first, 0], offsets[last, 1], "answer", np.exp(score))


def _size(model: TextEncoder) -> int:
    return min(model.preprocess.max_tokens, _MAX_WINDOW)


def _overlap(model: TextEncoder) -> int:
    return _size(model) // 4


def _windows(
    model: TextEncoder, text: tokenizers.Encoding, question: tokenizers.Encoding | None = None
) -> list[_Window]:
    tokenizer = model.tokenizer
    whole = framed(tokenizer, text) if question is None else framed(tokenizer, question, text)
    rows = np.array([whole.ids, whole.type_ids], np.int32).T
    rows[:, 1] *= model.preprocess.has_segments
    stop = len(rows) - [*whole.special_tokens_mask[::-1], 0].index(0)
    before, tokens, after = np.split(rows, [stop - len(text), stop])
    room, overlap = _size(model) - len(before) - len(after), _overlap(model)
    if room <= overlap:
        raise InputError(f"The model reads only {_size(model)} tokens, which leaves no room.")
    windows = []
    for first in range(0, max(len(tokens) - overlap, min(len(tokens), 1)), room - overlap):
        own = tokens[first : first + room]
        place = slice(len(before), len(before) + len(own))
        windows.append(_Window(np.concatenate([before, own, after]), place, first))
    return windows


def _words(
    tokens: tokenizers.Encoding, logits: np.ndarray, labels: Sequence[str]
) -> Iterator[_Word]:
    from scipy.special import softmax  # Slow to import.

    words, offsets = tokens.word_ids, tokens.offsets
    for _, places in itertools.groupby(range(len(words)), words.__getitem__):
        first, *rest = places
        best = int(logits[first].argmax())
        end = offsets[max([first, *rest])][1]
        yield _Word(offsets[first][0], end, labels[best], softmax(logits[first])[best])


def _joined(text: str, words: Iterator[_Word]) -> Iterator[Span]:
    """A prefix marks a span's beginning, inside, end or last word, or a single or unit word."""
    groups: list[tuple[str, list[_Word]]] = []
    is_open = False
    for word in words:
        found = re.fullmatch("([BIELSU])-(.+)", word.label)
        prefix, name = found.groups() if found else ("I", word.label)
        if not (is_open and prefix in "IEL" and groups[-1][0] == name):
            groups.append((name, []))
        groups[-1][1].append(word)
        is_open = prefix in "BI"
    for name, own in groups:
        score = sum(word.score for word in own) / len(own)
        span = _span(text, own[0].start, own[-1].end, name, score)
        if name != "O" and span.text:
            yield span


def _span(text: str, start: int, end: int, label: str, score: float) -> Span:
    """Some tokenizers count the space before a word as part of it."""
    start = end - len(text[start:end].lstrip())
    return Span(
        own := text[start:end].rstrip(), int(start), int(start) + len(own), label, float(score)
    )
