"""Reads the texts that users give to calibrate on, to tune on, to score and to embed.

Every file is UTF-8, and its suffix says what kind it is.
"""

import csv
import functools
import gzip
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bitfold.errors import InputError

_ADVICE = 'Give UTF-8 text, JSON Lines with "text" or "messages", or CSV with a "text" column.'
_UNSUPPORTED = {
    f".{name.lower()}": name
    for name in ("Arrow", "bz2", "docx", "Parquet", "PDF", "tar", "tgz", "xlsx", "xz", "ZIP", "zst")
}


def read_texts(path: Path) -> Iterator[str]:
    """Yields the text of each line of a plain file, or of each record of any other, in order."""
    if parse := _PARSERS.get(_suffix(path)):
        return parse(_lines(path), path)
    return (line.removesuffix("\n") for line in _lines(path))


def read_records(path: Path) -> Iterator[Any]:
    """Yields each record of JSON Lines whole, and each text of any other file as a "text"."""
    if _PARSERS.get(_suffix(path)) is not _json_texts:
        yield from ({"text": text} for text in read_texts(path))
        return
    for number, line in enumerate(_lines(path), start=1):
        try:
            yield from [] if line.isspace() else [json.loads(line)]
        except (ValueError, RecursionError):
            raise InputError(f"Line {number} of {path} is not valid JSON. {_ADVICE}") from None


def read_pieces(path: Path, size: int) -> Iterator[str]:
    """Yields a file as running text, `size` characters at a time. Each record ends a line."""
    records = (text.removesuffix("\n") + "\n" for text in read_texts(path))
    parts, held, is_blank = [], 0, True
    for part in records if _suffix(path) in _PARSERS else _lines(path, size):
        parts.append(part)
        is_blank = is_blank and part.isspace()
        if (held := held + len(part)) >= size:
            text, whole = "".join(parts), held - held % size
            yield from (text[start : start + size] for start in range(0, whole, size))
            parts, held = [text[whole:]], held - whole
    if is_blank:
        raise InputError(f"{path} is empty. Give a file with text in it.")
    if held:
        yield "".join(parts)


def decoded_lines(file: Any, name: str | Path, limit: int = -1) -> Iterator[str]:
    """Yields the lines of a binary file. One of over `limit` characters comes in parts."""
    text, refusal = io.TextIOWrapper(file, "utf-8-sig"), f"{name} is not UTF-8 text"
    try:
        for line in iter(functools.partial(text.readline, limit), ""):
            if "\0" in line:
                raise InputError(f"{refusal} (it has NUL bytes). Save it as UTF-8.")
            yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{refusal} ({error.reason}). Save it as UTF-8.") from None
    finally:
        if not text.closed:
            text.detach()  # The file is the caller's to close.


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _lines(path: Path, limit: int = -1) -> Iterator[str]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. {_ADVICE}")
    if kind := _UNSUPPORTED.get(_suffix(path)):
        raise InputError(f"{path}: bitfold does not read {kind} files. {_ADVICE}")
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            yield from decoded_lines(file, path, limit)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file ({error}). Restore it.") from None


def _json_texts(lines: Iterator[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        if line.isspace():
            continue
        if (text := _record_text(line)) is None:
            raise InputError(f"Line {number} of {path} is not a JSON record of text. {_ADVICE}")
        yield text


def _record_text(line: str) -> str | None:
    """Returns a JSON record's text, or its messages' with one on each line, or else None."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    match record:
        case {"text": str(text)}:
            return text
        case {"messages": list(messages)} if all(isinstance(m, dict) for m in messages):
            contents = [message.get("content") for message in messages]
            parts = [part for c in contents for part in (c if isinstance(c, list) else [c])]
            parts = [part.get("text") if isinstance(part, dict) else part for part in parts]
            if texts := [part for part in parts if isinstance(part, str)]:
                return "\n".join(texts)
    return None


def _table_texts(lines: Iterator[str], path: Path, delimiter: str) -> Iterator[str]:
    csv.field_size_limit(sys.maxsize)  # The default would refuse a long document.
    rows = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        header = next(filter(None, rows), [])
        names = [name.lower() for name in header]
        if names and names.count("text") != 1:
            raise InputError(
                f"{path} is a {_suffix(path)[1:].upper()} table whose first row is {header}. Name "
                f'one column "text" there, and separate the columns with {delimiter!r}.'
            )
        for row in rows:
            if len(row) == len(names):
                yield row[names.index("text")]
            elif "".join(row).strip():
                raise csv.Error(f"{len(row)} fields, where the header has {len(names)}")
            elif len(names) == 1:  # A spreadsheet writes an empty cell as a blank line.
                yield ""
    except csv.Error as error:
        raise InputError(
            f"Line {rows.line_num} of {path} is not a valid row ({error}). "
            "Check its quotes and separators, or give JSON Lines."
        ) from None


_PARSERS: dict[str, Callable[[Iterator[str], Path], Iterator[str]]] = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], _json_texts),
    ".csv": functools.partial(_table_texts, delimiter=","),
    ".tsv": functools.partial(_table_texts, delimiter="\t"),
}
