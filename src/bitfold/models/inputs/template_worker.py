"""Renders chat templates in the environment that transformers gives them, for `Confined`.

A template is a program that came with a download. Jinja's sandbox keeps it away from Python, and
this process's limits from the time and memory of the one that asked.
"""

import datetime
import functools
import json
import resource
from typing import Any, NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

_GROWTH = 1_000_000  # Characters.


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
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(template)


def answer(line: str) -> dict[str, Any]:
    """Returns a template's text, or without values the names of the variables that it reads."""
    try:
        template, values = json.loads(line)
        if values is None:
            tree = _compile(template).environment.parse(template)
            return {"result": [*jinja2.meta.find_undeclared_variables(tree)]}
        if len(text := _compile(template).render(values)) > 2 * len(line) + _GROWTH:
            return {"error": f"it adds over {_GROWTH} characters to the messages"}
        return {"result": text}
    except MemoryError:
        return {"error": f"it needs over {resource.getrlimit(resource.RLIMIT_DATA)[0] >> 20} MiB"}
    except Exception as error:  # A template can fail in any way.
        return {"error": str(error)[:500]}
