"""The Responses API through OpenAI's own client, whose types check every shape."""

import contextlib
import json
import shutil

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from bitfold import models
from bitfold.models.generation.engine import Engine
from bitfold.serving import response_schemas, responses

from ..models.checkpoints import TEMPLATE, edit_json
from ..models.reciting import recite
from .servers import running, watch_the_loop

PATH = "/v1/responses"
ASKED = {"model": "tiny", "input": "dog", "max_output_tokens": 12}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "add", "parameters": PARAMETERS}
TOOLS = [{"type": "function", **FUNCTION}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": %d}}\n</tool_call>'
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def lm(int4_folder, tmp_path_factory):
    folder = shutil.copytree(int4_folder, tmp_path_factory.mktemp("tools") / "model")
    template = "{% if tools %}{{ tools | tojson }}{{ messages | tojson }}{% endif %}" + TEMPLATE
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return models.load(folder)


@pytest.fixture(scope="module")
def server(lm):
    with running(lm, slots=2) as server:
        yield server


def streamed(server, **asked):
    """Returns the events, which the client's accumulator has accepted too."""
    with server.client.responses.stream(**asked) as stream:
        stream.until_done()
    events = [
        EVENT.validate_python(each.to_dict())
        for each in server.client.responses.create(**asked, stream=True)
    ]
    assert [each.sequence_number for each in events] == [*range(len(events))]
    return events


def without_ids(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


def test_a_response_whole_or_streamed_is_what_generate_gives(server, lm):
    messages = [{"role": "system", "content": "the cat"}, {"role": "user", "content": "dog"}]
    expected = models.generate(lm, messages, max_tokens=12)
    asked = ASKED | {"instructions": "the cat", "temperature": 0, "metadata": {"a": "b"}}
    whole = Response.model_validate(server.client.responses.create(**asked, store=True).to_dict())
    assert (whole.output_text, whole.metadata, whole.store) == (expected.text, {"a": "b"}, False)
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    tokens = len(lm.tokenizer.encode_chat(messages)), 12
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == tokens

    *events, last = streamed(server, **asked)
    deltas = [each.delta for each in events if each.type == "response.output_text.delta"]
    assert ("".join(deltas), last.type) == (expected.text, "response.incomplete")
    assert without_ids(last.response) == without_ids(whole)


def test_reasoning_text_and_calls_are_items_that_go_back_as_one_turn(server, lm, monkeypatch):
    script = lm.tokenizer.encode(f"<think>\nHm.\n</think>\nSo.\n{CALL % 1}\n{CALL % 2}")
    prompts = recite(monkeypatch, [*script, 1])
    asked = {"model": "tiny", "input": [{"role": "user", "content": "dog"}], "tools": TOOLS}
    whole = Response.model_validate(server.client.responses.create(**asked).to_dict())
    reasoning, _, *calls = whole.output
    assert (reasoning.content[0].text, whole.output_text) == ("Hm.", "So.")
    assert [(each.name, each.arguments) for each in calls] == [
        ("add", f'{{"a": {a}}}') for a in (1, 2)
    ]
    assert whole.usage.output_tokens_details.reasoning_tokens == len(lm.tokenizer.encode("Hm."))

    events = streamed(server, **asked)
    assert without_ids(events[-1].response) == without_ids(whole)
    kinds = [each.type.removeprefix("response.") for each in events]
    text = "output_item.added content_part.added {0}.delta {0}.done content_part.done"
    call = "output_item.added function_call_arguments.delta function_call_arguments.done"
    items = [text.format("reasoning_text"), text.format("output_text"), call, call]
    order = f"created in_progress {' output_item.done '.join(items)} output_item.done completed"
    assert [a for a, b in zip(kinds, ["", *kinds], strict=False) if a != b] == order.split()
    ids = [item.id for item in events[-1].response.output]
    assert all(
        ids[each.output_index] == each.item_id for each in events if hasattr(each, "item_id")
    )

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "3"} for c in calls]
    server.client.responses.create(**asked | {"input": [*asked["input"], *whole.output, *results]})
    functions = [{"name": each.name, "arguments": each.arguments} for each in calls]
    reply = {"role": "assistant", "reasoning_content": "Hm.", "content": "So."}
    reply["tool_calls"] = [
        {"id": call.call_id, "function": each} for call, each in zip(calls, functions, strict=True)
    ]
    turns = [{"role": "tool", "tool_call_id": each.call_id, "content": "3"} for each in calls]
    tools = [{"type": "function", "function": FUNCTION}]
    server.client.chat.completions.create(
        model="tiny", messages=[*asked["input"], reply, *turns], tools=tools
    )
    assert prompts[-2] == prompts[-1] and "Hm." in lm.tokenizer.decode(prompts[-1])


