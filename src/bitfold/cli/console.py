"""What the commands print: results on stdout, progress and notes on stderr."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tabs and new lines.


def note(text: str, end: str = "\n") -> None:
    with contextlib.suppress(OSError):  # The terminal may have hung up.
        print(_visible(text), end=end, file=sys.stderr, flush=True)


def write(text: str, end: str = "\n") -> None:
    """A terminal would obey control codes in a model's text, so there they are spelled out."""
    print(_visible(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show(as_json: bool, result: dict[str, Any], text: str) -> None:
    write(json.dumps(result) if as_json else text)


def _visible(text: str) -> str:
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def table(rows: Iterable[Sequence[str]], align: str) -> str:
    """Lays out rows in columns, each aligned by its "<" or ">" in `align`."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    specs = [f"{side}{width}" for side, width in zip(align, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, specs)).rstrip() for row in rows)


def size(count: int) -> str:
    for unit, name in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"
