"""Parses the text of tool calls into names and arguments that are valid JSON."""

import json
import re
import secrets
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from bitfold.models.generation.constraints.schemas import resolve
from bitfold.models.inputs.reply_formats import Calls, Pairs

Fields = dict[str, Any]

# Goes before a special token's spelling, to tell it from ordinary text that reads the same. It is
# a lone surrogate, which no tokenizer can decode.
SPECIAL = "\ud800"

_NAME = re.compile(r"\s*([^\s<>\[\]{}]+)")
_BARE_WORDS = re.compile(r'"(?:[^"\\]|\\.)*"?|(?<=[{,])([^{}\[\],:"]+):|\b(True|False|None)\b')
# Chat templates print these values as Python does.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPES = {bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
_TYPES |= {str: "string", type(None): "null"}


def _finite(text: str) -> float:
    """A number past a float's range stays a number, as a strict tool's schema may demand."""
    return min(max(float(text), -sys.float_info.max), sys.float_info.max)


# JSON has no NaN or Infinity, so they become null, as in JavaScript.
_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=lambda _: None, strict=False)


def parse_calls(
    text: str, mark: str, form: Calls, schemas: Mapping[str, Any], quote: str
) -> tuple[list[Fields], str]:
    """Returns the calls at the start of `text`, which follows `mark`, and the text after them.

    `schemas` has the parameters of each tool, and `quote` is the format's as it stands in `text`.
    A malformed text has no calls.
    """
    try:
        text = _bare_to_json(text, quote) if quote else text
        text = text.replace(SPECIAL, "").lstrip()
        if mark == "{" or text.startswith(("{", "[")):
            found, end = _JSON.raw_decode(text := "{" * (mark == "{") + text)
            entries = found if isinstance(found, list) else [found]
        else:
            entry, end = _named(text, form, schemas)
            entries = [entry]
        calls = list(map(_call, entries))
        json.dumps(calls, ensure_ascii=False).encode()  # An escape may be half a character.
    except (ValueError, RecursionError):
        return [], ""
    # With no mark of its own, a call differs from an answer in JSON only by naming a tool.
    is_answer = mark == "{" and calls[0]["function"]["name"] not in schemas
    return [] if is_answer else calls, text[end:]


def _call(entry: Any) -> Fields:
    """Returns a call in the shape that chat templates take."""
    if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str):
        raise ValueError("A call has no name.")
    arguments = entry.get("arguments", entry.get("parameters")) or {}
    arguments = _JSON.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("The arguments are no object.")
    # A model's own id need not be unique. It goes last, where the next prompt finds it again.
    id = f"call_{secrets.token_hex(12)}" + re.sub("[^a-zA-Z0-9]", "", str(entry.get("id", "")))[:9]
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _named(text: str, form: Calls, schemas: Mapping[str, Any]) -> tuple[Fields, int]:
    """Parses a call whose name stands before its arguments. Also returns where it ends."""
    name = _NAME.match(text, _after(form.open.removeprefix(form.marks[0]), text, 0))
    if not name:
        raise ValueError("A call has no name.")
    if form.pairs and not form.pairs.quote:
        start = _after(form.after_name, text, name.end())
        values, end = _bare_pairs(text, start, form.pairs)
        arguments = _typed(values, schemas.get(name[1]))
        closing = form.close.removesuffix(form.ends[0])
        return {"name": name[1], "arguments": arguments}, _after(closing, text, end)
    start = text.index("{", name.end())  # Models vary in what they write before it.
    header = text[:start].removesuffix(form.after_name)
    id = header.partition(form.before_id)[2] if form.before_id else ""
    arguments, end = _JSON.raw_decode(text, start)
    return {"name": name[1], "arguments": arguments, "id": id}, end


def _after(mark: str, text: str, start: int) -> int:
    """Returns the end of `mark`, which must be all but whitespace between `start` and there."""
    if not (found := re.compile(rf"\s*{re.escape(mark.strip())}").match(text, start)):
        raise ValueError(f"A call lacks {mark}.")
    return found.end()


def _bare_pairs(text: str, start: int, pairs: Pairs) -> tuple[dict[str, str], int]:
    """A value keeps its whitespace, but for the line break that the format puts on each side."""
    marks = pairs.open, pairs.after_key, pairs.close
    opening, after_key, closing = (re.escape(mark.strip()) for mark in marks)
    pattern = re.compile(rf"\s*{opening}([^>]*){after_key}\n?+(.*?)\n?{closing}", re.DOTALL)
    values = {}
    while found := pattern.match(text, start):
        values[found[1].strip()], start = found[2], found.end()
    return values, start


def _bare_to_json(text: str, quote: str) -> str:
    """Quotes bare keys, and escapes the strings that stand between two of `quote`."""

    def spelled(found: re.Match[str]) -> str:
        if found[1] is None:
            return _PYTHON.get(found[0], found[0])
        return json.dumps(found[1].strip(), ensure_ascii=False) + ":"

    return "".join(
        json.dumps(part, ensure_ascii=False) if index % 2 else _BARE_WORDS.sub(spelled, part)
        for index, part in enumerate(text.split(quote))
    )


def _typed(values: Mapping[str, str], schema: Any) -> Fields:
    """A bare value is a string, unless it reads as JSON of a type that its parameter may have."""
    types: dict[str, set[str]] = {key: set() for key in values}
    for whole in _alternatives(schema, schema):
        properties = whole.get("properties")
        for key in values.keys() & (properties if isinstance(properties, dict) else ()):
            for each in _alternatives(whole["properties"][key], schema):
                types[key].update(_types(each))
    return {key: _value(text, types[key]) for key, text in values.items()}


def _value(text: str, types: set[str]) -> Any:
    try:
        value = _JSON.decode(_PYTHON.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    is_text = isinstance(value, str) or ("string" in types and _TYPES[type(value)] not in types)
    return text if is_text else value


def _types(schema: Fields) -> Iterator[str]:
    """Yields the types that a schema names or lists values of, with an integer as a number."""
    for name in _listed(schema.get("type", [])):
        yield "number" if name == "integer" else str(name)
    for value in [schema["const"]] if "const" in schema else _listed(schema.get("enum", [])):
        yield _TYPES.get(type(value), "")


def _alternatives(schema: Any, root: Any) -> Iterator[Fields]:
    """Yields a schema, and those that it combines or refers to, each once."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(each := waiting.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        yield each
        for key in ("anyOf", "oneOf", "allOf"):
            waiting += _listed(each.get(key, []))
        if "$ref" in each:
            waiting.append(resolve(each["$ref"], root))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
