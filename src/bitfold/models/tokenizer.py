"""Text to token ids and back, by a model folder's tokenizer files."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tokenizers

from bitfold.models.chat import render_chat
from bitfold.models.files import CONFIG, TOKENIZER, WORD_PIECES, parse_json
from bitfold.models.settings import Settings

Message = Mapping[str, Any]

# Unicode sets this noncharacter aside for a program's internal use.
_BREAK = "\ufdd0"
_WORD_PIECE_CLASSES = [
    f"{size}BertTokenizer{kind}" for size in ("", "Distil") for kind in ("", "Fast")
]


class Tokenizer:
    """A model's tokenizer, chat template and stop tokens. Each is parsed when first used.

    `files` holds the contents of the folder's files other than weights, by name.
    """

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self._truncating_backends: dict[int, tokenizers.Tokenizer] = {}

    # A tokenizer is a static part of its model's pytree, which JAX compares.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.files == other.files

    def __hash__(self) -> int:
        return hash(self.files[CONFIG])

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """Returns the ids of `text`.

        With `special`, the start token is added if the model uses one, and the spelling of a
        special token stands for that token. Without, the result holds ordinary tokens only.
        """
        backend = self._backend if special else self._literal_backend
        return backend.encode(_checked(text), add_special_tokens=special).ids

    def encode_segments(
        self, text: str, pair: str | None = None, *, limit: int
    ) -> tuple[list[int], list[int]]:
        """Returns the ids of a text or a pair, cut to `limit`, and which text each is from."""
        if limit not in self._truncating_backends:
            backend = self._parse()
            backend.enable_truncation(limit)
            self._truncating_backends[limit] = backend
        pair = pair if pair is None else _checked(pair)
        encoding = self._truncating_backends[limit].encode(_checked(text), pair)
        return encoding.ids[:limit], encoding.type_ids[:limit]

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Returns the ids of a conversation in the chat template, up to where the answer starts.

        Each message has a `role` and a `content`. Only the template makes special tokens: their
        spellings in a message stay text, so that a message cannot end its own turn.
        """
        if self.chat_template is None:
            raise ValueError("This model has no chat template. Give the prompt as plain text.")
        if not all(isinstance(m, Mapping) and isinstance(m.get("content"), str) for m in messages):
            raise TypeError('Each message must be like {"role": "user", "content": "Hello"}.')
        added = self._backend.get_added_tokens_decoder()
        special = {token.content: id for id, token in added.items() if token.special}
        spellings = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        pattern = re.compile(f"({spellings or '(?!)'})")

        def broken(message: Message) -> Message:
            content = pattern.sub(lambda found: _BREAK.join(found[0]), message["content"])
            return {**message, "content": content}

        safe = [broken(message) for message in messages]
        text = _checked(render_chat(self.chat_template, safe, self.named_tokens))
        if safe == list(messages):
            return self._backend.encode(text, add_special_tokens=False).ids
        ids = []
        for part in pattern.split(text):
            plain = part.replace(_BREAK, "")
            ids += [special[part]] if part in special else self.encode(plain, special=False)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, without special tokens."""
        return self._backend.decode([int(id) for id in ids])

    def decode_stream(self, ids: Iterable[int], after: Iterable[int] = ()) -> Iterator[str]:
        """Yields the text that `ids` add to the tokens `after`, in pieces of whole characters."""
        # A token's text depends on the one before it, so the last piece is decoded again with it.
        shown, pending = list(after), []
        for id in ids:
            pending.append(id)
            piece = self._added_text(shown, pending)
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                shown, pending = pending, []
        if pending and (piece := self._added_text(shown, pending)):
            yield piece

    @property
    def size(self) -> int:
        return self._backend.get_vocab_size()

    @functools.cached_property
    def chat_template(self) -> str | None:
        if "chat_template.jinja" in self.files:
            return self._text("chat_template.jinja")
        template = self._json("tokenizer_config.json").get("chat_template")
        if isinstance(template, list):
            entries = (entry for entry in template if isinstance(entry, dict))
            template = {entry.get("name"): entry.get("template") for entry in entries}
        if isinstance(template, dict):
            if "default" not in template:
                raise ValueError(
                    'tokenizer_config.json has no chat template named "default". '
                    "Add one, or generate from a raw prompt."
                )
            template = template["default"]
        return template or None

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """The spellings of `bos_token`, `eos_token` and the like."""
        named = {}
        for file in ("special_tokens_map.json", "tokenizer_config.json"):
            for name, token in self._json(file).items():
                spelling = token.get("content") if isinstance(token, dict) else token
                if name.endswith("_token") and isinstance(spelling, str):
                    named[name] = spelling
        return named

    def named_ids(self, name: str) -> list[int]:
        """Returns every id that the folder gives for a token such as "eos_token"."""
        found: list[Any] = []
        if name in self.named_tokens:
            found.append(self._backend.token_to_id(self.named_tokens[name]))
        for file in ("generation_config.json", CONFIG):
            ids = self._json(file).get(f"{name}_id")
            found += ids if isinstance(ids, list) else [ids]
        return list(dict.fromkeys(id for id in found if isinstance(id, int) and id >= 0))

    def _added_text(self, before: list[int], ids: list[int]) -> str:
        return self.decode(before + ids)[len(self.decode(before)) :]

    @functools.cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return self._parse()

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        backend = self._parse()  # a second copy, since switching one would race between threads
        backend.encode_special_tokens = True
        return backend

    def _parse(self) -> tokenizers.Tokenizer:
        if TOKENIZER not in self.files and WORD_PIECES in self.files:
            return self._parse_word_pieces()
        if TOKENIZER not in self.files:
            raise FileNotFoundError(
                f"The model has no {TOKENIZER}. Write one into the float model's folder with "
                "transformers' AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
            )
        try:
            backend = tokenizers.Tokenizer.from_str(self._text(TOKENIZER))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{TOKENIZER} cannot be read ({error}). Restore the file.") from None
        # Settings left over from training would cut or pad the text without a word.
        backend.no_truncation()
        backend.no_padding()
        backend.add_tokens([t for t in self._declared() if backend.token_to_id(t.content) is None])
        return backend

    def _declared(self) -> list[tokenizers.AddedToken]:
        """The added tokens of tokenizer_config.json, where a fine-tune may have its only copy."""
        flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
        entries = self._json("tokenizer_config.json").get("added_tokens_decoder") or {}
        try:
            return [
                tokenizers.AddedToken(**{k: v for k, v in entries[id].items() if k in flags})
                for id in sorted(entries, key=int)
            ]
        except (AttributeError, TypeError, ValueError):
            raise ValueError("tokenizer_config.json has a damaged added_tokens_decoder.") from None

    def _parse_word_pieces(self) -> tokenizers.Tokenizer:
        """Builds what transformers' `BertTokenizer` does from a list of word pieces."""
        settings = Settings(self._json("tokenizer_config.json"), "tokenizer_config.json")
        settings.choice("tokenizer_class", _WORD_PIECE_CLASSES, "BertTokenizer")
        pieces = re.split(r"\r?\n", self._text(WORD_PIECES).rstrip("\r\n"))
        names = ("unk", "sep", "cls", "pad", "mask")
        special = {
            f"{n}_token": self.named_tokens.get(f"{n}_token", f"[{n.upper()}]") for n in names
        }
        if missing := set(special.values()).difference(pieces):
            raise ValueError(f"{WORD_PIECES} has no {min(missing)}. Restore the file.")
        lowercase = settings.get("do_lower_case", bool, True)
        built = tokenizers.BertWordPieceTokenizer(
            {piece: id for id, piece in enumerate(pieces)},
            lowercase=lowercase,
            strip_accents=settings.get("strip_accents", bool, lowercase),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", bool, True),
            **special,
        )
        return tokenizers.Tokenizer.from_str(built.to_str())

    def _text(self, name: str) -> str:
        return self.files[name].decode("utf-8-sig")

    def _json(self, name: str) -> dict[str, Any]:
        return parse_json(self.files.get(name, b"{}"), name)


def describe(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns its tokenizer.json, with the tokens that the other files add."""
    return json.loads(tokenizer._backend.to_str())


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"Expected text, not {type(text).__name__}.")
    if found := re.search("[\ud800-\udfff]", text):
        raise ValueError(f"The text has {found[0]!a}, which is no character. Give it as UTF-8.")
    return text
