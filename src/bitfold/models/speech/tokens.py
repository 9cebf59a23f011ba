"""Whisper's special tokens, and the rules for where each may come."""

import dataclasses
import re
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.layout import split_last
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.inputs.tokenizer import special_spellings
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings
from bitfold.ops.sampling import Rows

# The names that transformers accepts, each before its code. Fine-tuned folders often state one.
_NAMES = """
    afrikaans af albanian sq amharic am arabic ar armenian hy assamese as azerbaijani az bashkir ba
    basque eu belarusian be bengali bn bosnian bs breton br bulgarian bg burmese my cantonese yue
    castilian es catalan ca chinese zh croatian hr czech cs danish da dutch nl english en
    estonian et faroese fo finnish fi flemish nl french fr galician gl georgian ka german de
    greek el gujarati gu haitian ht hausa ha hawaiian haw hebrew he hindi hi hungarian hu
    icelandic is indonesian id italian it japanese ja javanese jw kannada kn kazakh kk khmer km
    korean ko lao lo latin la latvian lv letzeburgesch lb lingala ln lithuanian lt luxembourgish lb
    macedonian mk malagasy mg malay ms malayalam ml maltese mt mandarin zh maori mi marathi mr
    moldavian ro moldovan ro mongolian mn myanmar my nepali ne norwegian no nynorsk nn occitan oc
    panjabi pa pashto ps persian fa polish pl portuguese pt punjabi pa pushto ps romanian ro
    russian ru sanskrit sa serbian sr shona sn sindhi sd sinhala si sinhalese si slovak sk
    slovenian sl somali so spanish es sundanese su swahili sw swedish sv tagalog tl tajik tg
    tamil ta tatar tt telugu te thai th tibetan bo turkish tr turkmen tk ukrainian uk urdu ur
    uzbek uz valencian ca vietnamese vi welsh cy yiddish yi yoruba yo
""".split()  # noqa: SIM905
_CODES = dict(zip(_NAMES[::2], _NAMES[1::2], strict=True)) | {"haitian creole": "ht"}
# Keys of generation_config.json that the tokenizer repeats, or that greedy decoding does not use.
_HARMLESS = """
    _* *_token_id *_version *_to_id alignment_heads cache_* do_sample max_length max_new_tokens
    output_* return_* use_cache
"""
_MULTILINGUAL_VOCABULARY = 51865


