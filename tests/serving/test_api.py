"""OpenAI's own client against the server, and what goes wrong in requests."""

import asyncio
import concurrent.futures
import contextlib
import gc
import json
import os
import random
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from bitfold import models
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job
from bitfold.models.inputs.tokenizer import Tokenizer
from bitfold.serving import encoder_services, encoding, schemas
from bitfold.serving.choices import ChatChoice, TextChoice

from ..models.checkpoints import TEMPLATE, edit_json, random_ids, write_checkpoint
from ..models.families.test_decoders import VARIANTS
from ..models.reciting import recite
from .servers import connect, running, wait_for, watch_the_loop

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "system", "content": "the cat sat " * 9}, {"role": "user", "content": "dog"}]
ASKED = {"model": "tiny", "messages": MESSAGES, "max_tokens": 12}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}


@pytest.fixture(scope="module")
def lm(int4_folder):
    return models.load(int4_folder)


@pytest.fixture(scope="module")
def server(lm):
    with running(lm, slots=2, queue=2) as server:
        yield server


@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 3, "presence_penalty": 1.0}])
def test_a_chat_whole_or_streamed_is_what_generate_gives(server, lm, options):
    expected = models.generate(lm, MESSAGES, max_tokens=12, **{"temperature": 1} | options)
    create, prompt = server.client.chat.completions.create, lm.tokenizer.encode_chat(MESSAGES)
    whole = create(**ASKED, **options, logprobs=True, top_logprobs=2)
    [choice] = ChatCompletion.model_validate(whole.to_dict()).choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert [len(each.top_logprobs) for each in choice.logprobs.content] == [2] * 12
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 12)

    chunks = create(**ASKED, **options, stream=True, stream_options={"include_usage": True})
    *pieces, last = (ChatCompletionChunk.model_validate(each.to_dict()) for each in chunks)
    assert "".join(each.choices[0].delta.content or "" for each in pieces) == expected.text
    assert [each.choices[0].finish_reason for each in pieces][-2:] == [None, "length"]
    assert last.choices == [] and last.usage.prompt_tokens_details.cached_tokens >= 32


def test_prefixes_are_shared_only_where_all_three_identifiers_are_equal(server):
    def cached(**names):
        usage = server.ask(TEXT, {"prompt": [7] * 40, "max_tokens": 1} | names)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    mine = {"user": "a", "safety_identifier": "a", "prompt_cache_key": "a"}
    others = [{}, *({name: "a"} for name in mine), *(mine | {name: "b"} for name in mine)]
    assert [cached(**names) for names in (mine, *others, mine)] == [0] * 8 + [32]


@pytest.mark.parametrize("stream", [False, True])
def test_the_event_loop_neither_parses_tokenizes_nor_encodes(server, stream, monkeypatch):
    steps = [(schemas.ChatQuery, "parse"), (Tokenizer, "encode"), (Tokenizer, "encode_chat")]
    steps += [(TextChoice, "_logprobs"), (ChatChoice, "_logprobs"), (encoding.json, "JSONEncoder")]
    on_the_loop = watch_the_loop(monkeypatch, steps)
    echo = {"prompt": "cat", "echo": True, "logprobs": 20, "max_tokens": 2}
    greedy = {"stream": stream, "temperature": 0}  # A sample could stop before its first token.
    for path, body in ((TEXT, echo), (CHAT, ASKED | {"logprobs": True})):
        with contextlib.closing(server.send(path, body | greedy)) as connection:
            assert b"top_logprobs" in connection.getresponse().read()
    assert on_the_loop == dict.fromkeys(steps, False)


def test_a_long_bad_list_is_checked_only_up_to_its_first_error():
    with pytest.raises(ValueError, match=r"^\d validation errors"):
        schemas.TextQuery.model_validate({"model": "tiny", "prompt": [0.5] * 1000})


def test_several_prompts_and_samples_are_numbered_in_order(server, lm):
    options = {"max_tokens": 6, "temperature": 1, "seed": 5}
    answer = server.client.completions.create(model="tiny", prompt=["cat", "dog"], n=2, **options)
    prompts = ["cat", "cat", "dog", "dog"]
    expected = [
        models.generate(lm, prompt, raw=True, **options | {"seed": 5 + i}).text
        for i, prompt in enumerate(prompts)
    ]
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate(expected))


