"""The grammar of a tool's arguments, for the formats that write them as pairs and not as JSON."""

import json
import re
from collections.abc import Iterable
from typing import Any

import llguidance

from bitfold.models.generation.constraints.lark import ANY_TEXT, Lark, text
from bitfold.models.generation.constraints.masks import refusal
from bitfold.models.generation.constraints.schemas import Schema, json_rule, resolve
from bitfold.models.inputs.reply_formats import Pairs

_TYPES: dict[str, list[type]] = {
    "string": [str],
    "integer": [int],
    "number": [int, float],
    "boolean": [bool],
    "null": [type(None)],
    "array": [list],
    "object": [dict],
}
# The keywords that llguidance enforces, by what they apply to. `schemas.check` refuses all others.
_KEYWORDS = {
    "any": {"$ref", "allOf", "anyOf", "oneOf", "const", "enum", "type"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "minItems", "maxItems", "prefixItems", "additionalItems"},
    "object": {"properties", "required", "additionalProperties"}
    | {"patternProperties", "minProperties", "maxProperties"},
}
_ALL_KEYWORDS = set().union(*_KEYWORDS.values())
_KEY = r"[\w$@.-]+"  # A key is written bare, so it must not look like a mark.
_MAX_KEYS = 256  # Of an object. Their rules nest, and llguidance recurses through them.


