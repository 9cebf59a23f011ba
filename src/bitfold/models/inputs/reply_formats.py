"""How each family of chat models writes its thinking and its tool calls, as data.

The parser of replies, the grammars of forced calls and the writer of a chat's history all read
these descriptions. The marks are those that the families' own chat templates write.
"""

import dataclasses
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Arguments written as `open + KEY + after_key + VALUE + close`, joined by `separator`.

    Without a `quote`, a string is bare, and any other value is JSON. With one, a value is JSON
    whose keys are bare, and whose strings stand unescaped between two quotes.
    """

    open: str
    after_key: str
    close: str
    separator: str = ""
    quote: str = ""


@dataclasses.dataclass(frozen=True)
class Calls:
    """Tool calls written as `open + NAME + after_name + ARGUMENTS + close`.

    Attributes:
      marks: What tells that calls begin. The first is a prefix of `before + open`.
      ends: What tells that they are over, if anything does before the reply ends.
      separator: What joins calls, or None if a reply holds only one.
      before, after: What surrounds all the calls of a reply.
      pairs: How arguments are written, if not as a JSON object.
      only_first: Those of `marks` that are ordinary text once the answer has begun.
      before_id: The mark of an id that the model may write after the name.
    """

    marks: tuple[str, ...]
    open: str
    after_name: str
    close: str = ""
    ends: tuple[str, ...] = ()
    separator: str | None = ""
    before: str = ""
    after: str = ""
    pairs: Pairs | None = None
    only_first: tuple[str, ...] = ()
    before_id: str = ""

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Returns the text of calls, each of which has a `name` and `arguments`."""
        written = (
            f"{self.open}{call['name']}{self.after_name}{self._arguments(call)}{self.close}"
            for call in calls
        )
        return self.before + (self.separator or "").join(written) + self.after

    def _arguments(self, call: Mapping[str, Any]) -> str:
        if not (pairs := self.pairs):
            return json.dumps(call["arguments"], ensure_ascii=False)
        return pairs.separator.join(
            f"{pairs.open}{key}{pairs.after_key}{_value(value, pairs.quote)}{pairs.close}"
            for key, value in call["arguments"].items()
        )


def _value(value: Any, quote: str) -> str:
    if isinstance(value, str):
        return quote + value + quote
    if quote and isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_value(each, quote)}" for key, each in value.items()) + "}"
    if quote and isinstance(value, list):
        return "[" + ",".join(_value(each, quote) for each in value) + "]"
    return json.dumps(value, ensure_ascii=False)


@dataclasses.dataclass(frozen=True)
class ReplyFormat:
    """A reply is any thinking, and then an answer, tool calls or both.

    Attributes:
      signs: A chat template that holds one of these is of this format.
      habit: Calls that the models write after Hermes's mark, though their template does not.
      thinking: The marks that open and close the thinking.
      padding: What the model puts on each side of the thinking, and twice after the marks.
      after_thinking: What the model writes between its thinking and the rest.
      answer: What must open the answer.
      other_answers: What else may open it.
      answer_end: What may close it.
      thinking_key: The key of a message from which the template reads the thinking.
      calls_stand_alone: Whether the template lacks a place for an answer before a call.
      id_length: If not 0, the template takes only ids of this many letters and digits.
      tools_in_system: Whether the template reads the tools from the system message, as JSON.
    """

    signs: tuple[str, ...]
    calls: Calls
    habit: Calls | None = None
    thinking: tuple[str, str] = ("<think>", "</think>")
    padding: str = ""
    after_thinking: str = ""
    answer: str = ""
    other_answers: tuple[str, ...] = ()
    answer_end: str = ""
    thinking_key: str = "reasoning_content"
    calls_stand_alone: bool = False
    id_length: int = 0
    tools_in_system: bool = False


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '


def _json_list(mark: str, end: str = "") -> Calls:
    ends = (end,) if end else ()
    return Calls((mark,), _NAME, _ARGUMENTS, "}", ends, ", ", f"{mark}[", f"]{end}")


