"""/v1/responses: runs a request as a chat, and turns its deltas into output items and events."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from bitfold.models.generation.jobs import Update
from bitfold.models.generation.tool_calls import Fields
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.serving.choices import ChatChoice
from bitfold.serving.encoding import event_stream, json_response, to_json
from bitfold.serving.refusals import ApiError
from bitfold.serving.response_schemas import ResponseQuery
from bitfold.serving.schemas import ChatQuery
from bitfold.serving.text_service import TextService, Updates, collect

# For each type of item: the prefix of its id, and what its text is called in events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
}


async def answer(service: TextService, query: ResponseQuery, http: HttpRequest) -> Response:
    chat, settings = await run_in_threadpool(_translate, query)
    [choice], updates = await service.start(chat, http, "input")
    assert isinstance(choice, ChatChoice)
    writer = _Writer(settings, choice, service.lm.tokenizer)
    if query.stream:
        return event_stream(_stream(writer, updates))
    [total] = await collect(updates, 1)

    def respond() -> Response:
        *_, last = writer.events(total)
        return json_response(last["response"])

    return await run_in_threadpool(respond)


def _translate(query: ResponseQuery) -> tuple[ChatQuery, Fields]:
    try:
        return query.as_chat(), query.settings()
    except ValueError as error:  # A schema is nested too deeply to be written out again.
        raise ApiError(400, str(error)) from None


async def _stream(writer: "_Writer", updates: Updates) -> AsyncIterator[str]:
    numbers = itertools.count()

    def encode(events: Iterable[Fields]) -> str:
        numbered = (each | {"sequence_number": next(numbers)} for each in events)
        return "".join(f"event: {each['type']}\ndata: {to_json(each)}\n\n" for each in numbered)

    yield await run_in_threadpool(encode, writer.opening())
    try:
        async for _, update in updates:
            yield await run_in_threadpool(encode, writer.events(update))
    except ApiError as error:  # The status has been sent.
        yield await run_in_threadpool(encode, [writer.failure(error)])


class _Writer:
    """Makes the events of one response. Only its last item can still grow."""

    def __init__(self, settings: Fields, choice: ChatChoice, tokenizer: Tokenizer) -> None:
        self._choice, self._tokenizer = choice, tokenizer
        self._head = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self._head |= settings | {"store": False, "error": None, "incomplete_details": None}
        self._output: list[Fields] = []  # The items that are done.
        self._item: Fields = {}  # The open one, without its text.
        self._pieces: list[str] = []

    def opening(self) -> Iterator[Fields]:
        yield self._status("in_progress") | {"type": "response.created"}
        yield self._status("in_progress")

    def events(self, update: Update) -> Iterator[Fields]:
        piece = self._choice.piece(update)
        for kind, field in (("reasoning", "reasoning_content"), ("message", "content")):
            if text := piece["delta"].get(field):
                if self._item.get("type") != kind:
                    yield from self._open(kind)
                yield self._add(text)
        for call in piece["delta"].get("tool_calls", ()):
            function = call["function"]
            yield from self._open("function_call", call_id=call["id"], name=function["name"])
            yield self._add(function["arguments"])
        if piece["finish_reason"] == "length":
            yield from self._close("incomplete")
            details = {"reason": "max_output_tokens"}
            yield self._status("incomplete", incomplete_details=details, usage=self._usage())
        elif piece["finish_reason"]:
            if self._item.get("type") in (None, "reasoning"):  # The answer is empty.
                yield from self._open("message")
            yield from self._close("completed")
            yield self._status("completed", usage=self._usage())

    def failure(self, error: ApiError) -> Fields:
        return self._status("failed", error={"code": "server_error", "message": str(error)})

    def _status(self, status: str, **fields: object) -> Fields:
        response = self._head | {"status": status, "output": self._output} | fields
        return {"type": f"response.{status}", "response": response}

    def _open(self, kind: str, **fields: str) -> Iterator[Fields]:
        yield from self._close("completed")
        own: dict[str, Fields] = {
            "reasoning": {"summary": [], "content": []},
            "message": {"role": "assistant", "content": []},
            "function_call": {"arguments": "", **fields},
        }
        self._item = {"id": _new_id(_ITEMS[kind][0]), "type": kind, "status": "in_progress"}
        self._item |= own[kind]
        yield self._event("output_item.added", item=self._item)
        if kind != "function_call":
            yield self._inner_event("content_part.added", part=self._part(""))

    def _add(self, text: str) -> Fields:
        self._pieces.append(text)
        return self._text_event("delta", delta=text)

    def _close(self, status: str) -> Iterator[Fields]:
        if not self._item:
            return
        text, item = "".join(self._pieces), self._item | {"status": status}
        if item["type"] == "function_call":
            item["arguments"] = text
            yield self._text_event("done", arguments=text)
        else:
            item["content"] = [self._part(text)]
            yield self._text_event("done", text=text)
            yield self._inner_event("content_part.done", part=self._part(text))
        yield self._event("output_item.done", item=item)
        self._output.append(item)
        self._item, self._pieces = {}, []

    def _part(self, text: str) -> Fields:
        kind = self._item["type"]
        lists: Fields = {"annotations": [], "logprobs": []} if kind == "message" else {}
        return {"type": _ITEMS[kind][1], "text": text} | lists

    def _event(self, name: str, **fields: object) -> Fields:
        return {"type": f"response.{name}", "output_index": len(self._output)} | fields

    def _inner_event(self, name: str, **fields: object) -> Fields:
        place = {"content_index": 0} if "content" in self._item else {}
        return self._event(name, item_id=self._item["id"], **place, **fields)

    def _text_event(self, stage: str, **fields: object) -> Fields:
        kind = self._item["type"]
        logprobs: Fields = {"logprobs": []} if kind == "message" else {}
        return self._inner_event(f"{_ITEMS[kind][1]}.{stage}", **fields, **logprobs)

    def _usage(self) -> Fields:
        job = self._choice.job
        thoughts = [x["content"][0]["text"] for x in self._output if x["type"] == "reasoning"]
        # The reader of replies sees only text, so the thinking is tokenized again to count it.
        thinking = sum(len(self._tokenizer.encode(each, special=False)) for each in thoughts)
        return {
            "input_tokens": len(job.prompt),
            "input_tokens_details": {"cached_tokens": job.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(job.ids),
            "output_tokens_details": {"reasoning_tokens": min(thinking, len(job.ids))},
            "total_tokens": job.length,
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
