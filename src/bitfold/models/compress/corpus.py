"""The token sequences that a language model is calibrated or tuned on."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.generation.decoding import Decoder
from bitfold.models.generation.sampling import Sampling
from bitfold.models.inputs import text_files
from bitfold.models.inputs.samples import spread
from bitfold.models.inputs.tokenizer import start_ids
from bitfold.models.language_model import LanguageModel
from bitfold.models.metadata import files

SEQUENCES, _LENGTH = 48, 256
_MOST_SEQUENCES = 64  # Of a user's text.
_LEAST_TOKENS = 16
_MOST_CACHE_BYTES = 400e6


def sequence_length(config: DecoderFamily) -> int:
    return min(_LENGTH, config.context)


def sampled(lm: LanguageModel, seed: int = 0) -> Iterator[np.ndarray]:
    """Yields `SEQUENCES` sequences of the model's own text."""
    config, rng = lm.config, np.random.default_rng(seed)
    length = sequence_length(config)
    has_tokenizer = files.TOKENIZER in lm.tokenizer.files
    opening = start_ids(lm.tokenizer)
    # A random token leads to any kind of text. From the start of a text, a chat model chats.
    prompts = [[*opening, token] for token in rng.integers(config.vocabulary, size=SEQUENCES)]
    if starts := opening or (has_tokenizer and lm.tokenizer.named_ids("bos_token")[:1]):
        prompts[::4] = [list(starts)] * len(prompts[::4])
    states = [config.initial_state(index, _LENGTH, "float32") for index in range(config.layers)]
    cache_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(states))
    batch = max(n for n in (2, 4, 8, 12, 16, 24) if n == 2 or n * cache_bytes <= _MOST_CACHE_BYTES)
    for start in range(0, SEQUENCES, batch):
        own = [np.array(prompt, np.int32) for prompt in prompts[start : start + batch]]
        sampling = Sampling.of(temperature=1.0)
        decoder = Decoder(lm, own, length - 1, sampling=sampling, seed=seed * SEQUENCES + start)
        endings = np.concatenate(list(decoder.run())).T
        yield from (np.concatenate(row)[:length] for row in zip(own, endings, strict=True))


def from_file(lm: LanguageModel, path: Path, most: int = _MOST_SEQUENCES) -> np.ndarray:
    """Returns sequences `[B, T]` from evenly spread places in a text, or all of a short one."""
    length = sequence_length(lm.config)
    opening = start_ids(lm.tokenizer)
    room = length - len(opening)
    reach = 8 * room  # Characters that nearly always make enough tokens.
    pieces = spread(text_files.read_pieces(path, reach), most)
    if len(pieces) < most:
        pieces = ["".join(pieces).rstrip("\n")]
    ids = list(itertools.chain(*(lm.tokenizer.encode(piece, special=False) for piece in pieces)))
    if len(ids) < _LEAST_TOKENS:
        raise ValueError(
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
