"""Penalties and logprobs, which only some requests need, and so are computed on the host."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from bitfold.errors import InputError


@dataclasses.dataclass(frozen=True)
class Logprobs:
    """A token's log probability under the model itself, before any penalty or temperature.

    `top` has the ids and log probabilities of the likeliest tokens in its place, best first.
    """

    id: int
    logprob: float
    top: list[tuple[int, float]]


def read_logprobs(logits: np.ndarray, id: int, top: int) -> Logprobs:
    shifted = logits - logits.max()
    logprobs, top = shifted - np.log(np.exp(shifted).sum()), min(top, len(logits))
    best = np.sort(np.argpartition(logprobs, -top)[-top:]).tolist() if top else []
    best.sort(key=lambda each: -logprobs[each])
    return Logprobs(id, float(logprobs[id]), [(each, float(logprobs[each])) for each in best])


@dataclasses.dataclass(frozen=True)
class Penalties:
    """The first is as in transformers (Keskar et al., 2019), the next two as in OpenAI's API."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    suppressed: tuple[int, ...] = ()  # Tokens that are never sampled.
    suppressed_first: tuple[int, ...] = ()  # Tokens that do not begin the new text.
    bad_words: tuple[list[int], ...] = ()  # Sequences of tokens that are never completed.

    def __post_init__(self) -> None:
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty must be above 0, not {self.repetition_penalty}.")
        for name in ("presence_penalty", "frequency_penalty"):
            if not math.isfinite(value := getattr(self, name)):
                raise InputError(f"{name} must be finite, not {value}.")

    def __bool__(self) -> bool:
        return self != Penalties()

    def apply(self, logits: np.ndarray, prompt: np.ndarray, generated: Sequence[int]) -> np.ndarray:
        logits, new = logits.copy(), np.array(generated, np.int32)
        seen, repetition = np.concatenate([prompt, new]), self.repetition_penalty
        logits[seen] *= np.where(logits[seen] > 0, 1 / repetition, repetition)
        ids, counts = np.unique(new, return_counts=True)
        logits[ids] -= self.presence_penalty + self.frequency_penalty * counts
        logits[[*self.suppressed, *(() if generated else self.suppressed_first)]] = -np.inf
        for *start, last in self.bad_words:
            if seen[len(seen) - len(start) :].tolist() == start:
                logits[last] = -np.inf
        return logits
