"""Text to token ids and back, by a model folder's tokenizer files."""

import codecs
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from tokenizers.decoders import DecodeStream

from bitfold.errors import InputError, UsageError
from bitfold.models.inputs import history, tokenizer_files
from bitfold.models.inputs.chat import (
    Disguises,
    Message,
    render_chat,
    template_variables,
    variables_of,
)
from bitfold.models.inputs.reply_formats import HERMES, ReplyFormat, find_format
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
# Byte-level BPE spells a printable byte as in Latin-1, and the others from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
BYTE_LEVEL |= {chr(0x100 + index): byte for index, byte in enumerate(_UNPRINTABLE)}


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
        return hash(self.files[files.CONFIG])

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """Returns the ids of `text`.

        With `special`, the spelling of a special token stands for that token, and a model that uses
        a start token gets it once: it is added unless the text begins with it. Without `special`,
        the result holds ordinary tokens only.
        """
        if not special:
            return _encode(self._literal_backend, _checked(text), special=False).ids
        ids = _encode(self._backend, _checked(text), special=True).ids
        return _starting_with(start_ids(self), ids[len(self._added_start) :])

    def encode_segments(
        self, text: str, pair: str | None = None, *, limit: int
    ) -> tuple[list[int], list[int]]:
        """Returns the ids of a text or a pair, cut to `limit`, and which text each is from."""
        if limit not in self._truncating_backends:
            backend = tokenizer_files.build(self.files)
            settings = Settings.parse(self.files, files.TOKENIZER_CONFIG)
            side = settings.choice("truncation_side", ("left", "right"), "right")
            backend.enable_truncation(limit, direction=side)
            self._truncating_backends[limit] = backend
        backend = self._truncating_backends[limit]
        if pair is None:
            encoding = _encode(backend, _checked(text), special=True)
        else:
            # The library joins every piece cut from one text with every piece of the other. So
            # they are shortened first, in a way that keeps the longer one the longer.
            first, second = (_encode(self._backend, _checked(x), False) for x in (text, pair))
            longest = max(len(first), len(second))
            assert backend.truncation
            for part in (first, second):
                length = limit + (len(part) == longest)
                part.truncate(length, direction=backend.truncation["direction"])
            encoding = backend.post_process(first, second)
        return encoding.ids[:limit], encoding.type_ids[:limit]

    def encode_chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Message] | None = None,
        template_options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Returns the ids of a conversation in the chat template, up to where the answer starts.

        Each message has a `role`, and a `content` or other fields that the template reads, such as
        `tool_calls`. Only the template makes special tokens: their spellings anywhere in a message
        stay text, so that a message cannot end its own turn. The same goes for `tools` and
        `template_options`, such as `enable_thinking`. One that the template lacks is refused.
        The template also writes any start token, which is added only if the family requires one.
        An assistant's `reasoning_content` and `tool_calls` are adapted to what the template reads.
        """
        if self.chat_template is None:
            raise InputError("This model has no chat template. Give the prompt as plain text.")
        if not all(map(_is_message, messages)):
            raise UsageError('Each message must be like {"role": "user", "content": "Hello"}.')
        form, template = reply_format(self), self._tool_template if tools else self.chat_template
        messages = history.adapted(messages, form)
        tools = [history.completed(tool, template) for tool in tools or ()]
        if tools and form.tools_in_system:
            messages, tools = history.with_tools(messages, tools), None
        variables = template_variables(tools, template_options)
        (given, *safe), has_spellings = self._disguises.hide([variables, *messages])
        given = self.named_tokens | dict(zip(variables, given.values(), strict=True))
        safe = [history.written_out(message, form, template) for message in safe]
        text = _checked(render_chat(template, safe, given, list(variables)))
        # The text is encoded whole, since a part's ids can depend on what comes before it.
        backend, true_ids = self._disguised_backend if has_spellings else (self._backend, {})
        text = self._disguises.swap(text) if has_spellings else text
        ids = [true_ids.get(id, id) for id in _encode(backend, text, special=False).ids]
        return _starting_with(self._required_start, ids)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of `ids`, without special tokens."""
        return self._backend.decode([int(id) for id in ids])

    @property
    def size(self) -> int:
        return self._backend.get_vocab_size()

    @functools.cached_property
    def chat_template(self) -> str | None:
        if "default" not in self._templates:
            raise InputError(
                'tokenizer_config.json has no chat template named "default". '
                "Add one, or generate from a raw prompt."
            )
        return self._templates["default"] or None

    @functools.cached_property
    def named_tokens(self) -> dict[str, str]:
        """The spellings of `bos_token`, `eos_token` and the like."""
        return tokenizer_files.named_tokens(self.files)

    def named_ids(self, name: str) -> list[int]:
        """Returns every id that the folder gives for a token such as "eos_token"."""
        found: list[Any] = []
        if name in self.named_tokens and self._has_vocabulary:
            found.append(self._backend.token_to_id(self.named_tokens[name]))
        for file in (files.GENERATION_CONFIG, files.CONFIG):
            ids = Settings.parse(self.files, file).values.get(f"{name}_id")
            found += ids if isinstance(ids, list) else [ids]
        return list(dict.fromkeys(id for id in found if isinstance(id, int) and id >= 0))

    @functools.cached_property
    def _templates(self) -> dict[Any, Any]:
        if files.CHAT_TEMPLATE in self.files:
            return {"default": files.decode(self.files, files.CHAT_TEMPLATE)}
        template = Settings.parse(self.files, files.TOKENIZER_CONFIG).values.get("chat_template")
        if isinstance(template, list):
            entries = (entry for entry in template if isinstance(entry, dict))
            return {entry.get("name"): entry.get("template") for entry in entries}
        return template if isinstance(template, dict) else {"default": template}

    @property
    def _tool_template(self) -> str:
        """The template for a chat with tools, as transformers chooses it."""
        return self._templates.get("tool_use") or self.chat_template or ""

    @property
    def _has_vocabulary(self) -> bool:
        return files.TOKENIZER in self.files or files.WORD_PIECES in self.files

    @functools.cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return tokenizer_files.build(self.files)

    @functools.cached_property
    def _added_start(self) -> list[int]:
        """The tokens that the tokenizer puts before every text."""
        if not self._has_vocabulary:  # Such a model can still be calibrated on its own samples.
            adds = Settings.parse(self.files, files.TOKENIZER_CONFIG).values.get("add_bos_token")
            return self.named_ids("bos_token")[:1] if adds else []
        encoding = self._backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    @functools.cached_property
    def _required_start(self) -> list[int]:
        """The start token of a family that needs one even if its tokenizer adds none."""
        is_required = tokenizer_files.requires_start_token(self.files)
        return self.named_ids("bos_token")[:1] if is_required else []

    @functools.cached_property
    def _literal_backend(self) -> tokenizers.Tokenizer:
        return self._build_literal()  # A second copy, since switching one would race.

    @functools.cached_property
    def _special_tokens(self) -> dict[int, tokenizers.AddedToken]:
        added = self._backend.get_added_tokens_decoder()
        return {id: token for id, token in added.items() if token.special}

    @functools.cached_property
    def _disguises(self) -> Disguises:
        return Disguises([token.content for token in self._special_tokens.values()])

    @functools.cached_property
    def _disguised_backend(self) -> tuple[tokenizers.Tokenizer, dict[Any, int]]:
        """A tokenizer that reads disguises as tokens and spellings as text, and the true ids."""
        backend = self._build_literal()
        tokens = {
            id: tokenizers.AddedToken(
                self._disguises.swap(token.content),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            for id, token in self._special_tokens.items()
        }
        backend.add_tokens(list(tokens.values()))
        return backend, {backend.token_to_id(token.content): id for id, token in tokens.items()}

    def _build_literal(self) -> tokenizers.Tokenizer:
        backend = tokenizer_files.build(self.files)
        backend.encode_special_tokens = True
        return backend


class TextDecoder:
    """Turns the tokens that follow `after` into text, one at a time.

    If they go on with a character that `after` began, the text starts with that character.
    """

    def __init__(self, tokenizer: Tokenizer, after: Iterable[int] = ()) -> None:
        self._tokenizer, self._backend, after = tokenizer, tokenizer._backend, list(after)
        self._pending: list[int] = []
        self._restart(any(id not in tokenizer._special_tokens for id in after))
        # DecodeStream knows only tokens, and one may hold both whole characters and a part.
        self._utf8, self._begun = codecs.getincrementaldecoder("utf-8")("replace"), b""
        if tokenizer.decode(last := after[-3:]).endswith(_REPLACEMENT):
            self._utf8.decode(b"".join(token_bytes(tokenizer, int(id)) for id in last))
            self._begun = self._utf8.getstate()[0]
            self._utf8.reset()

    def continues(self, id: int) -> bool:
        """Whether a first token goes on with a character that `after` began."""
        return bool(self._begun) and b"\x80" <= token_bytes(self._tokenizer, id) < b"\xc0"

    def add(self, id: int) -> str:
        """Returns the whole characters that are new, if any."""
        begun, self._begun = self._begun * self.continues(id), b""
        if (begun or self._utf8.getstate()[0]) and id not in self._tokenizer._special_tokens:
            return self._utf8.decode(begun + token_bytes(self._tokenizer, id))
        self._pending.append(id)
        try:
            piece = self._stream.step(self._backend, id)
        except Exception:  # With byte fallback, an invalid byte spoils text that was shown already.
            piece = self.rest()
        if piece:
            self._pending.clear()
        return piece or ""

    def rest(self) -> str:
        """Takes what is held back: U+FFFD for an unfinished character."""
        if text := self._tokenizer.decode(self._pending):
            self._pending.clear()
            self._restart(follows_text=True)
        return self._utf8.decode(b"", final=True) + text

    def _restart(self, follows_text: bool) -> None:
        # Earlier text decides only whether a leading space is kept, so any letter stands for it.
        # Given the prompt itself, DecodeStream repeats it if it ends in U+FFFD.
        context = self._backend.encode("a" * follows_text, add_special_tokens=False).ids
        self._stream = DecodeStream(context, skip_special_tokens=True)


def pieces_of(tokenizer: Tokenizer, text: str) -> tokenizers.Encoding:
    """Returns a text's ordinary tokens, with their words and their places in it."""
    return _encode(tokenizer._literal_backend, _checked(text), special=False)


def framed(
    tokenizer: Tokenizer, first: tokenizers.Encoding, second: tokenizers.Encoding | None = None
) -> tokenizers.Encoding:
    """Puts the special tokens around one text or a pair."""
    return tokenizer._backend.post_process(first, second)


def special_spellings(tokenizer: Tokenizer) -> dict[int, str]:
    return {id: token.content for id, token in tokenizer._special_tokens.items()}


def reply_format(tokenizer: Tokenizer) -> ReplyFormat:
    return find_format(tokenizer._tool_template, special_spellings(tokenizer).values())


def template_options(tokenizer: Tokenizer) -> frozenset[str]:
    """Returns the variables that the chat template reads, with tools or without."""
    return variables_of(tokenizer.chat_template or "") & variables_of(tokenizer._tool_template)


def opened_thinking(tokenizer: Tokenizer, prompt: Iterable[int]) -> tuple[str, str] | None:
    """Returns the marks of the thinking that the end of `prompt` opens, as some templates do."""
    end = tokenizer._backend.decode([*map(int, prompt)][-32:], skip_special_tokens=False).rstrip()
    known = reply_format(tokenizer).thinking, HERMES.thinking
    return next((marks for marks in known if end.endswith(marks[0].rstrip())), None)


def token_bytes(tokenizer: Tokenizer, id: int) -> bytes:
    """Returns a token's UTF-8 as it is within a sentence, which may be part of a character.

    That of a special token is its spelling.
    """
    if id in tokenizer._special_tokens:
        return tokenizer._special_tokens[id].content.encode()
    decoder = TextDecoder(tokenizer, tokenizer._backend.encode("a", add_special_tokens=False).ids)
    text, token = decoder.add(id) or decoder.rest(), tokenizer._backend.id_to_token(id)
    if token and _REPLACEMENT in text:
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        if BYTE_LEVEL.keys() >= set(token):
            return bytes(map(BYTE_LEVEL.__getitem__, token))
    return text.encode()


def start_ids(tokenizer: Tokenizer) -> list[int]:
    """Returns the tokens that go before every text, without any that would go after it."""
    return [*(tokenizer._added_start or tokenizer._required_start)]


def describe(tokenizer: Tokenizer) -> dict[str, Any]:
    """Returns the contents of tokenizer.json, with the tokens that the other files add."""
    return json.loads(tokenizer._backend.to_str())


def _starting_with(start: list[int], ids: list[int]) -> list[int]:
    return ids if ids[: len(start)] == start else start + ids


def _encode(
    backend: tokenizers.Tokenizer, texts: str | tuple[str, str], special: bool
) -> tokenizers.Encoding:
    """Unlike `encode`, `encode_batch` releases the GIL, so a long text stalls no other thread."""
    return backend.encode_batch([texts], add_special_tokens=special)[0]


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    if (content := message.get("content")) is None:
        return any(value for key, value in message.items() if key != "role")
    return isinstance(content, str | list)


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise UsageError(f"Expected text, not {type(text).__name__}.")
    if found := re.search("[\ud800-\udfff]", text):
        raise InputError(f"The text has {found[0]!a}, which is no character. Give it as UTF-8.")
    return text
