"""Adapts a chat's earlier thinking and tool calls to a template, so that the model sees them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bitfold.errors import InputError, UsageError
from bitfold.models.inputs.chat import Message
from bitfold.models.inputs.reply_formats import ReplyFormat


def function_of(item: Any) -> Message:
    """Returns the fields of a tool or a call, which may stand under "function" or by themselves."""
    function = item.get("function", item) if isinstance(item, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def adapted(messages: Sequence[Message], form: ReplyFormat) -> list[Message]:
    """Returns messages in OpenAI's shape with the fields that the templates of `form` read."""
    turns = [_adapted(message, form) for message in messages]
    return list(_one_call_each(turns)) if form.calls.separator is None else [*turns]


def completed(tool: Message, template: str) -> Message:
    """Adds the fields that OpenAI's API lets a tool lack, if `template` reads them."""
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        return tool
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    added = {key: each for key, each in empty.items() if f".{key}" in template}
    return {**tool, "function": {**function, **{k: function.get(k) or added[k] for k in added}}}


def with_tools(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """Puts the tools into the system message, as JSON."""
    has_system = bool(messages) and messages[0].get("role") == "system"
    system = messages[0] if has_system else {"role": "system", "content": ""}
    listed = json.dumps(list(map(function_of, tools)), ensure_ascii=False)
    return [{**system, "tools": listed}, *messages[has_system:]]


def written_out(message: Message, form: ReplyFormat, template: str) -> Message:
    """Writes into an assistant's content, as the model did, the fields that `template` ignores.

    The marks are to become special tokens, so the message's own text must be disguised already.
    """
    if message.get("role") != "assistant" or not isinstance(text := message.get("content"), str):
        return message
    thinking, calls = message.get("reasoning_content"), message.get("tool_calls")
    opening, closing = form.thinking
    # A template that has no word of thinking is of a model that never saw any.
    if isinstance(thinking, str) and "reasoning_content" not in template and closing in template:
        if text and form.other_answers:
            text = form.other_answers[0] + text + form.answer_end
        text = form.padding.join([opening, thinking, closing, "", text])
    if calls and "tool_calls" not in template:
        text += "\n" * bool(message["content"]) + form.calls.write(map(function_of, calls))
    return {**message, "content": text}


def _adapted(message: Message, form: ReplyFormat) -> dict[str, Any]:
    turn = dict(message)
    if form.id_length and turn.get("role") == "tool":
        turn["tool_call_id"] = _id(turn.get("tool_call_id", ""), form.id_length)
    if turn.get("role") != "assistant":
        return turn
    # Templates test whether a key is present, and add strings to the content.
    turn = {"content": ""} | {key: value for key, value in turn.items() if value is not None}
    thinking = turn.pop("reasoning_content", "")
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [_call(call, form) for call in calls]
        if form.calls_stand_alone and isinstance(turn["content"], str):
            thinking = "\n\n".join(filter(None, [thinking, turn["content"]]))
            turn["content"] = ""
    return turn | ({form.thinking_key: thinking} if thinking else {})


def _call(call: Any, form: ReplyFormat) -> dict[str, Any]:
    if "name" not in (function := function_of(call)):
        raise UsageError('A tool call must be like {"function": {"name": "f", "arguments": {}}}.')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise InputError("The arguments of a tool call must be a JSON object.")
    function = {**function, "arguments": arguments}
    call = {**call, "function": function} if "function" in call else function
    return call | ({"id": _id(call.get("id", ""), form.id_length)} if form.id_length else {})


def _id(id: Any, length: int) -> str:
    return re.sub("[^a-zA-Z0-9]", "", str(id))[-length:].rjust(length, "0")


def _one_call_each(turns: Sequence[dict[str, Any]]) -> Iterator[Message]:
    """Gives each of a turn's calls a turn of its own, followed by its result."""
    index = 0
    while index < len(turns):
        turn, index = turns[index], index + 1
        if turn.get("role") != "assistant" or len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        start = index
        while index < len(turns) and turns[index].get("role") == "tool":
            index += 1
        # Results without ids are taken to be in the order of the calls.
        order = {call.get("id"): place for place, call in enumerate(calls)}
        results = sorted(turns[start:index], key=lambda r: order.get(r.get("tool_call_id"), 0))
        for place, call in enumerate(calls):
            yield (turn if place == 0 else {"role": "assistant", "content": ""}) | {
                "tool_calls": [call]
            }
            yield from results[place : place + 1]
        yield from results[len(calls) :]
