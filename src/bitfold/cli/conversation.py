"""What `bitfold chat` does: a turn for each line, reusing the KV cache of earlier turns."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from bitfold.cli.console import note, piped_lines, write
from bitfold.errors import InputError
from bitfold.models.generation import replies
from bitfold.models.generation.completions import Request
from bitfold.models.generation.engine import Engine
from bitfold.models.language_model import ContextError, LanguageModel


def converse(lm: LanguageModel, memory: float, system: str | None = None, **options: Any) -> None:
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
        show_reply(replies.delta(job.take().pieces) for _ in engine.run([job]))
        assert job.transcript
        messages.append(replies.message(job.transcript.pieces))
        if job.ended_by == "max_tokens":
            note("The answer was cut at --max-tokens.")
        if job.ended_by == "context":
            note(f"Stopped: the context of {engine.context} tokens is full.")
            return


def show_reply(deltas: Iterable[Mapping[str, Any]]) -> None:
    """Thinking goes to stderr. The answer goes to stdout, as does a line of JSON for each call."""
    is_thinking, calls, has_answer = False, [], False
    for delta in deltas:
        if "reasoning_content" in delta:
            note(delta["reasoning_content"], end="")
            is_thinking = True
        if "content" in delta:
            note("\n\n" * is_thinking, end="")
            write(delta["content"], end="")
            is_thinking, has_answer = False, True
        calls += delta.get("tool_calls", ())
    note("\n" * is_thinking, end="")
    if has_answer or not calls:
        write("")
    for call in calls:
        write(json.dumps(call["function"], ensure_ascii=False))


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
