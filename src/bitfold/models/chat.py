"""Renders chat templates in the environment that transformers gives them."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], named_tokens: Mapping[str, str]
) -> str:
    """Returns the text of a conversation, ending where the assistant's answer starts."""
    try:
        return _compile(template).render(
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            **named_tokens,
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(
            f"The chat template failed: {error}. Change the messages, or use a raw prompt."
        ) from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    # Templates come with downloaded models, so they run in the sandbox.
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)