def test_only_system_messages_and_the_items_of_one_reply_are_joined():
    def said(role, text):
        return {"role": role, "content": [{"type": "input_text", "text": text}]}

    items = [said("developer", "b"), said("user", "c"), said("user", "d")]
    items += [{"type": "reasoning", "summary": []}, said("assistant", "e"), said("assistant", "f")]
    body = json.dumps({"model": "tiny", "instructions": "a", "input": items})
    [messages] = response_schemas.ResponseQuery.parse(body).as_chat().prompts()
    assert [each["content"] for each in messages] == ["a\n\nb", "c", "d", "e", "f"]


def test_an_empty_answer_is_still_a_message(server, monkeypatch):
    recite(monkeypatch, [1])
    [message] = server.client.responses.create(**ASKED).output
    assert (message.status, message.content[0].text) == ("completed", "")


def test_a_failure_ends_a_stream_with_its_event(server, monkeypatch):
    monkeypatch.setattr(Engine, "_run", lambda *_: 1 / 0)
    last = streamed(server, **ASKED)[-1]
    assert last.type == "response.failed" and "ZeroDivisionError" in last.response.error.message
    assert "division by zero" not in last.response.error.message


def test_prefixes_are_shared_only_where_all_three_identifiers_are_equal(server):
    def cached(**names):
        usage = server.ask(PATH, ASKED | {"input": "a tree " * 40} | names)[1]["usage"]
        return usage["input_tokens_details"]["cached_tokens"] > 0

    mine = {"user": "a", "safety_identifier": "a", "prompt_cache_key": "a"}
    others = [{}, *(mine | {name: "b"} for name in mine)]
    assert [cached(**names) for names in (mine, *others, mine)] == [False] * 5 + [True]


@pytest.mark.parametrize("stream", [False, True])
def test_the_event_loop_neither_translates_nor_writes(server, stream, monkeypatch):
    steps = [(response_schemas.ResponseQuery, name) for name in ("as_chat", "settings")]
    steps += [(responses._Writer, "_status"), (json, "JSONEncoder")]
    body = json.dumps(ASKED | {"stream": stream})
    on_the_loop = watch_the_loop(monkeypatch, steps)
    with contextlib.closing(server.send(PATH, body)) as connection:
        assert b"output_text" in connection.getresponse().read()
    assert on_the_loop == dict.fromkeys(steps, False)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id is not supported. This server"),
        ({"conversation": "conv_1"}, "stores no responses"),
        ({"background": True}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores no responses"),
        ({"input": [{"id": "msg_1"}]}, "stores no responses"),
        ({"input": [{"type": "reasoning"}]}, "no message"),
        ({"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ({"input": [{"type": ["message"]}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "content.0"),
        ({"input": "dog " * 3000}, "'param': 'input', 'code': 'context_length_exceeded'"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [TOOLS[0] | {"parameters": nested(400)}]}, "invalid_request_error"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
        ({"truncation": "auto"}, "truncation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"n": 2}, "n is not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_request_that_cannot_be_honoured_gets_its_cause(server, body, words):
    status, answer = server.ask(PATH, ASKED | body)
    assert status == 400 and words in str(answer)


def test_stored_responses_are_not_found_and_the_key_is_needed(server):
    status, answer = server.ask(f"{PATH}/resp_1")
    assert status == 404 and "stores no responses" in answer["error"]["message"]
    for path in (PATH, "/v1/rerank", "/v2/rerank"):
        assert server.ask(path, ASKED, {"Authorization": ""})[0] == 401
