"""The requests of OpenAI's API, as far as they are honoured. Anything else is refused by name.

`top_k`, `min_p`, `repetition_penalty` and `chat_template_kwargs` are vLLM's additions to it.
Reranking is Cohere's and Jina's.
"""

import json
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from bitfold.serving.refusals import ApiError

_T = TypeVar("_T")
# pydantic holds the GIL, and an error for each item of a long list would stall the event loop.
Items = Annotated[list[_T], Field(fail_fast=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_ChoiceCount = Annotated[int, Field(ge=1, le=128)]
_StopString = Annotated[str, Field(min_length=1, max_length=256)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_MAX_TEXTS = 2048
# A field that asks nothing of the model. Its value is not read, and no template sees it.
Ignored = Annotated[Any, Field(exclude=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None}


class Query(Strict):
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
        if param == "input.0" and cls is EmbeddingQuery:
            raise ApiError(400, "input takes texts. Token ids are not supported.", "input")
        raise ApiError(400, f"{param or 'The body'}: {worst['msg']}.", param, "invalid_value")


def _names_a_type(part: str) -> bool:
    """pydantic puts the member of a union into an error's path."""
    return "[" in part or part in ("str", "int", "constrained-str", "_Document", "_NamedTool")


class EmbeddingQuery(Query):
    input: str | Annotated[Items[str], Field(min_length=1, max_length=_MAX_TEXTS)]
    encoding_format: Literal["float", "base64"] = "float"


class _Document(Strict):
    text: str


class RerankQuery(Query):
    query: str
    documents: Annotated[Items[str | _Document], Field(max_length=_MAX_TEXTS)]
    top_n: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    return_documents: bool = False
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = None
    priority: Ignored = None

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each.text for each in self.documents]


class _StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class GenerationQuery(Query):
    """The fields that completions, chat completions and responses share."""

    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None  # -1 and 0 are no limit.
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    stop: _StopString | Annotated[Items[_StopString], Field(max_length=16)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    prompt_cache_key: Annotated[str, Field(max_length=256)] | None = None
    metadata: dict[str, Any] = {}
    store: Ignored = None
    service_tier: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None

    def options(self) -> dict[str, Any]:
        """Returns those options of `generate` that were given."""
        names = (
            "temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty"
        )
        options = self.model_dump(include={*names.split(), "stop"}, exclude_none=True)
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ApiError(400, "stream_options needs stream to be true.", "stream_options")
        if self.logit_bias:
            options["logit_bias"] = {int(id): bias for id, bias in self.logit_bias.items()}
        if options.get("top_k", 1) < 1:
            options["top_k"] = None
        if self.top_p == 0:  # Only the likeliest token is left.
            options |= {"top_p": 1.0, "top_k": 1}
        return options | ({} if self.seed is None else {"seed": self.seed % 2**64})


class TextQuery(GenerationQuery):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    echo: bool = False
    logprobs: _TopCount | None = None
    n: _ChoiceCount = 1
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)

    def options(self) -> dict[str, Any]:
        return super().options() | {"raw": True, "logprobs": self.logprobs}


class _TextPart(Strict):
    type: Literal["text"]
    text: str
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None


class _CalledFunction(Strict):
    name: str
    arguments: str
    parsed_arguments: Ignored = None  # OpenAI's client adds it, and `parsed` to a message.


class _ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    index: Ignored = None  # It comes with a call that was streamed.
    function: _CalledFunction


class _Turn(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[_TextPart] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[_ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: Ignored = None
    parsed: Ignored = None

    def for_template(self) -> dict[str, Any]:
        """Chat templates take text as one string."""
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ApiError(400, f"A {self.role} message needs content.", "messages")
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        if not isinstance(self.content, str):
            message["content"] = "\n".join(part.text for part in self.content)
        return message


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Strict):
    type: Literal["function"]
    function: Function


class _FunctionName(Strict):
    name: str


class _NamedTool(Strict):
    type: Literal["function"]
    function: _FunctionName


class PlainFormat(Strict):
    type: Literal["text", "json_object"]


class JsonSchema(Strict):
    """It is enforced, whatever `strict` says."""

    name: str = ""
    description: str | None = None
    schema_: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool | None = None


class _SchemaFormat(Strict):
    type: Literal["json_schema"]
    json_schema: JsonSchema


class ChatQuery(GenerationQuery):
    messages: Annotated[Items[_Turn], Field(min_length=1)]
    n: _ChoiceCount = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: Items[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] = (
        PlainFormat(type="text")
    )
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: Items[Literal["text"]] = ["text"]
    verbosity: Literal["medium"] = "medium"
    prediction: Ignored = None  # A hint that changes no token.

    def prompts(self) -> list[Any]:
        return [[turn.for_template() for turn in self.messages]]

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        names = {"tools", "tool_choice", "parallel_tool_calls"}
        options = super().options() | self.model_dump(include=names, exclude_defaults=True)
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        if limits := [limit for limit in (self.max_tokens, self.max_completion_tokens) if limit]:
            options["max_tokens"] = min(limits)
        if isinstance(self.response_format, _SchemaFormat):
            options["schema"] = self.response_format.json_schema.schema_
        elif self.response_format.type == "json_object":
            options["schema"] = {"type": "object"}
        return options

    def template_options(self, known: Collection[str]) -> dict[str, Any]:
        """Returns `chat_template_kwargs`, and the effort as those variables that are `known`."""
        effort, terms = self.reasoning_effort, dict[str, Any]()
        if effort:
            switch = "enable_thinking" if "enable_thinking" in known else "thinking"
            terms = {"reasoning_effort": effort, switch: effort != "none"}
        return {n: value for n, value in terms.items() if n in known} | self.chat_template_kwargs
