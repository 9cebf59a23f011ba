"""Text generation: one prompt or a batch, whole or streamed."""

import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from bitfold.models.generation.decoding import Decoder
from bitfold.models.generation.sampling import Sampling
from bitfold.models.inputs.chat import Message
from bitfold.models.language_model import AnyModel, LanguageModel, unwrap
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings

Prompt = str | Sequence[Message] | Sequence[int]

# Tokens for each call of the compiled loop while streaming: fluent to the eye, and few calls.
_STREAM_STEPS = 4
# Each size of batch is compiled, so there are few. Past the largest, a row gets no cheaper.
_BATCH_SIZES = 1, 2, 4, 8, 16, 32
# Of generation_config.json: the token ids are read, and `Options` stand in for the rest of these.
_HARMLESS = """
    _* *_token_id *_version cache_implementation do_sample max_length max_new_tokens output_*
    return_dict_in_generate temperature top_k top_p use_cache early_stopping length_penalty
"""
_OFF_AT_0 = "epsilon_cutoff", "eta_cutoff", "min_length", "min_p", "no_repeat_ngram_size"
_OFF_AT_1 = (
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "repetition_penalty",
    "typical_p",
)
_NEUTRAL = dict.fromkeys(_OFF_AT_0, 0) | dict.fromkeys(_OFF_AT_1, 1)


class Options(TypedDict, total=False):
    """The keyword arguments of `generate`, `generate_batch` and `stream`."""

    max_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    seed: int | None
    raw: bool
    stop_ids: Sequence[int] | None
    cache: str | None


@dataclasses.dataclass(frozen=True)
class Completion:
    """The new text and its tokens, without the stop token, and what ended it."""

    text: str
    ids: list[int]
    ended_by: Literal["stop", "max_tokens", "context"]


class Stream:
    """Iterates over pieces of text as they are made. `completion` is set when they run out."""

    def __init__(self, request: "_Request") -> None:
        self.completion: Completion | None = None
        self._pieces = self._run(request, request.decoder(0, 1))

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def _run(self, request: "_Request", decoder: Decoder) -> Iterator[str]:
        ids: list[int] = []

        def tokens() -> Iterator[int]:
            for block in decoder.run(_STREAM_STEPS):
                new = block[block >= 0].tolist()
                ids.extend(new)
                yield from new

        yield from request.lm.tokenizer.decode_stream(tokens(), after=request.prompts[0])
        self.completion = request.completion(0, ids)


def generate(lm: AnyModel, prompt: Prompt, **options: Unpack[Options]) -> Completion:
    """Continues `prompt`: a text, a list of chat messages, or token ids.

    Args:
        max_tokens: the most new tokens (256). The end of the model's context also ends the text.
        temperature: 0, the default, is greedy.
        top_k, top_p: sample from the k likeliest tokens, then from the likeliest that add up to p.
        seed: makes sampling repeatable.
        raw: continue a text as it is, where it would be a user's message in the chat template.
        stop_ids: the tokens that end the text, in place of the model's own.
        cache: the type of the KV cache: "float32" (the default for float weights), "float16"
            (the default for quantized ones) or "int8".
    """
    return generate_batch(lm, [prompt], **options)[0]


def generate_batch(
    lm: AnyModel, prompts: Sequence[Prompt], **options: Unpack[Options]
) -> list[Completion]:
    """Continues prompts of any lengths together, reading the weights once a step for up to 32.

    Takes the options of `generate`. Prompt `i` is sampled with the seed `seed + i`.
    """
    if isinstance(prompts, str):
        raise TypeError("generate_batch takes a list of prompts. For one, use generate.")
    if len(prompts) == 0:
        return []
    request = _Request(unwrap(lm), prompts, **options)
    completions: list[Completion] = []
    while left := len(prompts) - len(completions):
        decoder = request.decoder(len(completions), _batch_size(left))
        for ids in np.concatenate(list(decoder.run())).T:
            completions.append(request.completion(len(completions), ids[ids >= 0].tolist()))
    return completions


def _batch_size(prompts: int) -> int:
    """Returns the largest size that needs little padding: under half, and 3 rows or a quarter."""
    return max(n for n in _BATCH_SIZES if prompts > n / 2 and n - prompts <= max(3, n // 4))


def stream(lm: AnyModel, prompt: Prompt, **options: Unpack[Options]) -> Stream:
    """Yields the text of `generate` in pieces of whole characters, as it is made."""
    return Stream(_Request(unwrap(lm), [prompt], **options))


class _Request:
    """Checked prompts and options, and decoders for them."""

    def __init__(
        self,
        lm: LanguageModel,
        prompts: Sequence[Prompt],
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        raw: bool = False,
        stop_ids: Sequence[int] | None = None,
        cache: str | None = None,
    ) -> None:
        if operator.index(max_tokens) < 1:
            raise ValueError(f"max_tokens must be at least 1, not {max_tokens}.")
        self.lm, self.max_tokens = lm, max_tokens
        self.prompts = [_encode(lm, prompt, raw) for prompt in prompts]
        self._seed = seed
        self._options: dict[str, Any] = {
            "sampling": Sampling.of(temperature, top_k, top_p),
            "stops": lm.tokenizer.named_ids("eos_token") if stop_ids is None else list(stop_ids),
            "cache": cache,
        }
        settings = Settings.parse(lm.side_files, files.GENERATION_CONFIG)
        settings.warn_of_unknown(_HARMLESS, **_NEUTRAL)

    def decoder(self, start: int, rows: int) -> Decoder:
        """Returns one for a batch of `rows`, filled with the prompts from `start` on."""
        prompts, seed = self.prompts[start : start + rows], self._seed
        seed = None if seed is None else seed + start
        return Decoder(self.lm, prompts, self.max_tokens, seed=seed, rows=rows, **self._options)

    def completion(self, row: int, ids: list[int]) -> Completion:
        prompt = self.prompts[row]
        text = "".join(self.lm.tokenizer.decode_stream(ids, after=prompt))
        if len(ids) == self.max_tokens:
            return Completion(text, ids, "max_tokens")
        full = len(prompt) + len(ids) == self.lm.config.context
        return Completion(text, ids, "context" if full else "stop")


def _encode(lm: LanguageModel, prompt: Any, raw: bool) -> np.ndarray:
    if len(prompt) == 0:
        ids = prompt
    elif isinstance(prompt, str):
        if raw or lm.tokenizer.chat_template is None:
            ids = lm.tokenizer.encode(prompt)
        else:
            ids = lm.tokenizer.encode_chat([{"role": "user", "content": prompt}])
    elif isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping):
        ids = lm.tokenizer.encode_chat(prompt)
    elif np.ndim(prompt) == 1 and not isinstance(prompt[0], str):
        ids = prompt
    else:
        raise TypeError(
            "A prompt is a text, a list of chat messages or a list of token ids. "
            "For several, use generate_batch."
        )
    if len(ids) == 0:
        raise ValueError("The prompt is empty. Give some text to continue.")
    lm.check_length(len(ids) + 1, "The prompt, with one new token,")
    return lm.check_ids(ids, "The prompt")
