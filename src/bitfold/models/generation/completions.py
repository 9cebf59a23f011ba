"""Text generation: one prompt or a batch, whole or streamed."""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from bitfold.errors import InputError, UsageError
from bitfold.models.encoder_decoder import prompt_and_source
from bitfold.models.generation import replies
from bitfold.models.generation.constraints.grammars import Demands
from bitfold.models.generation.constraints.tools import for_template, offered
from bitfold.models.generation.engine import RESPONSIVE, Engine
from bitfold.models.generation.jobs import Ending, Job, Logprobs
from bitfold.models.generation.transcripts import Transcript
from bitfold.models.inputs.chat import Message
from bitfold.models.language_model import AnyModel, LanguageModel, unwrap
from bitfold.models.metadata import files
from bitfold.models.metadata.settings import Settings
from bitfold.ops.sampling import Bans, Biases, Sampling

Prompt = str | Sequence[Message] | Sequence[int]

# Keys of generation_config.json that are applied, replaced by `Options`, or change no token.
_HARMLESS = """
    _* *_token_id *_version cache_* *compile* do_sample max_length max_new_tokens output_*
    return_dict_in_generate temperature top_k top_p use_cache early_stopping length_penalty
    *suppress_tokens bad_words_ids stop_strings trust_remote_code
"""
_OFF_AT_0 = "epsilon_cutoff eta_cutoff min_length min_p no_repeat_ngram_size"
_OFF_AT_1 = "num_beam_groups num_beams num_return_sequences repetition_penalty typical_p"
_NEUTRAL = dict.fromkeys(_OFF_AT_0.split(), 0) | dict.fromkeys(_OFF_AT_1.split(), 1)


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
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    stop: str | Sequence[str]
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    schema: Mapping[str, Any] | type | None
    tools: Sequence[Message] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    template_options: Mapping[str, Any] | None
    model_defaults: bool
    drafts: bool


@dataclasses.dataclass(frozen=True)
class Completion:
    """The new text and its tokens, without the stop token, and what ended it.

    `text` is all that the model wrote. `message` has its parts, ready to append to a chat: the
    answer as `content`, and any `reasoning_content` and `tool_calls`.
    """

    text: str
    ids: list[int]
    ended_by: Ending
    logprobs: list[Logprobs] | None = None  # One for each of `ids`, if they were asked for.
    message: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False)


class Stream:
    """Iterates over pieces of text as they are made. `completion` is set when they run out."""

    def __init__(self, request: "Request") -> None:
        self.completion: Completion | None = None
        self._pieces = self._run(request.engine(seconds=RESPONSIVE), request.jobs[0])

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(self._pieces).text

    def deltas(self) -> Iterator[dict[str, Any]]:
        """Iterates instead over additions to `message`, such as `{"content": "Hel"}`."""
        return filter(None, (replies.delta([piece]) for piece in self._pieces))

    def _run(self, engine: Engine, job: Job) -> Iterator[replies.Piece]:
        for _ in engine.run([job]):
            yield from job.take().pieces
        self.completion = _completion(job)


