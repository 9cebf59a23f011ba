"""Renders chat templates, within limits, by asking template_worker.py."""

import atexit
import contextlib
import json
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_SECONDS, _MEMORY, _GROWTH = 2, 512 << 20, 1_000_000  # Of processor time, bytes and characters.

_lock = threading.Lock()
_worker: subprocess.Popen[bytes] | None = None


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], named_tokens: Mapping[str, str]
) -> str:
    """Returns the text of a conversation, ending where the assistant's answer starts."""
    variables = {"messages": messages, "add_generation_prompt": True, "tools": None}
    request = json.dumps([template, {**named_tokens, **variables, "documents": None}])
    with _lock:
        reply = _ask(request.encode())
    answer = json.loads(reply) if reply else {"error": f"it ran for over {_SECONDS} seconds"}
    if "error" in answer:
        raise ValueError(
            f"The chat template failed: {answer['error']}. Change the chat, or use a raw prompt."
        )
    return answer["text"]


def _ask(request: bytes) -> bytes:
    """Returns the worker's reply, or nothing if it ended instead."""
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
