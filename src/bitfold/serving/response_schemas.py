"""A request of OpenAI's Responses API, as far as it needs no state, and the chat that it means."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from bitfold.serving.refusals import ApiError
from bitfold.serving.schemas import (
    ChatQuery,
    Effort,
    Function,
    GenerationQuery,
    Ignored,
    Items,
    JsonSchema,
    PlainFormat,
    Strict,
)

STATELESS = "This server stores no responses. Send the whole conversation as input."
_STATEFUL = "background", "context_management", "conversation", "previous_response_id", "prompt"

Turn = dict[str, Any]  # A chat message, or a part of one.


class _Part(Strict):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None
    prompt_cache_breakpoint: Ignored = None


def _text(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class _Item(Strict):
    id: Ignored = None
    status: Ignored = None


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[_Part]
    phase: Ignored = None

    def as_turn(self) -> Turn:
        return {"role": self.role, "content": _text(self.content)}


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: Items[_Part] = Field([])
    summary: Ignored = None
    encrypted_content: Ignored = None

    def as_turn(self) -> Turn:
        thinking = _text(self.content)
        return {"role": "assistant", "reasoning_content": thinking} if thinking else {}


class _Call(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Ignored = None

    def as_turn(self) -> Turn:
        call = {"id": self.call_id, "function": {"name": self.name, "arguments": self.arguments}}
        return {"role": "assistant", "tool_calls": call}


class _CallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[_Part]
    name: Ignored = None  # The call has it.

    def as_turn(self) -> Turn:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _text(self.output)}


def _with_type(item: Any) -> Any:
    """A message may leave out its type, and so may a reference, which has only an id."""
    if not isinstance(item, dict):
        return item
    kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
    if kind == "item_reference":
        raise _needs_state(kind, "input")
    return item | {"type": kind}


def _needs_state(what: str, param: str) -> ApiError:
    return ApiError(400, f"{what} is not supported. {STATELESS}", param, "unsupported_parameter")


_InputItem = Annotated[
    _Message | _Reasoning | _Call | _CallOutput,
    Field(discriminator="type"),
    pydantic.BeforeValidator(_with_type),
]


class _Tool(Function):
    type: Literal["function"]


class _NamedTool(Strict):
    type: Literal["function"]
    name: str


class _SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class _TextSettings(Strict):
    format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] = PlainFormat(
        type="text"
    )
    verbosity: Literal["medium"] = "medium"


class _ReasoningSettings(Strict):
    effort: Effort | None = None
    summary: Ignored = None  # The reasoning comes back whole, as `content`.
    generate_summary: Ignored = None
    context: Literal["auto"] = "auto"


class ResponseQuery(GenerationQuery):
    input: str | Annotated[Items[_InputItem], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Items[Annotated[_Tool, Field(discriminator="type")]] = Field([])
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: _TextSettings = _TextSettings()
    reasoning: _ReasoningSettings = _ReasoningSettings()
    chat_template_kwargs: dict[str, Any] = Field({})
    include: Items[Literal["reasoning.encrypted_content"]] = Field([])
    top_logprobs: Literal[0] = 0
    truncation: Literal["disabled"] = "disabled"
    max_tool_calls: Ignored = None  # It limits only OpenAI's built-in tools.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name in filter(values.get, _STATEFUL):
            raise _needs_state(name, name)
        return {name: value for name, value in values.items() if name not in _STATEFUL}

    def as_chat(self) -> ChatQuery:
        same = {*GenerationQuery.model_fields, "parallel_tool_calls", "chat_template_kwargs"}
        values = {name: getattr(self, name) for name in same & self.model_fields_set}
        choice, form = self.tool_choice, self.text.format
        values |= {
            "messages": self._turns(),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "tool_choice": (
                choice
                if isinstance(choice, str)
                else {"type": "function", "function": {"name": choice.name}}
            ),
            "response_format": (
                form if isinstance(form, PlainFormat) else {"type": form.type, "json_schema": form}
            ),
        }
        return ChatQuery.model_validate(values)

    def settings(self) -> dict[str, Any]:
        """Returns the fields that a response repeats."""
        names = """
            instructions max_output_tokens metadata model parallel_tool_calls reasoning temperature
            text tool_choice tools top_p truncation
        """
        return self.model_dump(include={*names.split()}, by_alias=True)

    def _turns(self) -> list[Turn]:
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            return [*turns, {"role": "user", "content": self.input}]
        turns += filter(None, (item.as_turn() for item in self.input))
        if not turns:
            raise ApiError(400, "input has no message. Add one.", "input")
        return _joined(turns)


def _joined(turns: list[Turn]) -> list[Turn]:
    """Joins a reply's reasoning, text and calls, which a chat has as one message.

    It also joins adjacent system messages, since many templates allow only one.
    """
    groups: list[tuple[str, dict[str, list[Any]]]] = []  # A role, and the values of each field.
    for turn in turns:
        role = turn.pop("role").replace("developer", "system")
        last_role, fields = groups[-1] if groups else ("", {})
        is_same_reply = role == "assistant" and ("tool_calls" in fields or not turn.keys() & fields)
        if role != last_role or not (role == "system" or is_same_reply):
            groups.append((role, fields := {}))
        for name, value in turn.items():
            fields.setdefault(name, []).append(value)
    return [
        {"role": role} | {n: x if n == "tool_calls" else "\n\n".join(x) for n, x in fields.items()}
        for role, fields in groups
    ]