@pytest.mark.parametrize("new", [0, 1])
def test_echo_scores_the_prompt_as_the_model_does(server, lm, new):
    ids = random_ids(70).tolist()
    [choice] = server.client.completions.create(
        model="tiny", prompt=ids, max_tokens=new, echo=True, logprobs=1, temperature=0
    ).choices
    expected = np.asarray(jax.nn.log_softmax(lm([ids])))[0, np.arange(69), ids[1:]]
    first, *scores = choice.logprobs.token_logprobs
    assert first is None and len(scores) == 69 + new
    assert np.abs(scores[:69] - expected).mean() < 0.03  # The cache is in float16.
    assert choice.text == lm.tokenizer.decode(
        ids + models.generate(lm, ids, max_tokens=1).ids[:new]
    )


def test_offsets_point_into_the_text(server):
    [choice] = server.client.completions.create(
        model="tiny", prompt="a 🦩<|end|> cat", max_tokens=0, echo=True, logprobs=0
    ).choices
    starts = dict(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    whole = [token for token in starts if not token.startswith("bytes:")]
    assert "<|end|>" in whole and all(choice.text.startswith(each, starts[each]) for each in whole)


def test_defaults_serve_requests_that_do_not_say(lm):
    with running(lm, system=MESSAGES[0]["content"], temperature=0) as server:
        answers = [server.ask(CHAT, ASKED | {"messages": MESSAGES[i:]})[1] for i in (0, 1)]
    assert answers[0]["choices"] == answers[1]["choices"]


def test_thinking_and_tool_calls_come_back_parsed_and_can_be_sent_again(folder, monkeypatch):
    template = "{{ tools | tojson }}{{ messages }}" + TEMPLATE + "<think>\n"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    lm = models.load(folder)
    text = 'Hm.</think>\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    prompts = recite(monkeypatch, [*lm.tokenizer.encode(text), 1])
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
    with running(lm) as server:
        chat = server.client.chat.completions
        [choice] = chat.create(model="tiny", messages=MESSAGES, tools=tools).choices
        message, [call] = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.content) == ("tool_calls", None)
        assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')
        assert message.reasoning_content == "Hm."
        turns = [*MESSAGES, message, {"role": "tool", "tool_call_id": call.id, "content": "1"}]
        with chat.stream(model="tiny", messages=turns, tools=tools) as stream:
            [again] = stream.get_final_completion().choices[0].message.tool_calls
    assert again.function.arguments == call.function.arguments
    prompt = lm.tokenizer.decode(prompts[1])
    assert prompt.startswith(json.dumps(tools)) and "'arguments': {'a': 1}" in prompt