class Tokens(NamedTuple):
    """Text comes first in the vocabulary, then `end` and other special tokens, then timestamps."""

    end: int
    start: int
    previous: int  # It marks a prompt.
    no_timestamps: int
    languages: dict[str, int]  # Empty if the model knows only English, and has no tasks either.
    tasks: dict[str, int]
    usual_language: str | None
    usual_task: str
    suppressed: list[int]
    suppressed_first: list[int]
    latest_first_timestamp: int
    vocabulary: int

    @classmethod
    def of(cls, model: EncoderDecoder) -> Self:
        settings = Settings.parse(model.side_files, files.GENERATION_CONFIG)
        older = Settings.parse(model.side_files, files.CONFIG)
        ids = {text[2:-2]: id for id, text in special_spellings(model.tokenizer).items()}
        marks = "endoftext", "startoftranscript", "startofprev", "notimestamps"
        vocabulary, tasks = model.config.vocabulary, ("transcribe", "translate")
        if missing := [name for name in marks + tasks if ids.get(name, vocabulary) >= vocabulary]:
            raise InputError(f"The tokenizer lacks <|{missing[0]}|>. Copy in Whisper's own.")

        def listed(key: str) -> list[Any]:
            return (settings if settings.values else older).get(key, list, [])

        is_multi = settings.get("is_multilingual", bool, vocabulary >= _MULTILINGUAL_VOCABULARY)
        languages = {n: id for n, id in ids.items() if is_multi and re.fullmatch("[a-z]{2,3}", n)}
        forced = [pair[-1] for pair in listed("forced_decoder_ids") if isinstance(pair, list)]
        language = next((name for name, id in languages.items() if id in forced), "")
        tokens = cls(
            end=ids["endoftext"],
            start=ids["startoftranscript"],
            previous=ids["startofprev"],
            no_timestamps=ids["notimestamps"],
            languages=languages,
            tasks={name: ids[name] for name in tasks if is_multi},
            usual_language=settings.get("language", str, language) or None,
            usual_task=settings.choice("task", tasks, tasks[ids["translate"] in forced]),
            suppressed=listed("suppress_tokens"),
            suppressed_first=listed("begin_suppress_tokens"),
            latest_first_timestamp=settings.get("max_initial_timestamp_index", int, vocabulary),
            vocabulary=vocabulary,
        )
        settings.warn_of_unknown(_HARMLESS, num_beams=1)
        return tokens

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def header(self) -> int:
        """How many tokens name the language and the task."""
        return 2 * bool(self.languages)

    def language_code(self, language: str) -> str:
        """Takes a code, a tag such as "pt-BR", an English name, or a token's spelling."""
        name = str(language).lower().strip("<|> ")
        code = _CODES.get(name, re.split("[-_]", name)[0])
        if code not in (known := self.languages or ["en"]):
            raise InputError(f"The model knows no language {language!r}. Use {', '.join(known)}.")
        return code

    def opening(self, language: str | None, task: str, timestamps: bool) -> list[np.ndarray]:
        """Returns the masks of the first tokens after `start`, as `Job.allowed` takes them."""
        steps: list[Any] = []
        if self.languages:
            steps += [self.languages[language] if language else [*self.languages.values()]]
            steps += [self.tasks[task]]
        ids = np.arange(self.vocabulary)
        earliest = ids[self.first_timestamp :][: max(self.latest_first_timestamp, 0) + 1]
        steps += [earliest if timestamps else self.no_timestamps]
        masks = [np.isin(ids, own) for own in steps]
        masks += [] if timestamps else [~np.isin(ids, self.suppressed_first)]
        whole_words = np.pad(masks, [(0, 0), (0, -self.vocabulary % 32)])
        return list(np.packbits(whole_words, axis=1, bitorder="little").view("<u4"))

    def rules(self, endless: bool = False) -> "TimestampRules":
        banned = [*self.suppressed, self.no_timestamps, *[self.end] * endless]
        is_free = ~np.isin(np.arange(self.first_timestamp), banned)
        return TimestampRules(is_free, self.end, self.header)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TimestampRules:
    """Narrows the masks of the tokens that follow the header and one more, as Whisper's authors do.

    If that one is a timestamp, a segment's text lies between two timestamps, which never go back.
    A timestamp must come if all of them together are likelier than any other token.
    """

    is_free: Any  # For each token before the timestamps, whether it is not suppressed.
    end: int = dataclasses.field(metadata={"static": True})
    header: int = dataclasses.field(metadata={"static": True})

    def __call__(self, logits: jax.Array, rows: Rows, history: jax.Array) -> jax.Array:
        first, vocabulary = len(self.is_free), logits.shape[1]
        tokens, places = history[rows.sequences], np.arange(history.shape[1], dtype=np.int32)[None]
        start, length = rows.prompt_lengths[:, None] + self.header, rows.lengths[:, None]
        is_stamp = (tokens >= first) & (start <= places) & (places < length)
        is_stamp &= (is_timed := (is_stamp & (places == start)).any(axis=1, keepdims=True))

        def has_stamp(place: jax.Array) -> jax.Array:
            return (is_stamp & (places == place)).any(axis=1, keepdims=True)

        opens = has_stamp(length - 1) & (has_stamp(length - 2) | (length - 1 == start))
        closes = has_stamp(length - 1) & ~opens
        latest = jnp.where(is_stamp, tokens, 0).max(axis=1, keepdims=True)
        lowest = jnp.where(opens, vocabulary, jnp.where(closes, latest, latest + 1))
        stamps = np.arange(first, vocabulary, dtype=np.int32)[None] >= lowest
        mass = jax.nn.logsumexp(logits[:, first:], axis=1, keepdims=True, where=stamps)
        others = self.is_free[None] & (~closes | (np.arange(first) >= self.end)[None])
        best = jnp.where(others, logits[:, :first], -jnp.inf).max(axis=1, keepdims=True)
        bits = jnp.concatenate([others & ~(is_timed & (mass > best)), stamps], axis=1)
        weights = (1 << np.arange(32, dtype=np.uint32))[None, None]
        words = jnp.where(split_last(bits, 32), weights, 0).sum(axis=2, dtype=jnp.uint32)
        return jnp.where(length > start, rows.allowed & words, rows.allowed)
