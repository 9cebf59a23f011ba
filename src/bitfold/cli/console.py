"""The standard streams of the commands: results go to stdout, progress and notes to stderr."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from bitfold.printing import escape_controls


def piped_lines() -> Iterator[str]:
    from bitfold.models.inputs.text_files import decoded_lines

    return (line.removesuffix("\n") for line in decoded_lines(sys.stdin.buffer, "Standard input"))


def note(text: str, end: str = "\n") -> None:
    with contextlib.suppress(OSError):  # The terminal may have hung up.
        print(escape_controls(text), end=end, file=sys.stderr, flush=True)


def write(text: str, end: str = "\n") -> None:
    """A terminal would obey control codes in a model's text, so there they are spelled out."""
    print(escape_controls(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show(as_json: bool, result: dict[str, Any], text: str) -> None:
    write(json.dumps(result) if as_json else text)
