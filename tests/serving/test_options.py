"""The fields that agent libraries send: ignored, given to the template, or enforced."""

import contextlib
import json
import shutil
import threading

import pydantic
import pytest

from bitfold import models
from bitfold.models.generation.engine import Engine
from bitfold.serving import encoding

from ..models.checkpoints import TEMPLATE, edit_json
from ..models.reciting import recite
from .servers import running

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
MESSAGES = [{"role": "user", "content": "dog"}]
ASKED = {"model": "tiny", "messages": MESSAGES}


class Pet(pydantic.BaseModel, extra="forbid"):
    is_cat: bool


FUNCTIONS = [
    {"name": name, "parameters": Pet.model_json_schema(), "strict": True} for name in ("a", "b")
]


def with_template(folder, new_folder, prefix):
    shutil.copytree(folder, new_folder)
    edit_json(new_folder / "tokenizer_config.json", chat_template=prefix + TEMPLATE)
    return models.load(new_folder)


@pytest.fixture(scope="module")
def lm(int4_folder, tmp_path_factory):
    return with_template(int4_folder, tmp_path_factory.mktemp("tools") / "model", "{{ tools }}")


@pytest.fixture(scope="module")
def server(lm):
    with running(lm, slots=2) as server:
        yield server


def test_fields_that_ask_nothing_of_the_model_change_nothing(server):
    idle = {"top_k": -1, "metadata": {"a": "b"}, "service_tier": "auto", "store": True}
    idle |= {"prompt_cache_retention": "24h", "reasoning_effort": "low", "modalities": ["text"]}
    idle |= {"prediction": {"type": "content", "content": "cat"}, "logit_bias": {}, "tools": []}
    idle |= {"response_format": {"type": "text"}, "tool_choice": "none", "verbosity": "medium"}
    idle |= {"parallel_tool_calls": False}
    part = {"type": "text", "text": "dog", "cache_control": {"type": "ephemeral"}}
    idle["messages"] = [{"role": "user", "content": [part]}]
    plain, other = (server.ask(CHAT, ASKED | {"max_tokens": 6} | each)[1] for each in ({}, idle))
    assert other["choices"] == plain["choices"]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("reasoning_effort", "high none mine"),
        ("enable_thinking", "True False mine"),
        ("thinking", "True False mine"),
    ],
)
def test_the_effort_reaches_a_template_in_its_own_terms(
    int4_folder, tmp_path, variable, expected, monkeypatch
):
    lm = with_template(int4_folder, tmp_path / "model", f"{{{{ {variable} }}}} ")
    prompts, own = recite(monkeypatch, [1]), {"chat_template_kwargs": {variable: "mine"}}
    with running(lm, template_options={variable: "usual"}) as server:
        server.ask(CHAT, ASKED | {"reasoning_effort": "high"})
        server.ask(RESPONSES, {"input": "dog", "reasoning": {"effort": "none", "summary": "auto"}})
        server.ask(CHAT, ASKED | {"reasoning_effort": "high"} | own)
        server.ask(CHAT, ASKED)
    assert [lm.tokenizer.decode(ids).split()[0] for ids in prompts] == [*expected.split(), "usual"]


def test_a_template_that_only_mentions_a_variable_is_not_given_it(
    int4_folder, tmp_path, monkeypatch
):
    recite(monkeypatch, [1])
    with running(with_template(int4_folder, tmp_path / "model", "{# enable_thinking #}")) as server:
        assert server.ask(CHAT, ASKED | {"reasoning_effort": "high"})[0] == 200


def test_a_stream_with_nothing_to_send_is_kept_alive(server, monkeypatch):
    may_run, run = threading.Event(), Engine._run
    monkeypatch.setattr(Engine, "_run", lambda *args: may_run.wait(60) and run(*args))
    monkeypatch.setattr(encoding, "_QUIET_SECONDS", 0.01)
    with contextlib.closing(server.send(CHAT, ASKED | {"stream": True, "max_tokens": 2})) as sent:
        first = (response := sent.getresponse()).readline()
        may_run.set()
        assert first == b": keep-alive\n" and response.read().endswith(b"data: [DONE]\n\n")


def test_logit_bias_applies_in_every_kind_of_completion(server, lm):
    [id] = lm.tokenizer.encode("z")
    asked = {"model": "tiny", "max_tokens": 3, "logit_bias": {str(id): 100}}
    assert server.ask(CHAT, ASKED | asked)[1]["choices"][0]["message"]["content"] == "zzz"
    assert server.ask("/v1/completions", asked | {"prompt": "a"})[1]["choices"][0]["text"] == "zzz"
    assert server.ask(CHAT, ASKED | {"logit_bias": {"9999": 1}})[0] == 400


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The client's, about its own types.
def test_a_structured_answer_fits_its_schema_and_can_be_sent_again(server):
    chat, responses = server.client.chat.completions, server.client.responses
    message = chat.parse(**ASKED, response_format=Pet).choices[0].message
    response = responses.parse(model="tiny", input="dog", text_format=Pet)
    assert isinstance(message.parsed, Pet) and response.output_parsed == message.parsed
    chat.create(model="tiny", messages=[*MESSAGES, message, *MESSAGES], max_tokens=1)
    turns = [*MESSAGES, *response.output, *MESSAGES]
    responses.create(model="tiny", input=turns, max_output_tokens=1)


def test_json_mode_starts_an_object_and_a_schema_that_cannot_be_enforced_is_refused(server):
    asked = ASKED | {"response_format": {"type": "json_object"}, "max_tokens": 8}
    assert server.ask(CHAT, asked)[1]["choices"][0]["message"]["content"].lstrip().startswith("{")
    schema = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}
    asked["response_format"] = {"type": "json_schema", "json_schema": schema}
    status, answer = server.ask(CHAT, asked)
    assert status == 400 and "uniqueItems" in answer["error"]["message"]
    schema["schema"] = {"type": "string", "pattern": "^[ab]{3}c{100000}$"}  # It fails midway.
    status, answer = server.ask(CHAT, asked)
    assert status == 400 and "cannot be enforced" in answer["error"]["message"]


@pytest.mark.parametrize("name", [None, "a", "b"])
def test_a_required_or_named_call_is_made_once_with_strict_arguments(server, name):
    asked = {"model": "tiny", "parallel_tool_calls": False}
    tools = [{"type": "function", "function": each} for each in FUNCTIONS]
    choice = {"type": "function", "function": {"name": name}} if name else "required"
    answer = server.ask(CHAT, ASKED | asked | {"tools": tools, "tool_choice": choice})[1]
    [call] = (each["function"] for each in answer["choices"][0]["message"]["tool_calls"])
    assert call["name"] in (name or "ab") and json.loads(call["arguments"]).keys() == {"is_cat"}

    tools = [{"type": "function"} | each for each in FUNCTIONS]
    choice = {"type": "function", "name": name} if name else "required"
    response = server.client.responses.create(**asked, input="dog", tools=tools, tool_choice=choice)
    assert {"name": (item := response.output[-1]).name, "arguments": item.arguments} == call
