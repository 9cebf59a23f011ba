"""A model's vocabulary as llguidance needs it: the bytes of each token, and a way to encode."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import llguidance

from bitfold.errors import InputError
from bitfold.models.inputs.tokenizer import BYTE_LEVEL, Tokenizer, describe, special_spellings
from bitfold.models.inputs.tokenizer_files import SPACE

# Text is encoded after this, which no token joins, so that it gets no prefix space.
_LEAD = "\0"
_MAX_CHARACTER = 4  # Bytes.


@functools.lru_cache(maxsize=8)
def vocabulary(tokenizer: Tokenizer, size: int, stops: frozenset[int]) -> llguidance.LLTokenizer:
    """Returns the vocabulary for `size` logits. Building it holds the GIL, for seconds at most."""
    if not (ends := sorted(id for id in stops if 0 <= id < size)):
        raise InputError("A constrained reply needs a stop token to end it. Give stop_ids.")
    source = llguidance.TokenizerWrapper(_Source(tokenizer, size, ends))
    return llguidance.LLTokenizer(source, eos_token=ends)


def prepare(tokenizer: Tokenizer, size: int, stops: frozenset[int]) -> None:
    """Builds the vocabulary, if there can be one, so that no request stalls others by doing so."""
    with contextlib.suppress(InputError):
        vocabulary(tokenizer, size, stops)


class _Source:
    """What `llguidance.TokenizerWrapper` reads.

    llguidance can read tokenizer.json itself, but it then encodes a special token's spelling in a
    schema as that token, and fails on any text that the normalizer changes.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, stops: list[int]) -> None:
        description = describe(tokenizer)
        to_bytes, pieces = _decoder(description["decoder"]), description["model"]["vocab"]
        if isinstance(pieces, list):  # Unigram's pieces and scores.
            pieces = {piece: id for id, (piece, _) in enumerate(pieces)}
        added = {token["content"]: token["id"] for token in description["added_tokens"]}
        known = {id: to_bytes(piece) for piece, id in [*pieces.items(), *added.items()]}
        # Rows that pad the vocabulary have no bytes, and so are never allowed.
        self.tokens = [known.get(id, b"") for id in range(size)]
        self.special_token_ids = sorted({*special_spellings(tokenizer), *stops})
        self.eos_token_id, self.bos_token_id = stops[0], None
        self._encode = functools.partial(tokenizer.encode, special=False)
        self._lead = len(self._encode(_LEAD))
        special = set(self.special_token_ids)
        self._text = {id: each for id, each in enumerate(self.tokens) if each and id not in special}
        self._short = {each: id for id, each in self._text.items() if len(each) <= _MAX_CHARACTER}

    def __call__(self, text: str) -> list[int]:
        """Returns ordinary tokens that spell exactly `text`: the tokenizer's own, if they do."""
        ids = self._encode(_LEAD + text)[self._lead :]
        if b"".join(self._text.get(id, b"\xff") for id in ids) == text.encode():
            return ids
        return [id for character in text for id in self._spell(character.encode())]

    def _spell(self, character: bytes) -> list[int]:
        parts = [character] if character in self._short else [bytes([each]) for each in character]
        return [self._short[part] for part in parts if part in self._short]


def _decoder(description: dict[str, Any] | None) -> Callable[[str], bytes]:
    steps = description.get("decoders", [description]) if description else []
    kinds = {step["type"] for step in steps}
    if "ByteLevel" in kinds:
        return _byte_level
    if "ByteFallback" in kinds:
        return _byte_fallback
    raise InputError(
        "Constrained decoding needs a byte-level or byte-fallback tokenizer, "
        "and this model's is neither."
    )


def _byte_level(piece: str) -> bytes:
    try:
        return bytes(map(BYTE_LEVEL.__getitem__, piece))
    except KeyError:  # An added token, which the decoder too leaves as it is.
        return piece.encode()


def _byte_fallback(piece: str) -> bytes:
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace(SPACE, " ").encode()
