"""Reads the texts that users give to calibrate on, to tune on and to score."""

import functools
import gzip
import io
import itertools
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bitfold.errors import InputError

_GZIP = b"\x1f\x8b"
_OTHER_STARTS = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"PK\x03\x04": "a ZIP archive or an office document",
    b"%PDF-": "a PDF document",
    b"\x93NUMPY": "a NumPy array",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ": "compressed with xz",
}
_OTHER_SUFFIXES = {
    ".arrow": "an Arrow file",
    ".bz2": "compressed with bzip2",
    ".csv": "a CSV table",
    ".parquet": "a Parquet file",
    ".tar": "a tar archive",
    ".tgz": "a tar archive",
    ".tsv": "a TSV table",
}
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_ADVICE = 'Give UTF-8 text, or JSON Lines with a "text" or "messages" field.'
_LONGEST_LINE = 1 << 24  # Characters. A longer line of plain text comes in parts.


def read_start(path: Path, characters: int) -> str:
    """Returns a file's text, or the first `characters` of a longer one."""
    return next(read_pieces(path, characters))


def read_pieces(path: Path, size: int) -> Iterator[str]:
    """Yields a file's text, `size` characters at a time."""
    parts, held = [], 0
    for line in read_lines(path):
        parts.append(line)
        if (held := held + len(line)) >= size:
            text, whole = "".join(parts), held - held % size
            yield from (text[start : start + size] for start in range(0, whole, size))
            parts, held = [text[whole:]], held - whole
    if held:
        yield "".join(parts)


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of UTF-8 text or of the texts in JSON Lines, which may be gzipped."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    is_empty = True
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP) else raw
        try:
            start = file.peek(8)
            kinds = [kind for mark, kind in _OTHER_STARTS.items() if start.startswith(mark)]
            if kind := next(iter(kinds), _OTHER_SUFFIXES.get(suffix)):
                raise InputError(f"{path} is {kind}. {_ADVICE}")
            for line in _unwrapped(path, decoded_lines(file, path), suffix in _JSON_SUFFIXES):
                is_empty = is_empty and line.isspace()
                yield line
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Restore it.") from None
    if is_empty:
        raise InputError(f"{path} is empty. Give a file with text in it.")


def decoded_lines(file: Any, name: str | Path) -> Iterator[str]:
    """Yields the lines of a binary file of UTF-8, however they end, without a byte order mark."""
    text = io.TextIOWrapper(file, "utf-8-sig")
    try:
        for line in iter(functools.partial(text.readline, _LONGEST_LINE), ""):
            if "\0" in line:
                raise InputError(
                    f"{name} has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8."
                )
            yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    finally:
        if not text.closed:
            text.detach()  # The file is the caller's to close.


def _unwrapped(path: Path, lines: Iterator[str], is_json: bool) -> Iterator[str]:
    """Passes plain text on. The first line that is not blank tells if it is JSON Lines instead."""
    seen = []
    for line in lines:
        seen.append(line)
        if not line.isspace():
            is_json = is_json or _texts_of(line) is not None
            break
    if not is_json:
        yield from itertools.chain(seen, lines)
        return
    for number, line in enumerate(itertools.chain(seen, lines), start=1):
        if (texts := [] if line.isspace() else _texts_of(line)) is None:
            raise InputError(f"Line {number} of {path} is not a JSON record of text. {_ADVICE}")
        for text in texts:
            yield from io.StringIO(text.removesuffix("\n") + "\n", newline=None)


def _texts_of(line: str) -> list[str] | None:
    """Returns the text of a JSON record, or of each of its messages. None if it has neither."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match record:
        case {"text": str(text)}:
            return [text]
        case {"messages": list(messages)} if all(isinstance(m, dict) for m in messages):
            contents = [message.get("content") for message in messages]
            parts = itertools.chain(*(c if isinstance(c, list) else [c] for c in contents))
            texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
            return [text for text in texts if isinstance(text, str)] or None
    return None
