"""The requests of OpenAI's API, as far as they are honoured. Anything else is refused by name.

`top_k`, `min_p`, `repetition_penalty` and `chat_template_kwargs` are vLLM's additions to it.
"""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from bitfold.serving.refusals import ApiError

_T = TypeVar("_T")
# pydantic holds the GIL, and an error for each item of a long list would stall the event loop.
_List = Annotated[list[_T], Field(fail_fast=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_StopString = Annotated[str, Field(min_length=1, max_length=256)]
# These are accepted only with values that change nothing.
_ONLY_NEUTRAL = (
    "best_of",
    "logit_bias",
    "parallel_tool_calls",
    "response_format",
    "store",
    "tool_choice",
)


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class Query(_Strict):
    model: str
    user: str = ""
    safety_identifier: str = ""

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            values = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).") from None
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            # Of the errors for a union's members, the deepest is about the one that was meant.
            worst = max(
                error.errors(), key=lambda e: (len(e["loc"]), not e["type"].endswith("_type"))
            )
        path = [str(part) for part in worst["loc"] if not _names_a_type(str(part))]
        param = ".".join(path)[:200] or None
        if worst["type"] == "extra_forbidden":
            message = f"{param} is not supported. Leave it out."
            raise ApiError(400, message, param, "unsupported_parameter")
        if path and path[0] in _ONLY_NEUTRAL:
            message = f"{param} is not supported with this value. Leave it out."
            raise ApiError(400, message, param, "unsupported_parameter")
        if param == "input.0":
            raise ApiError(400, "input takes texts. Token ids are not supported.", "input")
        raise ApiError(400, f"{param or 'The body'}: {worst['msg']}.", param, "invalid_value")


def _names_a_type(part: str) -> bool:
    return "[" in part or part in ("str", "int", "constrained-str")


class EmbeddingQuery(Query):
    input: str | Annotated[_List[str], Field(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"


class _StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class GenerationQuery(Query):
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    stop: _StopString | Annotated[_List[_StopString], Field(max_length=16)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    prompt_cache_key: Annotated[str, Field(max_length=256)] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] = {}

    def options(self) -> dict[str, Any]:
        """Returns those options of `generate` that were given."""
        names = (
            "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty"
        )
        options = self.model_dump(include={*names.split(), "stop"}, exclude_none=True)
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        if self.top_p == 0:  # Only the likeliest token is left.
            options |= {"top_p": 1.0, "top_k": 1}
        return options | ({} if self.seed is None else {"seed": self.seed % 2**64})


class TextQuery(GenerationQuery):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: _TopCount | None = None
    best_of: Literal[1] = 1

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def options(self) -> dict[str, Any]:
        return super().options() | {"raw": True, "logprobs": self.logprobs}


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _CalledFunction(_Strict):
    name: str
    arguments: str


class _ToolCall(_Strict):
    id: str = ""
    type: Literal["function"] = "function"
    index: int = Field(0, exclude=True)  # It comes with a call that was streamed.
    function: _CalledFunction


class _Turn(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _List[_TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: _List[_ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0, exclude=True)

    def for_template(self) -> dict[str, Any]:
        """Chat templates take text as one string, and a call's arguments as an object."""
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ApiError(400, f"A {self.role} message needs content.", "messages")
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        if not isinstance(self.content, str):
            message["content"] = "\n".join(part.text for part in self.content)
        for call in message.get("tool_calls", ()):
            try:
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
            except ValueError:
                raise ApiError(400, "A tool call's arguments are not JSON.", "messages") from None
        return message


class _ToolFunction(_Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: Literal[False] = Field(False, exclude=True)


class _Tool(_Strict):
    type: Literal["function"]
    function: _ToolFunction


class _ResponseFormat(_Strict):
    type: Literal["text"]


class ChatQuery(GenerationQuery):
    messages: Annotated[_List[_Turn], Field(min_length=1)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: _List[_Tool] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    parallel_tool_calls: Literal[True] = True
    response_format: _ResponseFormat | None = None
    store: Literal[False] = False

    def prompts(self) -> list[Any]:
        return [[turn.for_template() for turn in self.messages]]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        limits = [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]
        tools = self.tools if self.tool_choice == "auto" else []
        own = {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "tools": [tool.model_dump(exclude_none=True) for tool in tools],
        }
        return super().options() | own | ({"max_tokens": min(limits)} if limits else {})
