"""Texts to padded batches of token ids, and the texts that calibrate a model."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bitfold.errors import UsageError
from bitfold.models.inputs.samples import invent_texts, read_lines, spread
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

Text = str | tuple[str, str]

_SHORTEST = 16
_BATCH_TOKENS, _BATCHES = 512, 32  # for calibration, padding included


class Tokens(NamedTuple):
    """A padded batch, as the arguments of a text encoder. Each is `[texts, tokens]`."""

    ids: np.ndarray
    mask: np.ndarray  # false on padding
    segments: np.ndarray  # 1 on the second text of a pair


@dataclasses.dataclass(frozen=True)
class TextPreprocessor:
    tokenizer: Tokenizer
    max_tokens: int
    lowercase: bool
    prompt: str = ""

    @classmethod
    def read(cls, tokenizer: Tokenizer, context: int) -> Self:
        settings = Settings.parse(tokenizer.files, files.SENTENCE_CONFIG)
        usual = Settings.parse(tokenizer.files, files.TOKENIZER_CONFIG).number(
            "model_max_length", context
        )
        max_tokens = min(settings.size("max_seq_length", math.ceil(usual)), context)
        lowercase = settings.get("do_lower_case", bool, False)
        # The folder's config.json says which head runs, and so what a text's result is.
        settings.warn_of_unknown("modality_config module_output_name transformer_task unpad_inputs")
        return cls(tokenizer, max_tokens, lowercase, default_prompt(tokenizer.files))

    def __call__(self, texts: Sequence[Text], length: int | None = None) -> Tokens:
        """Tokenizes texts, or pairs of them, and cuts or pads each to `length` tokens.

        By default that is the power of two that holds the longest, so that few shapes are compiled,
        but no more than `max_tokens`.
        """
        if isinstance(texts, str) or not len(texts):
            raise UsageError('Expected a list of one or more texts, such as ["Hello"].')
        rows = [self.encode(text, length or self.max_tokens) for text in texts]
        length = length or self._bucket(max(len(ids) for ids, _ in rows))
        ids, segments = np.zeros((2, len(rows), length), np.int32)
        ids[:] = next(iter(self.tokenizer.named_ids("pad_token")), 0)
        mask = np.arange(length) < np.array([[len(row)] for row, _ in rows])
        ids[mask], segments[mask] = (np.concatenate(part) for part in zip(*rows, strict=True))
        return Tokens(ids, mask, segments)

    def calibration_batches(self, path: Path | None) -> Iterator[Tokens]:
        most = _BATCHES * _BATCH_TOKENS // _SHORTEST
        texts = invent_texts(self.tokenizer, most) if path is None else read_lines(path, most)
        lengths = [len(self.encode(text, self.max_tokens)[0]) for text in spread(texts, 256)]
        # A few long texts should not make the others mostly padding.
        length = min(self._bucket(int(np.quantile(lengths, 0.75))), _BATCH_TOKENS // 2)
        rows = _BATCH_TOKENS // length
        texts = spread(texts, _BATCHES * rows)
        for start in range(0, len(texts), rows):
            batch = self(texts[start : start + rows], length)
            yield Tokens(*(np.pad(part, [(0, rows - len(part)), (0, 0)]) for part in batch))

    def encode(self, text: Text, limit: int) -> tuple[list[int], list[int]]:
        parts = text if isinstance(text, tuple | list) and len(text) == 2 else [text]
        if isinstance(parts[0], str):
            parts = [self.prompt + parts[0], *parts[1:]]
        if self.lowercase:
            parts = [part.lower() if isinstance(part, str) else part for part in parts]
        return self.tokenizer.encode_segments(*parts, limit=limit)

    def _bucket(self, tokens: int) -> int:
        return min(max(_SHORTEST, 1 << (tokens - 1).bit_length()), self.max_tokens)


def default_prompt(side_files: Mapping[str, bytes]) -> str:
    """Returns what a sentence-transformers folder puts before every text."""
    model = Settings.parse(side_files, files.SENTENCE_MODEL)
    if files.MODULES not in side_files or not model.has("default_prompt_name"):
        return ""
    prompts = model.section("prompts")
    return prompts.get(model.choice("default_prompt_name", prompts.values), str)
