"""The commands that generate text."""

import contextlib
import dataclasses
import importlib.util
import sys
from typing import Annotated

import typer

from bitfold import models
from bitfold.cli import generation_flags as flags
from bitfold.cli.commands.common import Json, ModelArgument
from bitfold.cli.console import note, show, write
from bitfold.cli.conversation import converse
from bitfold.errors import InputError, MissingPackageError
from bitfold.models.generation.completions import read_defaults
from bitfold.models.generation.engine import BATCH_SIZES, Engine
from bitfold.models.inputs.text_files import decoded_lines
from bitfold.models.language_model import unwrap


def generate(
    context: typer.Context,
    model: ModelArgument,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="A text, or - for standard input.")
    ],
    max_tokens: Annotated[int, typer.Option(min=1, help="The limit on new tokens.")] = 256,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    top_k: flags.TopK = None,
    top_p: flags.TopP = 1.0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    presence_penalty: flags.PresencePenalty = 0.0,
    frequency_penalty: flags.FrequencyPenalty = 0.0,
    stop: flags.Stop = None,
    system: flags.System = None,
    template_option: flags.TemplateOption = None,
    model_defaults: flags.ModelDefaults = False,
    cache: flags.CacheType = None,
    tools: flags.Tools = None,
    logprobs: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Adds logprobs and the top N to --json.")
    ] = None,
    drafts: flags.Drafts = False,
    as_json: Json = False,
) -> None:
    """Answer a chat prompt, or continue a text."""
    if prompt == "-":
        prompt = "".join(decoded_lines(sys.stdin.buffer, "Standard input")).removesuffix("\n")
    if logprobs is not None and not as_json:
        raise InputError("--logprobs are shown only with --json. Add that.")
    if system is not None and raw:
        raise InputError("--system needs the chat template, which --raw skips. Give only one.")
    options, lm = flags.given_options(context), unwrap(models.load(model))
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    pieces = models.stream(
        lm, prompt if system is None else messages, cache=cache, drafts=drafts, **options
    )
    for piece in pieces:
        if not as_json:
            write(piece, end="")
    assert pieces.completion is not None
    show(as_json, dataclasses.asdict(pieces.completion), "")
    if pieces.completion.ended_by == "context":
        note(f"Stopped: the model's context of {lm.config.context} tokens is full.")


def chat(
    context: typer.Context,
    model: ModelArgument,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The limit per answer.")] = None,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = 1.0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    presence_penalty: flags.PresencePenalty = 0.0,
    frequency_penalty: flags.FrequencyPenalty = 0.0,
    stop: flags.Stop = None,
    system: flags.System = None,
    template_option: flags.TemplateOption = None,
    model_defaults: flags.ModelDefaults = False,
    cache: flags.CacheType = None,
    memory: flags.Memory = 4.0,
    drafts: flags.Drafts = True,
) -> None:
    """Talk with a model, a line at a time."""
    options, lm = flags.given_options(context), unwrap(models.load(model))
    defaults = {"max_tokens": lm.config.context} | (read_defaults(lm) if model_defaults else {})
    converse(lm, Engine.serving(lm, 1, memory * 1e9, cache, drafts), system, defaults | options)


def serve(
    context: typer.Context,
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = 8080,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="BITFOLD_API_KEY", help="The key that clients send."),
    ] = None,
    is_open: Annotated[
        bool, typer.Option("--open", help="Serve other machines, though there is no API key.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ORIGIN", help="Lets this web origin call the API (CORS). Repeatable."
        ),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name, if not MODEL.")] = None,
    slots: Annotated[
        int, typer.Option(min=1, max=max(BATCH_SIZES), help="The maximum batch size.")
    ] = 4,
    queue: Annotated[int, typer.Option(min=0, help="How many more sequences may wait.")] = 64,
    memory: flags.Memory = 4.0,
    temperature: flags.Temperature = 1.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = 1.0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    presence_penalty: flags.PresencePenalty = 0.0,
    frequency_penalty: flags.FrequencyPenalty = 0.0,
    stop: flags.Stop = None,
    system: flags.System = None,
    template_option: flags.TemplateOption = None,
    model_defaults: flags.ModelDefaults = False,
    cache: flags.CacheType = None,
    drafts: flags.Drafts = True,
) -> None:
    """Serve a model through OpenAI's API."""
    if not all(map(importlib.util.find_spec, ("pydantic", "starlette", "uvicorn"))):
        raise MissingPackageError(
            "The server needs more packages. In bitfold's source folder, run "
            'pip install ".[serve]".'
        )
    from bitfold.serving.access import Access
    from bitfold.serving.application import Api, Server

    access = Access(api_key, allow_origin or (), is_open)
    access.check_address(host)  # Before the model takes its time to load.
    defaults, loaded = flags.given_options(context), models.load(model)
    defaults |= {"system": system} if system else {}
    if defaults or cache:  # These flags need a language model.
        lm = unwrap(loaded)
        defaults = (read_defaults(lm) if defaults.pop("model_defaults", False) else {}) | defaults
    api = Api(
        loaded,
        name or model,
        access=access,
        slots=slots,
        queue=queue,
        memory=memory * 1e9,
        cache=cache,
        drafts=drafts,
        defaults=defaults,
    )
    with contextlib.closing(api):
        server = Server(api, host, port)
        note(f"Serving {api.name} at {server.url}/v1, with a context of {api.context} tokens.")
        server.listen()
