"""The commands that generate text."""

import contextlib
import dataclasses
import importlib.util
from pathlib import Path
from typing import Annotated, Any

import typer

from bitfold.cli import generation_flags as flags
from bitfold.cli.commands.common import Json, LoraOption, ModelArgument, load
from bitfold.cli.console import note, piped_lines, show
from bitfold.defaults import MAX_SLOTS
from bitfold.errors import InputError, MissingPackageError
from bitfold.progress_bars import progress_bar


@flags.with_shared_flags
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
    tools: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A JSON list of tools.")
    ] = None,
    schema: flags.Schema = None,
    logprobs: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Adds logprobs and the top N to --json.")
    ] = None,
    drafts: flags.Drafts = False,
    lora: LoraOption = None,
    as_json: Json = False,
    **_: Any,
) -> None:
    """Answer a chat prompt, or continue a text."""
    from bitfold import models
    from bitfold.cli.conversation import show_reply
    from bitfold.models.language_model import unwrap

    if prompt == "-":
        prompt = "\n".join(piped_lines())
    options = flags.given_options(context)
    system = options.pop("system", None)
    if logprobs is not None and not as_json:
        raise InputError("--logprobs are shown only with --json. Add that.")
    if system is not None and raw:
        raise InputError("--system needs the chat template, which --raw skips. Give only one.")
    lm = unwrap(load(model, lora))
    messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    given = prompt if system is None else messages
    if as_json:
        completion = models.generate(lm, given, **options)
        show(as_json, dataclasses.asdict(completion), "")
    else:
        stream = models.stream(lm, given, **options)
        show_reply(stream.deltas())
        assert stream.completion is not None
        completion = stream.completion
    # A cut text shows that it is, but JSON would just be invalid, and an answer missing.
    if completion.ended_by == "max_tokens" and (
        schema or tools or not completion.message["content"]
    ):
        note("The answer was cut at --max-tokens.")
    if completion.ended_by == "context":
        note(f"Stopped: the model's context of {lm.config.context} tokens is full.")


@flags.with_shared_flags
def chat(
    context: typer.Context,
    model: ModelArgument,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The limit per answer.")] = None,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = None,
    memory: flags.Memory = 4.0,
    drafts: flags.Drafts = True,
    lora: LoraOption = None,
    **_: Any,
) -> None:
    """Talk with a model, a line at a time."""
    from bitfold.cli.conversation import converse
    from bitfold.models.generation.completions import with_defaults
    from bitfold.models.language_model import unwrap_decoder

    options, lm = flags.given_options(context), unwrap_decoder(load(model, lora))
    options = with_defaults(lm, options, max_tokens=lm.config.context, drafts=drafts)
    converse(lm, memory * 1e9, **options)


@flags.with_shared_flags
def serve(
    context: typer.Context,
    model: Annotated[
        list[str],
        typer.Argument(metavar="MODEL", help="Folders, GGUF files or Hugging Face hub names."),
    ],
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
    name: Annotated[
        list[str] | None, typer.Option(help="A name in place of MODEL. Give one for each MODEL.")
    ] = None,
    slots: Annotated[int, typer.Option(min=1, max=MAX_SLOTS, help="The maximum batch size.")] = 16,
    queue: Annotated[int, typer.Option(min=0, help="How many more sequences may wait.")] = 64,
    memory: flags.Memory = 4.0,
    temperature: flags.Temperature = 1.0,
    drafts: flags.Drafts = True,
    lora: LoraOption = None,
    **_: Any,
) -> None:
    """Serve models through OpenAI's API, to chat, embed, rerank and transcribe.

    --lora applies to the first MODEL.
    """
    from bitfold import models

    if not all(
        map(importlib.util.find_spec, ("pydantic", "python_multipart", "starlette", "uvicorn"))
    ):
        raise MissingPackageError(
            "The server needs more packages. In bitfold's source folder, run "
            'pip install ".[serve]".'
        )
    from bitfold.serving.access import Access
    from bitfold.serving.application import Api, Server
    from bitfold.serving.served_models import generates_text

    access = Access(api_key, allow_origin or (), is_open)
    access.check_address(host)  # Before the models take their time to load.
    names = name or model
    if len(names) != len(model) or len(set(names)) != len(names):
        raise InputError("Each MODEL needs a name of its own. Give one --name for each, in order.")
    defaults = flags.given_options(context)
    loaded = [load(model[0], lora), *map(models.load, model[1:])]
    generates = any(map(generates_text, loaded))
    if not generates and (unused := defaults.keys() - {"drafts"}):
        raise InputError(f"The {min(unused)} setting needs a language model. Leave it out.")
    named = dict(zip(names, loaded, strict=True))
    api = Api(named, access, slots, queue, memory * 1e9, **defaults)
    with contextlib.closing(api):
        server = Server(api, host, port)
        with progress_bar("Compiling") as progress:
            api.warm_up(progress)
        for each in api.models.values():
            note(
                f"Serving {each.name} at {server.url}/v1, with a context of {each.context} tokens."
            )
        server.listen()
