"""The flags that `generate`, `chat` and `serve` share, and the options that they stand for."""

import dataclasses
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from bitfold.errors import InputError
from bitfold.io.paths import expanded

Temperature = Annotated[float, typer.Option(min=0, help="0 is greedy.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")]
Drafts = Annotated[bool, typer.Option(help="Prompt-lookup speculative decoding.")]
Schema = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A JSON Schema that the answer must fit.")
]
Memory = Annotated[float, typer.Option(metavar="GB", min=0, max=1e6, help="The KV cache budget.")]


@dataclasses.dataclass
class _SharedFlags:
    top_k: Annotated[
        int | None, typer.Option(min=1, help="Sample from this many likeliest tokens.")
    ] = None
    top_p: Annotated[
        float, typer.Option(help="Nucleus sampling: the probability mass to keep.")
    ] = 1.0
    min_p: Annotated[
        float, typer.Option(help="Drop tokens under this share of the top probability.")
    ] = 0.0
    repetition_penalty: Annotated[
        float, typer.Option(help="Above 1, penalizes tokens already seen.")
    ] = 1.0
    presence_penalty: Annotated[
        float, typer.Option(help="Subtracted once from a generated token's logit.")
    ] = 0.0
    frequency_penalty: Annotated[
        float, typer.Option(help="Subtracted for each time a token was generated.")
    ] = 0.0
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A stop string. Repeatable.")
    ] = None
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None
    template_option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="For the chat template: enable_thinking=false."),
    ] = None
    model_defaults: Annotated[
        bool, typer.Option("--model-defaults", help="Take defaults from generation_config.json.")
    ] = False
    cache: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE", help="The KV cache's type: float32, float16, bfloat16, int8 or int4."
        ),
    ] = None


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the shared flags in place of the command's `**` parameter."""
    *own, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(_SharedFlags).parameters.values()
    command.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    return command


def given_options(context: typer.Context) -> dict[str, Any]:
    """Returns `system` and the `Options`, but only those typed, so that defaults can differ."""
    from bitfold.models.generation.completions import Options
    from bitfold.models.metadata.files import parse_json, read_small

    flags = {
        name: value
        for name, value in context.params.items()
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    options = {name: flags[name] for name in ("system", *Options.__annotations__) if name in flags}
    for name, kind in ("tools", list), ("schema", dict):
        if name in flags:
            path = expanded(flags[name])
            options[name] = parse_json(read_small(path), path, kind, remedy="Correct")
    if "template_option" in flags:
        options["template_options"] = dict(map(_assignment, flags["template_option"]))
    return options


def _assignment(text: str) -> tuple[str, Any]:
    """The value is JSON, or else a string."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--template-option is {text}. Give NAME=VALUE.")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value
