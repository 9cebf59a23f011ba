"""Reads the JSON Schemas that users give, and checks that llguidance can enforce them."""

import functools
import json
import operator
import urllib.parse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import llguidance

from bitfold.errors import InputError, UsageError
from bitfold.models.generation.constraints.masks import LIMITS, refusal
from bitfold.models.inputs.confinement import MEMORY, SECONDS, Confined

Schema = dict[str, Any]

MAX_CHARACTERS = 250_000  # In all the schemas of a request, as JSON.
# In one schema. llguidance recurses through references, and some 3,000 overflow its stack.
MAX_OBJECTS = 1500
# The spacing of `json.dumps`. With no choice of whitespace, a model cannot loop on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Beside these, a property may be declared somewhere other than in `properties`.
_OPENING = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}

_worker = Confined(Path(__file__).with_name("schema_worker.py"))


def read_schema(schema: Any) -> Schema:
    """Takes a JSON Schema or a Pydantic model, which would drop any undeclared properties."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = closed(schema.model_json_schema())
        definitions = {name: closed(each) for name, each in schema.get("$defs", {}).items()}
        return schema | {"$defs": definitions}
    if not isinstance(schema, Mapping):
        raise UsageError(
            "A schema is a JSON Schema as a dict, or the class of a Pydantic model, "
            f"not {type(schema).__name__}."
        )
    # No keyword of JSON Schema is in such a wrapper, so it would let any value through.
    inner = next((key for key in ("schema", "json_schema") if key in schema), None)
    if inner and schema.keys() <= {inner, "name", "description", "strict", "type"}:
        raise InputError('The schema is wrapped as for OpenAI\'s API. Give only its "schema".')
    return dict(schema)


def closed(schema: Schema) -> Schema:
    """Forbids the properties that an object does not declare, unless it says how to treat them."""
    declared, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(declared, dict) and isinstance(required, list)) or schema.keys() & _OPENING:
        return schema
    is_whole = all(isinstance(name, str) and name in declared for name in required)
    return {"additionalProperties": False} | schema if is_whole else schema


def resolve(reference: Any, root: Any) -> Any:
    """Returns the part of the schema `root` that a `$ref` points to, or None."""
    start, *path = urllib.parse.unquote(str(reference)).split("/")
    keys = [key.replace("~1", "/").replace("~0", "~") for key in path]
    try:
        return functools.reduce(operator.getitem, [start, *keys], {"#": root})
    except (LookupError, TypeError):
        return None


def check_size(schemas: Sequence[Schema]) -> None:
    """Refuses a request's schemas if they are too large, or too slow to compile."""
    try:
        texts = [json.dumps(each, ensure_ascii=False, allow_nan=False) for each in schemas]
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The schema is not valid JSON ({error}).") from None
    if (size := sum(map(len, texts))) > MAX_CHARACTERS:
        raise InputError(
            f"The schemas have {size:,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Shorten them."
        )
    if (count := max(text.count('{"') for text in texts)) > MAX_OBJECTS:
        raise InputError(
            f"A schema holds {count:,} JSON objects, and the limit is {MAX_OBJECTS:,}. Simplify it."
        )
    if not _worker.ask([f"start: {json_rule(each, is_strict=False)}" for each in schemas]):
        raise InputError(
            f"The schemas need over {SECONDS} seconds or {MEMORY >> 20} MiB to compile. "
            "Simplify them, starting with their patterns."
        )


def json_rule(schema: Schema, is_strict: bool = True) -> str:
    """Returns Lark for a schema. Our options replace its own, which could weaken it."""
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": not is_strict}})


def check(subject: str, schema: Schema, is_strict: bool = True) -> None:
    """Refuses a schema that is invalid, or if `is_strict` has any keyword that would be ignored."""
    grammar = f"start: {json_rule(schema, is_strict)}"
    if cause := llguidance.LLMatcher.validate_grammar(grammar, limits=LIMITS):
        raise refusal(subject, cause)