HARMONY = ReplyFormat(  # gpt-oss; see https://github.com/openai/harmony.
    signs=("<|channel|>",),
    calls=Calls(
        marks=(
            "<|channel|>commentary to=functions.",
            "<|channel|>analysis to=functions.",
            "to=functions.",
        ),
        open="<|channel|>commentary to=functions.",
        after_name=" <|constrain|>json<|message|>",
        ends=("<|call|>", "<|end|>"),
        separator=None,
        only_first=("to=functions.",),
    ),
    thinking=("<|channel|>analysis<|message|>", "<|end|>"),
    after_thinking="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    other_answers=(
        "<|channel|>final <|constrain|>json<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    answer_end="<|end|>",
    thinking_key="thinking",
    calls_stand_alone=True,
)
GEMMA_4 = ReplyFormat(
    signs=("<|tool_call>", "<|channel>"),
    calls=Calls(
        marks=("<|tool_call>",),
        open="<|tool_call>call:",
        after_name="{",
        close="}<tool_call|>",
        ends=("<tool_call|>",),
        pairs=Pairs("", ":", "", separator=",", quote='<|"|>'),
    ),
    thinking=("<|channel>thought\n", "<channel|>"),
    calls_stand_alone=True,
)
QWEN_XML = ReplyFormat(  # Qwen3.5 and Qwen3-Coder.
    signs=("<parameter=",),
    calls=Calls(
        marks=("<tool_call>",),
        open="<tool_call>\n<function=",
        after_name=">\n",
        close="</function>\n</tool_call>",
        ends=("</tool_call>",),
        separator="\n",
        pairs=Pairs("<parameter=", ">\n", "\n</parameter>\n"),
    ),
)
HERMES = ReplyFormat(  # Qwen2.5, Qwen3, SmolLM3, Granite 4 and many fine-tunes.
    signs=("<tool_call>",),
    calls=Calls(
        marks=("<tool_call>",),
        open=f"<tool_call>\n{_NAME}",
        after_name=_ARGUMENTS,
        close="}\n</tool_call>",
        ends=("</tool_call>",),
        separator="\n",
    ),
    padding="\n",
)
MISTRAL = ReplyFormat(  # Since Mistral Small 3.2.
    signs=("[ARGS]", "[THINK]"),
    calls=Calls(("[TOOL_CALLS]",), "[TOOL_CALLS]", "[ARGS]", before_id="[CALL_ID]"),
    thinking=("[THINK]", "[/THINK]"),
    id_length=9,
)
MISTRAL_LIST = ReplyFormat(signs=("[TOOL_CALLS]",), calls=_json_list("[TOOL_CALLS]"), id_length=9)
PHI_4 = ReplyFormat(
    signs=("<|/tool|>",), calls=_json_list("<|tool_call|>", "<|/tool_call|>"), tools_in_system=True
)
GRANITE_3 = ReplyFormat(
    signs=("<|start_of_role|>",),
    calls=_json_list("<|tool_call|>"),
    habit=_json_list("<tool_call>"),
    other_answers=("<response>",),
    answer_end="</response>",
)
GRANITE_3_2 = ReplyFormat(
    signs=("Here is my thought process:",),
    calls=GRANITE_3.calls,
    habit=GRANITE_3.habit,
    thinking=("Here is my thought process:", "Here is my response:"),
    padding="\n",
)
LLAMA_3 = ReplyFormat(
    signs=("ipython",),
    calls=Calls(
        marks=("{", "<|python_tag|>"),
        open=_NAME,
        after_name='", "parameters": ',
        close="}",
        separator=None,
        only_first=("{",),
    ),
)

# A format comes before any other whose sign its templates hold too.
FORMATS = (
    HARMONY,
    GEMMA_4,
    QWEN_XML,
    HERMES,
    MISTRAL,
    MISTRAL_LIST,
    PHI_4,
    GRANITE_3_2,
    GRANITE_3,
    LLAMA_3,
)


def find_format(template: str, special_tokens: Collection[str]) -> ReplyFormat:
    """Returns the format that a chat template shows, or else the vocabulary, or else Hermes's.

    The template goes first, since a fine-tune keeps its base's tokens whatever it writes.
    """
    found = (
        each
        for source in (template, special_tokens)
        for each in FORMATS
        if any(sign in source for sign in each.signs)
    )
    return next(found, HERMES)
