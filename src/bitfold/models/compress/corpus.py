"""The token sequences that a language model is calibrated or tuned on."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.models.generation.memory import sequence_bytes
from bitfold.models.inputs import text_files
from bitfold.models.inputs.samples import spread
from bitfold.models.inputs.tokenizer import start_ids
from bitfold.models.language_model import LanguageModel
from bitfold.models.metadata import files
from bitfold.ops.sampling import Sampling
from bitfold.ptq.placement import spare_bytes

SEQUENCES, _LENGTH = 48, 256
_MAX_SEQUENCES = 64  # Of a user's text.
_MIN_TOKENS = 16
_MAX_CACHE_BYTES = 400e6
# Left to itself, a model keeps to a few kinds of text. Each of these leads it to another.
# fmt: off
_FIRST_WORDS = (
    "The history of", "def main(", "Once upon a time,", "BREAKING:", "Abstract. We", "Dear Ms.",
    "Q: How do I", "I bought this", '"Where have you', "Theorem 2.", "Ingredients:",
    "Section 4(b).", "| Year |", "#include <", "In 1874,", "The patient", "Der", "El",
    "After the match,", "Shares of", "lol so", "Chapter 1\n", "The species", "<div class=",
)
# fmt: on


def sequence_length(config: DecoderFamily) -> int:
    return min(_LENGTH, config.context)


def sampled(lm: LanguageModel, seed: int = 0, longest: int = _LENGTH) -> Iterator[np.ndarray]:
    """Yields `SEQUENCES` sequences of the model's own text."""
    config, prompts = lm.config, _prompts(lm, seed)
    length = min(longest, sequence_length(config))
    cache_bytes = sequence_bytes(lm, longest, "float16")
    room = spare / 2 if (spare := spare_bytes()) else _MAX_CACHE_BYTES
    batch = max(n for n in (2, 4, 8, 12, 16, 24, SEQUENCES) if n == 2 or n * cache_bytes <= room)
    jobs = [
        Job(np.array(ids[: length - 1], np.int32), length - 1, Sampling.of(1.0), seed=own_seed)
        for own_seed, ids in enumerate(prompts, seed * SEQUENCES)
    ]
    for start in range(0, SEQUENCES, batch):
        rows = jobs[start : start + batch]
        for _ in Engine.for_jobs(lm, rows, batch).run(rows):
            pass
        yield from (np.array([*job.prompt, *job.ids][:length], np.int32) for job in rows)


def _prompts(lm: LanguageModel, seed: int) -> list[list[int]]:
    """Half are first words, a quarter the bare start of a text, and the rest a random token."""
    tokenizer, vocabulary = lm.tokenizer, lm.config.vocabulary
    opening, rng = start_ids(tokenizer), np.random.default_rng(seed)
    prompts = [[*opening, token] for token in rng.integers(vocabulary, size=SEQUENCES)]
    if files.TOKENIZER not in tokenizer.files:
        return prompts
    if starts := opening or tokenizer.named_ids("bos_token")[:1]:  # From there, a chat model chats.
        prompts[::4] = [list(starts)] * len(prompts[::4])
    for place, words in zip(range(1, SEQUENCES, 2), itertools.cycle(_FIRST_WORDS)):
        if ids := [each for each in tokenizer.encode(words, special=False) if each < vocabulary]:
            prompts[place] = [*opening, *ids]
    return prompts


def from_file(lm: LanguageModel, path: Path, most: int = _MAX_SEQUENCES) -> np.ndarray:
    """Returns sequences `[B, T]` from evenly spread places in a text, or all of a short one."""
    length = sequence_length(lm.config)
    opening = start_ids(lm.tokenizer)
    room = length - len(opening)
    reach = 8 * room  # Characters that nearly always make enough tokens.
    pieces = spread(text_files.read_pieces(path, reach), most)
    if len(pieces) < most:
        pieces = ["".join(pieces).rstrip("\n")]
    ids = list(itertools.chain(*(lm.tokenizer.encode(piece, special=False) for piece in pieces)))
    if len(ids) < _MIN_TOKENS:
        raise InputError(
            f"The calibration text is too short: it has {len(ids)} tokens. "
            f"Give about {SEQUENCES * _LENGTH:,}, or none to use the model's own."
        )
    room = min(room, len(ids))
    count = min(most, len(ids) // room)
    # Shuffled, so that the first few are a fair sample.
    starts = np.random.default_rng(0).permutation(
        np.linspace(0, len(ids) - room, count).astype(int)
    )
    sequences = [[*opening, *ids[start : start + room]] for start in starts]
    return lm.check_ids(sequences, "The calibration text")