def generate(lm: AnyModel, prompt: Prompt, **options: Unpack[Options]) -> Completion:
    """Continues `prompt`: a text, a list of chat messages, or token ids.

    An encoder-decoder reads the prompt with its encoder, and writes an answer to it.

    Args:
        max_tokens: the limit on new tokens (256). A full context also ends the text.
        temperature: 0, the default, is greedy.
        top_k, top_p: sample from the k likeliest tokens, then from the likeliest that add up to p.
        seed: makes sampling repeatable.
        raw: continue a text as it is, where it would be a user's message in the chat template.
        stop_ids: the tokens that end the text, in place of the model's own.
        cache: the type of the KV cache: "float32" (the default for float weights), "float16"
            (for quantized ones on a CPU), "bfloat16" (for those on a GPU or TPU) or "int8".
        min_p: leave out the tokens that are less likely than this share of the likeliest.
        repetition_penalty: above 1, it shrinks the logits of the tokens in the prompt and the text.
        presence_penalty, frequency_penalty: subtracted from a generated token's logit, once and
            for each occurrence respectively.
        stop: strings that end the answer, and are left out of it. Thinking and calls may hold them.
        logprobs: report each token's log probability, and those of this many likeliest tokens.
        logit_bias: numbers from -100 to 100 that are added to logits, by token id.
        schema: a JSON Schema or a Pydantic model. The answer is then JSON that fits it.
        tools, template_options: for the chat template, such as `{"enable_thinking": False}`.
        tool_choice, parallel_tool_calls: as in OpenAI's API, and so is a tool's `strict`.
        model_defaults: take the defaults of these options from generation_config.json.
        drafts: use prompt-lookup speculative decoding, which is faster where text is repeated.
    """
    return generate_batch(lm, [prompt], **options)[0]


def generate_batch(
    lm: AnyModel, prompts: Sequence[Prompt], **options: Unpack[Options]
) -> list[Completion]:
    """Continues prompts of any lengths, up to 32 at a time.

    Takes the options of `generate`. Prompt `i` is sampled with the seed `seed + i`.
    """
    if isinstance(prompts, str):
        raise UsageError("generate_batch takes a list of prompts. For one, use generate.")
    if len(prompts) == 0:
        return []
    request = Request(unwrap(lm), prompts, **options)
    for _ in request.engine().run(request.jobs):
        pass
    return list(map(_completion, request.jobs))


def _completion(job: Job) -> Completion:
    assert job.ended_by and job.transcript
    logprobs = None if job.top is None else job.logprobs[: len(job.ids)]
    text, message = replies.joined(job.transcript.pieces), replies.message(job.transcript.pieces)
    return Completion(text, job.ids, job.ended_by, logprobs, message)


def stream(lm: AnyModel, prompt: Prompt, **options: Unpack[Options]) -> Stream:
    """Yields the text of `generate` in pieces of whole characters, as it is made."""
    return Stream(Request(unwrap(lm), [prompt], **options))


class Request:
    """Checked prompts and options: a job for each prompt, and the `settings` of their engine."""

    def __init__(self, lm: LanguageModel, prompts: Sequence[Prompt], **given: Any) -> None:
        if unknown := given.keys() - Options.__annotations__.keys():
            raise UsageError(f"There is no option {min(unknown)!r}. See help(models.generate).")
        options = with_defaults(lm, given, max_tokens=256)
        if operator.index(max_tokens := options["max_tokens"]) < 1:
            raise InputError(f"max_tokens must be at least 1, not {max_tokens}.")
        settings = Settings.parse(lm.side_files, files.GENERATION_CONFIG)
        stop, stop_ids = _listed(options.get("stop", ())), options.get("stop_ids")
        if stop_ids is None:
            stop_ids = lm.tokenizer.named_ids("eos_token")
            stop += _listed(settings.get("stop_strings", (str, list), []))
        sampling = Sampling.of(**{n: options[n] for n in Sampling._fields if n in options})
        bias = options.get("logit_bias")
        biases = Biases.of(bias, lm.config.vocabulary) if bias else None
        demands, options["tools"] = Demands.of(options), list(map(for_template, offered(options)))
        tokenized, seed = [_encode(lm, prompt, options) for prompt in prompts], options.get("seed")
        inputs = [prompt_and_source(lm, ids) for ids, _ in tokenized]
        encoded = [(own[0], is_chat) for own, (_, is_chat) in zip(inputs, tokenized, strict=True)]
        reader = functools.partial(replies.ReplyReader.of, lm.tokenizer, tools=options["tools"])
        constraints = demands.constraints(lm, stop_ids, encoded) if demands else None
        self.jobs = [
            Job(
                prompt,
                max_tokens,
                sampling,
                seed=None if seed is None else seed + index,
                top=options.get("logprobs"),
                transcript=Transcript(
                    lm.tokenizer, prompt, stop, reader(prompt) if is_chat else None
                ),
                biases=biases,
                constraint=constraints[index] if constraints else None,
                source=inputs[index][1],
            )
            for index, (prompt, is_chat) in enumerate(encoded)
        ]
        self.settings: dict[str, Any] = {"stops": stop_ids, "bans": _bans(lm, settings)}
        self.settings |= {name: options[name] for name in ("cache", "drafts") if name in options}
        self.engine = functools.partial(Engine.for_jobs, lm, self.jobs, **self.settings)
        settings.warn_of_unknown(" ".join([_HARMLESS, *options]), **_NEUTRAL)


