"""What the commands print: results on stdout, progress and notes on stderr."""

import contextlib
import json
import sys
from typing import Any

from bitfold.printing import escape_controls


def note(text: str, end: str = "\n") -> None:
    with contextlib.suppress(OSError):  # The terminal may have hung up.
        print(escape_controls(text), end=end, file=sys.stderr, flush=True)


def write(text: str, end: str = "\n") -> None:
    """A terminal would obey control codes in a model's text, so there they are spelled out."""
    print(escape_controls(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show(as_json: bool, result: dict[str, Any], text: str) -> None:
    write(json.dumps(result) if as_json else text)


def size(count: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"
