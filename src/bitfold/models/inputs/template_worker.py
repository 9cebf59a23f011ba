"""Renders chat templates in the environment that transformers gives them, as a process of its own.

A template is a program that came with a download. Jinja's sandbox keeps it away from Python, and
this process's limits from the time and memory of the one that asked. It reads a JSON request from
each line, and answers with one. It imports nothing of bitfold's, so that it starts quickly.
"""

import datetime
import functools
import json
import resource
import signal
import sys
from typing import NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox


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


@functools.lru_cache(maxsize=8)
def _variables_of(template: str) -> set[str]:
    return jinja2.meta.find_undeclared_variables(_compile(template).environment.parse(template))


def _serve(seconds: int, memory: int, growth: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the process that asked.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if sys.platform == "linux":  # macOS refuses the limit.
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # It ends the process, even in native code.
        try:
            template, variables, needed = json.loads(line)
            answer = {"text": _compile(template).render(variables)}
            if len(answer["text"]) > 2 * len(line) + growth:
                answer = {"error": f"it adds over {growth} characters to the messages"}
            if unused := [name for name in needed if name not in _variables_of(template)]:
                answer = {"unused": unused[0]}
        except MemoryError:
            answer = {"error": f"it needs over {memory >> 20} MiB"}
        except Exception as error:  # A template can fail in any way.
            answer = {"error": str(error)[:500]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