def with_defaults(lm: LanguageModel, options: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """Fills `options` from generation_config.json if `model_defaults`, and then from `defaults`."""
    return {**defaults, **(_read_defaults(lm) if options.get("model_defaults") else {}), **options}


def _read_defaults(lm: LanguageModel) -> dict[str, Any]:
    """Returns the options that generation_config.json sets. It samples only with `do_sample`."""
    settings = Settings.parse(lm.side_files, files.GENERATION_CONFIG)
    names = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
    options = {name: settings.get(name, (int, float)) for name in names if settings.has(name)}
    is_sampled = settings.get("do_sample", bool, False)
    options["temperature"] = options.get("temperature", 1.0) if is_sampled else 0.0
    if options.get("top_k", 1) < 1:  # Both 0 and -1 are written for no limit.
        del options["top_k"]
    if settings.has("max_new_tokens"):
        options["max_tokens"] = settings.size("max_new_tokens")
    try:
        settings.refuse_unknown(_HARMLESS, **_NEUTRAL)
    except InputError as error:
        raise InputError(f"{error} Give the options yourself, not the model's defaults.") from None
    return options


def _bans(lm: LanguageModel, settings: Settings) -> Bans:
    """Returns the tokens that the model's authors forbid, which like stop tokens always apply."""

    def known(ids: Any) -> tuple[int, ...]:
        return tuple(id for id in ids if isinstance(id, int) and 0 <= id < lm.config.vocabulary)

    # As in transformers, a bad word cannot keep the text from ending.
    ends = [[id] for id in lm.tokenizer.named_ids("eos_token")]
    words = [word for word in settings.get("bad_words_ids", list, []) if word not in ends]
    return Bans.of(
        known(settings.get("suppress_tokens", list, [])),
        known(settings.get("begin_suppress_tokens", list, [])),
        tuple(w for w in words if isinstance(w, list) and w and known(w[-1:])),
    )


def _listed(strings: str | Sequence[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)


def _encode(lm: LanguageModel, prompt: Any, options: Mapping[str, Any]) -> tuple[Any, bool]:
    """Returns a prompt's ids, and whether they are of a chat."""
    raw, tools, template_options = map(options.get, ("raw", "tools", "template_options"))
    if isinstance(prompt, str) and prompt and not raw and lm.tokenizer.chat_template is not None:
        prompt = [{"role": "user", "content": prompt}]
    is_chat = len(prompt) > 0 and isinstance(prompt, Sequence) and isinstance(prompt[0], Mapping)
    if len(prompt) == 0:
        ids = prompt
    elif is_chat:
        ids = lm.tokenizer.encode_chat(prompt, tools=tools, template_options=template_options)
    elif tools or template_options:
        raise InputError("tools and template_options are for a prompt in a chat template.")
    elif isinstance(prompt, str):
        ids = lm.tokenizer.encode(prompt)
    elif np.ndim(prompt) == 1 and not isinstance(prompt[0], str):
        ids = prompt
    else:
        raise UsageError(
            "A prompt is a text, a list of chat messages or a list of token ids. "
            "For several, use generate_batch."
        )
    if len(ids) == 0:
        raise InputError("The prompt is empty. Give some text to continue.")
    return ids, is_chat
