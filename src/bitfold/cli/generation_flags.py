"""The flags that `generate`, `chat` and `serve` share, and the options that they stand for."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from bitfold.errors import InputError
from bitfold.io.paths import expanded
from bitfold.models.metadata.files import parse_json, read_small

Temperature = Annotated[float, typer.Option(min=0, help="0 is greedy.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")]
TopK = Annotated[int | None, typer.Option(min=1, help="Sample from this many likeliest tokens.")]
TopP = Annotated[float, typer.Option(help="Nucleus sampling: the probability mass to keep.")]
MinP = Annotated[float, typer.Option(help="Drop tokens under this share of the top probability.")]
RepetitionPenalty = Annotated[float, typer.Option(help="Above 1, penalizes tokens already seen.")]
PresencePenalty = Annotated[
    float, typer.Option(help="Subtracted once from a generated token's logit.")
]
FrequencyPenalty = Annotated[
    float, typer.Option(help="Subtracted for each time a token was generated.")
]
Stop = Annotated[list[str] | None, typer.Option(metavar="TEXT", help="A stop string. Repeatable.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
Tools = Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON list of OpenAI's tools.")]
TemplateOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For the chat template: enable_thinking=false."),
]
ModelDefaults = Annotated[
    bool, typer.Option("--model-defaults", help="Take the defaults from generation_config.json.")
]
Drafts = Annotated[bool, typer.Option(help="Prompt-lookup speculative decoding.")]
CacheType = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="The KV cache's type: float32, float16, bfloat16 or int8."),
]
Memory = Annotated[float, typer.Option(metavar="GB", min=0, max=1e6, help="The KV cache budget.")]

_PASSED_THROUGH = """
    max_tokens temperature seed raw top_k top_p min_p repetition_penalty presence_penalty
    frequency_penalty stop logprobs model_defaults
"""


def given_options(context: typer.Context) -> dict[str, Any]:
    """Returns options of `generate` for the flags that were given, so that defaults can differ."""
    flags = {
        name: value
        for name, value in context.params.items()
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    options = {name: flags[name] for name in _PASSED_THROUGH.split() if name in flags}
    if "tools" in flags:
        path = expanded(flags["tools"])
        options["tools"] = parse_json(read_small(path), path, list)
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
