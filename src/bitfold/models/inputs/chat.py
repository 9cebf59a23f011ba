"""Renders chat templates within limits, and keeps what messages say apart from special tokens."""

import atexit
import contextlib
import json
import re
import secrets
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bitfold.errors import InputError, UsageError

Message = Mapping[str, Any]

_SECONDS, _MEMORY, _GROWTH = 2, 512 << 20, 1_000_000  # Of processor time, bytes and characters.

_lock = threading.Lock()
_worker: subprocess.Popen[bytes] | None = None


class Disguises:
    """Gives each special token a second spelling, which no text can guess.

    Messages go through the template with their quotations of special tokens disguised. Swapping
    the two spellings in the result then leaves disguised just the tokens that the template wrote.
    """

    def __init__(self, spellings: Sequence[str]) -> None:
        key = secrets.randbits(128)  # Digits come through any change of case, and through JSON.
        pairs = {spelling: f"{key}{index:06}." for index, spelling in enumerate(spellings)}
        self._seam = f"{key}."  # Keeps two texts from joining into a token, and is then dropped.
        self._swaps = pairs | {new: old for old, new in pairs.items()} | {self._seam: ""}
        self._starts = tuple({each[:cut] for each in spellings for cut in range(1, len(each))})
        self._ends = tuple({each[cut:] for each in spellings for cut in range(1, len(each))})
        longest_first = map(re.escape, sorted(spellings, key=len, reverse=True))
        self._pattern = re.compile("|".join([*longest_first, rf"{key}(?:\d{{6}})?\."]))

    def swap(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._swaps.get(found[0], found[0]), text)

    def hide(self, messages: Sequence[Message]) -> tuple[list[Message], bool]:
        """Disguises the spellings in all of the messages' texts, and says if there were any."""
        changes = []

        def hidden(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {hidden(key): hidden(each) for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [hidden(each) for each in value]
            if not isinstance(value, str):
                return value
            text = self.swap(value)
            if core := text.strip():  # A template may trim the text.
                before, after = core.startswith(self._ends), core.endswith(self._starts)
                text = text.replace(core, self._seam * before + core + self._seam * after, 1)
            changes.append(text != value)
            return text

        return hidden(list(messages)), any(changes)


def template_variables(
    tools: Sequence[Message] | None, options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns what a template is given beside the messages."""
    for name in options or ():
        if name in ("messages", "tools", "add_generation_prompt") or name.endswith("_token"):
            raise InputError(f"{name} cannot be set as an option of the chat template.")
    return dict(options or {}) | ({"tools": list(tools)} if tools else {})


def render_chat(
    template: str, messages: Sequence[Message], given: Mapping[str, Any], needed: Sequence[str] = ()
) -> str:
    """Returns the text of a conversation, ending where the assistant's answer starts.

    The template must read the variables `needed`.
    """
    variables = {"messages": messages, "add_generation_prompt": True, "tools": None}
    try:
        request = json.dumps([template, {**variables, "documents": None, **given}, needed])
    except TypeError as error:
        raise UsageError(f"A message may hold only what JSON can ({error}).") from None
    with _lock:
        reply = _ask(request.encode())
    answer = json.loads(reply) if reply else {"error": f"it ran for over {_SECONDS} seconds"}
    if "unused" in answer:
        raise InputError(
            f"This model's chat template does not use {answer['unused']}. Leave it out."
        )
    if "error" in answer:
        raise InputError(
            f"The chat template failed: {answer['error']}. Change the chat, or use a raw prompt."
        )
    return answer["text"]


def _ask(request: bytes) -> bytes:
    """Returns the worker's reply, or nothing if the worker ended instead."""
    global _worker
    if _worker is None or _worker.poll() is not None:
        script = Path(__file__).with_name("template_worker.py")
        command = [sys.executable, "-P", str(script), *map(str, (_SECONDS, _MEMORY, _GROWTH))]
        _worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert _worker.stdin and _worker.stdout
    reply = b""
    try:
        _worker.stdin.write(request + b"\n")
        _worker.stdin.flush()
        reply = _worker.stdout.readline()
    finally:
        if not reply:  # After an interruption, its answer would be taken for the next one.
            _stop()
    return reply


@atexit.register
def _stop() -> None:
    global _worker
    if _worker is not None:
        with contextlib.suppress(BrokenPipeError), _worker:
            _worker.kill()
        _worker = None
