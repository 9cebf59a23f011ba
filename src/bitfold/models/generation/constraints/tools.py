"""Reads a request's tools: for the grammar of its calls, and for the chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from bitfold.errors import InputError, UsageError
from bitfold.models.generation.constraints.schemas import Schema, closed, read_schema
from bitfold.models.inputs.chat import Message
from bitfold.models.inputs.history import function_of

_NAME = r"[\w.:/-]+"  # A tool's name is written bare, so it must not look like a mark.


class Tool(NamedTuple):
    name: str
    parameters: Schema
    is_strict: bool

    @classmethod
    def of(cls, tool: Message) -> Self:
        function = function_of(tool)
        if not re.fullmatch(_NAME, name := function["name"]):
            raise InputError(
                f"A tool's name takes letters, digits and _.:/-, unlike {name!r:.100}."
            )
        parameters = read_schema(function.get("parameters") or {"properties": {}})
        return cls(name, closed(parameters | {"type": "object"}), bool(function.get("strict")))


def offered(options: Mapping[str, Any]) -> Sequence[Message]:
    """Returns the tools that the options of `generate` let the model see."""
    tools = options.get("tools") or []
    if not isinstance(tools, list | tuple) or not all(map(_is_named, tools)):
        raise UsageError(
            'tools is a list, and each is like {"type": "function", "function": {"name": NAME, '
            '"description": TEXT, "parameters": SCHEMA}}.'
        )
    return [] if options.get("tool_choice") == "none" else tools


def for_template(tool: Message) -> Message:
    """Leaves out `strict`, which is meant for us, and spells a Pydantic model as its schema."""
    function = {key: value for key, value in function_of(tool).items() if key != "strict"}
    if isinstance(function.get("parameters"), type):
        function["parameters"] = read_schema(function["parameters"])
    return {**tool, "function": function} if "function" in tool else function


def chosen(tools: list[Tool], choice: Any) -> list[Tool]:
    """Returns the tools that `tool_choice` lets the model call."""
    if choice in ("auto", "none"):
        return tools
    if choice != "required":
        if not _is_named(choice):
            raise UsageError(
                'tool_choice is "auto", "none", "required" or '
                '{"type": "function", "function": {"name": NAME}}.'
            )
        name = function_of(choice)["name"]
        if not (tools := [tool for tool in tools if tool.name == name]):
            raise InputError(f"tool_choice names {name!r:.100}, which is not among the tools.")
    if not tools:
        raise InputError('tool_choice is "required", but there are no tools. Give some.')
    return tools


def _is_named(tool: Any) -> bool:
    return isinstance(function_of(tool).get("name"), str)