def test_embeddings_are_those_of_embed_and_are_written_off_the_loop(sentence_folder, monkeypatch):
    def written(*args, write=encoder_services._written):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return write(*args)

    monkeypatch.setattr(encoder_services, "_written", written)
    encoder, texts = models.load(sentence_folder), ["the cat", "a dog sat on the mat"]
    with running(encoder) as server:
        for options in ({}, {"encoding_format": "float"}):
            answer = server.client.embeddings.create(model="tiny", input=texts, **options)
            vectors = [each.embedding for each in answer.data]
            np.testing.assert_array_equal(vectors, models.embed(encoder, texts))
        assert answer.usage.prompt_tokens == encoder.preprocess(texts).mask.sum()
        for body in ({"input": "cat " * 999}, {"input": ""}, {"input": "a", "dimensions": 2}):
            assert server.ask("/v1/embeddings", body)[0] == 400
        assert server.ask(CHAT, ASKED)[0] == 400


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, "{oops", 400, "not valid JSON"),
        (CHAT, "[" * 10**5, 400, "not valid JSON"),
        (CHAT, "[]", 400, "The body"),
        (CHAT, {}, 400, "messages"),
        (CHAT, ASKED | {"model": "other"}, 404, "model_not_found"),
        (CHAT, ASKED | {"temperature": float("nan")}, 400, "temperature"),
        (CHAT, ASKED | {"max_tokens": "5"}, 400, "max_tokens"),
        (CHAT, ASKED | {"reasoning_effort": "some"}, 400, "reasoning_effort"),
        (CHAT, ASKED | {"audio": {"format": "wav"}}, 400, "audio is not supported"),
        (CHAT, ASKED | {"modalities": ["audio"]}, 400, "modalities"),
        (CHAT, ASKED | {"logit_bias": {"cat": 1}}, 400, "logit_bias"),
        (CHAT, ASKED | {"logit_bias": {"5": 101}}, 400, "logit_bias"),
        (CHAT, ASKED | {"stream_options": {}}, 400, "needs stream"),
        (CHAT, ASKED | {"stop": ["a"] * 17}, 400, "at most 16"),
        (CHAT, ASKED | {"messages": [{"role": "user"}]}, 400, "needs content"),
        (CHAT, ASKED | {"tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, ASKED | {"response_format": {"type": "yaml"}}, 400, "response_format"),
        (CHAT, ASKED | {"top_logprobs": 2}, 400, "top_logprobs"),
        (CHAT, ASKED | {"chat_template_kwargs": {"enable_thinking": False}}, 400, "enable_think"),
        (CHAT, ASKED | {"messages": [IMAGE]}, 400, "messages.0.content.0"),
        (CHAT, ASKED | {"n": 5}, 400, "the most is 4"),
        (TEXT, {"prompt": [5] * 2048, "stream": True}, 400, "context_length_exceeded"),
        (TEXT, {"prompt": [333]}, 400, "token id 333"),
        (TEXT, {"prompt": [10**30]}, 400, "token id"),
        (TEXT, {"prompt": []}, 400, "empty"),
        (TEXT, {"prompt": "\ud800"}, 400, "invalid_request_error"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        (TEXT, {"prompt": "a" * 2**20}, 413, "body_too_large"),
        (TEXT, [b" " * 2**19] * 3, 413, "body_too_large"),
        ("/v1/embeddings", {"input": "cat"}, 400, "not a model for"),
        ("/v1/other", None, 404, "Not Found"),
        (CHAT, None, 405, "Not Allowed"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_request_gets_its_status_and_its_cause(server, path, body, status, words):
    got, answer = server.ask(path, body)
    assert got == status and set(answer["error"]) == {"message", "type", "param", "code"}
    assert words in str(answer)


def test_all_but_health_needs_the_key(server):
    assert [each.id for each in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").object == "model"
    for key in ("", "Bearer wrong", "Bearer é", "Basic secret"):
        asked = ("/health", None), ("/v1/models", None), (CHAT, ASKED)
        assert [server.ask(*each, {"Authorization": key})[0] for each in asked] == [200, 401, 401]


def test_a_request_joins_the_batch_of_one_that_is_running(server, lm, monkeypatch):
    run, sizes = Engine._run, []

    def run_in_company(engine, work, shape):  # The first request cannot end before the next comes.
        if len(work) == 2 or sizes or not next(iter(work)).job.ids:
            sizes.extend([2] * (len(work) == 2))
            run(engine, work, shape)

    options = {"max_tokens": 20, "temperature": 1, "seed": 0}
    expected = [models.generate(lm, text, raw=True, **options).text for text in ("cat", "a dog")]
    monkeypatch.setattr(Engine, "_run", run_in_company)
    with contextlib.closing(server.send(TEXT, {"prompt": "cat"} | options)) as connection:
        wait_for(lambda: any(each.job.ids for each in server.worker.engine.scheduler.running))
        second = server.ask(TEXT, {"prompt": "a dog"} | options)[1]
        answers = json.load(connection.getresponse()), second
    assert [each["choices"][0]["text"] for each in answers] == expected and sizes[0] == 2


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.slow)])
def test_after_its_warm_up_a_server_compiles_nothing(family, tmp_path):
    folder = write_checkpoint(tmp_path, family, **VARIANTS.get(family, {}) | {"vocab_size": 335})
    events, shown = [], []

    def listen(event, *_, **__):
        events.append(event)

    bodies = [{"prompt": [7] * n + [8], "n": 3, "temperature": 0} for n in (0, 5, 13, 40, 130, 400)]
    bodies += [{"prompt": [5, 6, 7] * 30, "echo": True, "logprobs": 3, "seed": 0, "top_k": 5}]
    bodies += [{"prompt": [5] * 9, "frequency_penalty": -2, "temperature": 0}]
    with running(models.quantize(folder, "int4"), slots=3) as server:
        server.api.warm_up(lambda *counts: shown.append(counts))
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            assert {server.ask(TEXT, body | {"max_tokens": 12})[0] for body in bodies} == {200}
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "/compile/" in event]
    assert shown == [(done, len(shown) - 1) for done in range(len(shown))]


def test_a_full_queue_refuses_and_clients_that_leave_free_their_places(server, monkeypatch):
    monkeypatch.setattr(Engine, "_run", lambda *_: None)  # No prompt ever ends.
    worker = server.worker
    clients = [server.send(CHAT, ASKED | {"stream": bool(i % 2)}) for i in range(4)]
    wait_for(lambda: worker.load == 4)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        server.client.chat.completions.create(**ASKED)
    for client in clients:
        client.close()
    wait_for(lambda: not worker.load and not worker.engine.is_busy)


def test_a_failure_reaches_only_its_own_client_and_its_text_only_the_log(
    server, monkeypatch, caplog
):
    monkeypatch.setattr("bitfold.models.generation.engine.Logprobs", lambda *_: 1 / 0)
    create = server.client.chat.completions.create
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError") as failure:
        create(**ASKED, logprobs=True)
    assert "division by zero" not in str(failure.value) and "division by zero" in caplog.text
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(create(**ASKED, logprobs=True, stream=True))
    assert create(**ASKED, temperature=0).usage.completion_tokens == 12


@pytest.mark.slow
def test_sigterm_ends_the_answers_and_then_the_command(int4_folder, tmp_path):
    command = [sys.executable, "-c", "import bitfold.cli.__main__"]
    command += ["serve", int4_folder, "--port", "0", "--name", "tiny"]
    settings = {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **settings) as process:
        try:
            [url] = re.findall(r"http://127.0.0.1:\d+", process.stderr.readline())
            body = {"model": "tiny", "prompt": "cat", "n": 60, "max_tokens": 2000, "stream": True}
            (connection := connect(url)).request("POST", TEXT, json.dumps(body | {"seed": 0}))
            response = connection.getresponse()
            assert any(line.startswith(b"data: ") for line in response)
            process.send_signal(signal.SIGTERM)
            *_, error, done = (x for x in response if x.startswith(b"data: "))
            assert b"shutting down" in error and done == b"data: [DONE]\n"
            assert (process.wait(60), process.stderr.read()) == (143, "")
        finally:
            process.kill()


@pytest.mark.slow
def test_mixed_requests_get_their_own_answers_and_leave_nothing_behind(lm):
    openings, options = random_ids(4, 40).tolist(), {"max_tokens": 9, "temperature": 0}
    prompts = [openings[i % 4] + random_ids(1 + i, seed=i).tolist() for i in range(24)]
    expected = [models.generate(lm, prompt, **options).text for prompt in prompts]

    def request(seed):
        kind, which = seed % 5, random.Random(seed).randrange(len(prompts))
        body = {"prompt": prompts[which]} | options
        if kind == 0:
            with contextlib.closing(
                server.send(TEXT, body | {"max_tokens": 400, "stream": True})
            ) as c:
                assert c.getresponse().readline()
        elif kind == 1:
            assert server.ask(TEXT, body | {"top_p": 7})[0] == 400
        elif kind == 2:
            assert (
                server.ask(TEXT, body | {"temperature": 1, "logprobs": 1, "echo": True})[0] == 200
            )
        else:
            assert server.ask(TEXT, body)[1]["choices"][0]["text"] == expected[which]

    def live_jobs():
        gc.collect()
        return sum(type(x) is Job for x in gc.get_objects())

    def footprint(seeds):
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            list(pool.map(request, seeds))
        # A handler holds its job for a moment after the client has its answer, or has left.
        wait_for(lambda: not server.worker.engine.is_busy and live_jobs() <= 8)
        return sum(x.nbytes for x in jax.live_arrays())

    with running(lm) as server:
        early, late = footprint(range(300)), footprint(range(300, 2000))
    assert late <= early


@pytest.mark.slow
def test_the_evaluation_harness_agrees_with_the_model(llama_folder, tmp_path):
    pytest.importorskip("lm_eval")
    lm, choices = models.load(llama_folder), ["mat", "tree and then a dog", "café 12"]
    questions = ["the cat sat on the", "a dog ran under the tree and then " * 6 + "a"]
    rows = (json.dumps({"question": each, "choices": choices, "label": 0}) for each in questions)
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    settings = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    with running(lm) as server:
        model = f"model=tiny,base_url={server.url}{TEXT},tokenizer={llama_folder}"
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions"]
        command += ["--model_args", f"{model},tokenizer_backend=huggingface", "--batch_size", "2"]
        command += ["--tasks", "local", "--include_path", tmp_path]
        command += ["--log_samples", "--output_path", tmp_path]
        subprocess.run(
            command, check=True, env=os.environ | settings | {"OPENAI_API_KEY": "secret"}
        )

    def score(question, choice):
        ids, given = lm.tokenizer.encode(f"{question} {choice}"), len(lm.tokenizer.encode(question))
        logprobs = np.asarray(jax.nn.log_softmax(lm([np.resize(ids, 128).tolist()])))[0]
        return sum(logprobs[place - 1, ids[place]] for place in range(given, len(ids)))

    [samples] = tmp_path.rglob("samples_*.jsonl")
    scored = [
        json.loads(line)["filtered_resps"] for line in samples.read_text("utf-8").splitlines()
    ]
    expected = [[score(question, choice) for choice in choices] for question in questions]
    np.testing.assert_allclose(np.array(scored)[..., 0].astype(float), expected, atol=2e-3)
