"""What `bitfold chat` does: a turn for each line, reusing the KV cache of earlier turns."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

from bitfold.cli.console import note, piped_lines, write
from bitfold.errors import InputError
from bitfold.models.generation.completions import Request
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.replies import ReplyReader
from bitfold.models.language_model import ContextError, LanguageModel


def converse(lm: LanguageModel, memory: float, system: str | None = None, **options: Any) -> None:
    """Answers go to stdout, and thinking to stderr."""
    if lm.tokenizer.chat_template is None:
        raise InputError("This model has no chat template. Continue a text with bitfold generate.")
    engine = Engine.serving(lm, 1, memory, **Request(lm, [], **options).settings)
    messages = [] if system is None else [{"role": "system", "content": system}]
    for line in filter(str.strip, _lines()):
        messages.append({"role": "user", "content": line})
        try:
            [job] = Request(lm, [messages], **options).jobs
            engine.check(job)
        except ContextError as error:
            if not sys.stdin.isatty():
                raise
            note(str(error))
            messages.pop()
            continue
        reader, answer = ReplyReader.of(job, lm.tokenizer, has_tools=False), ""
        has_thought = False
        for _ in engine.run([job]):
            for kind, text, _name in reader.read("".join(job.take().pieces), job.is_over):
                if kind == "thinking":
                    note(text, end="")
                    has_thought = True
                    continue
                if has_thought and not answer:
                    note("\n")
                write(text, end="")
                answer += text
        write("")
        messages.append({"role": "assistant", "content": answer})
        if job.ended_by == "max_tokens":
            note("The answer was cut at --max-tokens.")
        if job.ended_by == "context":
            note(f"Stopped: the context of {engine.context} tokens is full.")
            return


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from piped_lines()
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (It gives `input` a history and line editing.)
    note("Type a message. Ctrl-D ends the chat.")
    with contextlib.suppress(EOFError):
        yield from map(input, itertools.repeat("> "))
    note("")
