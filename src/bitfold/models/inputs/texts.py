"""Texts to padded batches of token ids, and the texts that calibrate a model."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bitfold.errors import InputError, UsageError
from bitfold.formats.layout import next_power_of_two
from bitfold.models.inputs.samples import invent_texts, sample_lines, spread
from bitfold.models.inputs.tokenizer import Tokenizer, special_spellings
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

Text = str | tuple[str, str]

_MIN_LENGTH = 16
_CALIBRATION_BATCHES, _CALIBRATION_TOKENS = 32, 512
# The classes of transformers that give a model no token types, though their tokenizer.json may.
_UNTYPED = "DistilBert", "PreTrainedTokenizer", "TokenizersBackend"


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
    has_segments: bool = True

    @classmethod
    def read(cls, tokenizer: Tokenizer, context: int) -> Self:
        settings = Settings.parse(tokenizer.files, files.SENTENCE_CONFIG)
        of_tokenizer = Settings.parse(tokenizer.files, files.TOKENIZER_CONFIG)
        usual = of_tokenizer.number("model_max_length", context)
        max_tokens = min(settings.size("max_seq_length", math.ceil(usual)), context)
        lowercase = settings.get("do_lower_case", bool, False)
        if "message" in settings.get("modality_config", dict, {}):
            raise InputError(
                f'{settings.file} has "message" in modality_config, so sentence-transformers puts '
                "each text in the chat template, which bitfold does not. Remove that entry to "
                "embed the bare texts."
            )
        # The folder's config.json says which head runs. The lengths apply only to `encode_query`
        # and `encode_document`.
        settings.refuse_unknown(
            "backend document_length module_output_name query_length transformer_task unpad_inputs"
        )
        is_typed = not of_tokenizer.get("tokenizer_class", str, "").startswith(_UNTYPED)
        inputs = of_tokenizer.get("model_input_names", list, ["token_type_ids"] * is_typed)
        prompt = _default_prompt(tokenizer.files)
        return cls(tokenizer, max_tokens, lowercase, prompt, "token_type_ids" in inputs)

    def __call__(self, texts: Sequence[Text], length: int | None = None) -> Tokens:
        """Tokenizes texts, or pairs of them, and truncates or pads each to `length` tokens.

        By default that is the power of two that holds the longest, so that few shapes are compiled,
        but no more than `max_tokens`.
        """
        if isinstance(texts, str) or not len(texts):
            raise UsageError('Expected a list of one or more texts, such as ["Hello"].')
        return self.pad([self.encode(text, length or self.max_tokens) for text in texts], length)

    def encode(self, text: Text, limit: int) -> np.ndarray:
        """Returns `[tokens, 2]`: the id and the segment of each token, up to `limit` of them."""
        parts = text if isinstance(text, tuple | list) and len(text) == 2 else [text]
        if isinstance(parts[0], str):
            parts = [self.prompt + parts[0], *parts[1:]]
        if self.lowercase:
            parts = [self._lower(part) if isinstance(part, str) else part for part in parts]
        ids, segments = self.tokenizer.encode_segments(*parts, limit=limit)
        return np.array([ids, segments if self.has_segments else [0] * len(ids)], np.int32).T

    def encode_all(self, texts: Sequence[Text]) -> tuple[list[np.ndarray], int]:
        """Encodes each text, and counts those that were truncated to `max_tokens`."""
        rows = [self.encode(text, self.max_tokens + 1) for text in texts]
        cut = [index for index, row in enumerate(rows) if len(row) > self.max_tokens]
        for index in cut:  # The tokenizer knows which end to truncate, and which tokens to keep.
            rows[index] = self.encode(texts[index], self.max_tokens)
        return rows, len(cut)

    @functools.cached_property
    def separator(self) -> int | None:
        """The token that ends each text of a pair, if the two are different segments."""
        pair = self.encode(("", ""), self.max_tokens)
        return int(pair[-1, 0]) if pair[:, 1].any() else None

    def describe_cut(self, cut: int, total: int) -> str:
        return f"{cut} of {total} texts were cut to the model's limit of {self.max_tokens} tokens."

    def calibration_batches(self, path: Path | None) -> Iterator[Tokens]:
        limit = _CALIBRATION_BATCHES * _CALIBRATION_TOKENS // _MIN_LENGTH
        texts = invent_texts(self.tokenizer, limit) if path is None else sample_lines(path, limit)
        lengths = [len(self.encode(text, self.max_tokens)) for text in spread(texts, 256)]
        # A few long texts should not make the others mostly padding.
        length = min(self.bucket(int(np.quantile(lengths, 0.75))), _CALIBRATION_TOKENS // 2)
        rows = _CALIBRATION_TOKENS // length
        texts = spread(texts, _CALIBRATION_BATCHES * rows)
        for start in range(0, len(texts), rows):
            batch = self(texts[start : start + rows], length)
            yield Tokens(*(np.pad(part, [(0, rows - len(part)), (0, 0)]) for part in batch))

    def pad(self, rows: Sequence[np.ndarray], length: int | None = None) -> Tokens:
        """Pads encoded texts to `length`, or else to the bucket of the longest."""
        length = length or self.bucket(max(map(len, rows)))
        ids, segments = np.zeros((2, len(rows), length), np.int32)
        ids[:] = next(iter(self.tokenizer.named_ids("pad_token")), 0)
        mask = np.arange(length) < np.array([[len(row)] for row in rows])
        ids[mask], segments[mask] = np.concatenate(rows).T
        return Tokens(ids, mask, segments)

    def bucket(self, tokens: int) -> int:
        """Returns the length to which a text of so many tokens is padded."""
        return min(max(_MIN_LENGTH, next_power_of_two(tokens)), self.max_tokens)

    def _lower(self, text: str) -> str:
        """As a tokenizer's normalizer does: a letter at a time, and not in special tokens."""
        kept = "".join(f"{re.escape(each)}|" for each in special_spellings(self.tokenizer).values())
        return re.sub(f"{kept}(.)", lambda found: found[1].lower() if found[1] else found[0], text)


def _default_prompt(side_files: Mapping[str, bytes]) -> str:
    """Returns what a sentence-transformers folder puts before every text."""
    model = Settings.parse(side_files if files.MODULES in side_files else {}, files.SENTENCE_MODEL)
    model.warn_of_unknown(
        "__version__ activation_fn default_prompt_name keep_in_fp32_modules model_type prompts "
        "requirements similarity_fn_name truncate_dim"
    )
    if not model.has("default_prompt_name"):
        return ""
    prompts = model.section("prompts")
    return prompts.get(model.choice("default_prompt_name", prompts.values), str)