class Arguments:
    """Translates a schema that passed `schemas.check`. Without `is_strict`, as far as it can."""

    def __init__(
        self, lark: Lark, pairs: Pairs, subject: str, schema: Schema, is_strict: bool
    ) -> None:
        self._lark, self._pairs, self._root = lark, pairs, schema
        self._subject, self._is_strict = subject, is_strict
        self._rules: dict[tuple[str, str], str] = {}

    def rule(self) -> str:
        schema = self._root
        if "$ref" in schema:  # As Pydantic writes a recursive model.
            self._refuse(schema, _ALL_KEYWORDS - {"$ref", "type"})
            schema = self._resolve(schema["$ref"])
        self._refuse(schema, _KEYWORDS["any"] - {"type"})
        try:
            return self._members(schema, self._pairs)
        except RecursionError:
            raise refusal(self._subject, "its references are nested too deeply") from None

    def _value(self, schema: Schema | bool, close: str = "") -> str:
        """Returns the rule for a value, and the mark after it."""
        if (key := (json.dumps(schema), close)) not in self._rules:
            name = self._rules[key] = self._lark.reserve()
            options = self._options(schema if isinstance(schema, dict) else {}, close)
            if schema is False or not options:
                raise refusal(self._subject, f"no value of {key[0]} can be written")
            self._lark.define(name, self._lark.either(options))
        return self._rules[key]

    def _options(self, schema: Schema, close: str) -> list[str]:
        if "$ref" in schema:
            self._refuse(schema, _ALL_KEYWORDS - {"$ref"})
            return [self._value(self._resolve(schema["$ref"]), close)]
        # llguidance passes `oneOf` only if its options exclude each other.
        for keyword in ("anyOf", "oneOf", "allOf"):
            if keyword in schema and (keyword != "allOf" or len(schema[keyword]) == 1):
                self._refuse(schema, _ALL_KEYWORDS - {keyword})
                return [self._value(each, close) for each in schema[keyword]]
        self._refuse(schema, ["allOf"])
        kinds = schema.get("type", list(_TYPES))
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if keyword := next((each for each in ("const", "enum") if each in schema), ""):
            self._refuse(schema, _ALL_KEYWORDS - {keyword, "type"})
            values = schema["enum"] if keyword == "enum" else [schema["const"]]
            types = [each for kind in kinds for each in _TYPES[kind]]
            return [self._constant(value, close) for value in values if type(value) in types]
        return [self._typed(schema | {"type": kind}, close) for kind in kinds]

    def _constant(self, value: Any, close: str) -> str:
        if isinstance(value, str):
            return self._string(text(value), close)
        if self._pairs.quote and isinstance(value, list | dict):
            raise refusal(self._subject, "this model's calls take no list or object in an enum")
        return f"{text(json.dumps(value))} {self._lark.mark(close)}"

    def _typed(self, schema: Schema, close: str) -> str:
        lark, kind = self._lark, schema["type"]
        if kind == "string":
            return self._string(self._text(schema), close)
        if self._pairs.quote and kind == "array":
            body = f'"[" {self._items(schema)} "]"'
        elif self._pairs.quote and kind == "object":
            body = f'"{{" {self._members(schema, Pairs("", ":", "", ","))} "}}"'
        else:
            body = lark.rule(json_rule(self._standalone(schema), self._is_strict))
        return f"{body} {lark.mark(close)}"

    def _string(self, terminal: str, close: str) -> str:
        lark, quote = self._lark, self._pairs.quote
        if quote:
            return f"{lark.mark(quote)} {lark.until(terminal, quote)} {lark.mark(close)}"
        return lark.until(terminal, close)

    def _text(self, schema: Schema) -> str:
        self._refuse(schema, ["format"])
        terminal = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
        if "pattern" not in schema or not self._is_strict:
            return terminal
        # A pattern may match anywhere in the string, unless it has anchors.
        parts = re.fullmatch(r"(\^?)((?:\\.|[^\\])*?)(\$?)", schema["pattern"], re.DOTALL)
        assert parts
        start, end = ("" if anchor else ANY_TEXT for anchor in (parts[1], parts[3]))
        return f"{terminal} & ({start} /(?:{llguidance.regex_to_lark(parts[2], 'dw')})/ {end})"

    def _items(self, schema: Schema) -> str:
        self._refuse(schema, ["prefixItems", "additionalItems"])
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if most == 0 or (items := schema.get("items", True)) is False:
            return ""
        if isinstance(items, list):
            raise refusal(self._subject, "this model's calls do not support a list as items")
        item = self._value(items)
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        some = item if most == 1 else f'{item} ("," {item}){repeats}'
        return some if least else f"({some})?"

    def _members(self, schema: Schema, pairs: Pairs) -> str:
        """Returns the declared properties in their order, or if there are none, any others."""
        self._refuse(schema, ["patternProperties", "minProperties", "maxProperties"])
        lark, required = self._lark, schema.get("required", [])
        others, separator = schema.get("additionalProperties", True), lark.mark(pairs.separator)

        def pair(key: str, value: Schema | bool) -> str:
            head = lark.terminal(f"{text(pairs.open)} {key} {text(pairs.after_key)}")
            return f"{head} {self._value(value, pairs.close)}"

        declared = schema.get("properties", {})
        declared = declared | {name: others for name in required if name not in declared}
        if len(declared) > _MAX_KEYS:
            raise refusal(self._subject, f"this model's calls take up to {_MAX_KEYS} properties")
        if not declared and others is not False:
            one = pair(f"/{_KEY}/", others)
            return f"({one} ({separator} {one})*)?"
        # From the last property back: the ways to go on if none was written yet, and if one was.
        first = rest = ""
        for name, value in reversed(declared.items()):
            if value is False:
                continue
            if not re.fullmatch(_KEY, name):
                raise refusal(self._subject, f"this model's calls cannot have the key {name!r}")
            one = f"{pair(text(name), value)} {rest}"
            first = lark.either([one] if name in required else [one, first])
            rest = lark.either([f"{separator} {one}", *[rest] * (name not in required)])
        return first

    def _resolve(self, reference: str) -> Any:
        if (target := resolve(reference, self._root)) is None:
            raise refusal(self._subject, f"this model's calls cannot use {reference}")
        return target

    def _standalone(self, schema: Schema) -> Schema:
        """Returns a part of the schema with the whole inside it, if it refers to that."""
        if '"$ref"' not in json.dumps(schema):
            return schema
        whole = json.dumps(schema | {"$defs": {"root": self._root}})
        return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))

    def _refuse(self, schema: Schema, keywords: Iterable[str]) -> None:
        if self._is_strict and (found := schema.keys() & keywords):
            cause = f"this model's calls do not support {min(found)} in {json.dumps(schema)}"
            raise refusal(self._subject, cause)
