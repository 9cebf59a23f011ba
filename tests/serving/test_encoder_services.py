"""Embedding and reranking, in few programs, and beside a language model."""

import json

import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.cli import main
from bitfold.models.inputs.texts import TextPreprocessor
from bitfold.serving import encoder_services

from ..models.checkpoints import edit_json
from ..models.encoder_checkpoints import add_pooling
from .servers import running, watch_the_loop

RERANK = "/v1/rerank"
DOCUMENTS = ["a dog ran", "the cat sat on the mat " * 20, "", "the tree"]


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def decoder_for_embeddings(folder, context):
    add_pooling(folder, pooling_mode="lasttoken")
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": context}))
    edit_json(folder / "config.json", max_position_embeddings=context)
    return models.quantize(folder, "int8")


@pytest.mark.parametrize("kind", ["encoder", pytest.param("decoder", marks=pytest.mark.slow)])
def test_no_request_compiles_after_the_warm_up(
    kind, sentence_folder, folder, compilations, monkeypatch
):
    monkeypatch.setattr(models.checks, "_MAX_ON_HOST", 1)  # As if the vectors were long.
    is_encoder = kind == "encoder"
    model = models.load(sentence_folder) if is_encoder else decoder_for_embeddings(folder, 300)
    rng, most = np.random.default_rng(0), 22 if is_encoder else 280
    requests = [["cat " * words] * count for words in (1, most) for count in (1, 2, 4, 9, 70)]
    requests += [["dog " * words for words in rng.integers(1, most, count)] for count in (3, 50)]
    with running(model) as server:
        server.api.warm_up()
        compilations.clear()
        answers = [server.client.embeddings.create(model="tiny", input=each) for each in requests]
    assert not compilations
    vectors = [each.embedding for each in answers[-1].data]
    np.testing.assert_allclose(vectors, models.embed(model, requests[-1]), atol=1e-5)


@pytest.fixture(scope="module")
def reranker(reranker_folder):
    return models.load(reranker_folder)


@pytest.fixture(scope="module")
def server(reranker, sentence_folder, int4_folder):
    others = {"chat": models.load(int4_folder), "vectors": models.load(sentence_folder)}
    with running({"tiny": reranker} | others) as server:
        yield server


@pytest.mark.filterwarnings("ignore:.*texts were cut")
def test_reranking_gives_the_scores_of_rerank_best_first(server, reranker):
    scores = models.rerank(reranker, "cat", DOCUMENTS).tolist()
    expected = [
        {"index": index, "relevance_score": scores[index]}
        for index in sorted(range(4), key=scores.__getitem__, reverse=True)
    ]
    asked = {"query": "cat", "documents": DOCUMENTS}
    status, answer = server.ask(RERANK, asked)
    assert (status, answer["model"], answer["results"]) == (200, "tiny", expected)
    pairs = [("cat", each) for each in DOCUMENTS]
    assert answer["usage"]["total_tokens"] == reranker.preprocess(pairs).mask.sum()
    assert server.ask("/v2/rerank", asked | {"max_tokens_per_doc": 4096})[1]["results"] == expected
    assert server.ask(RERANK, asked | {"documents": []})[1]["results"] == []

    asked["documents"] = [{"text": each} for each in DOCUMENTS]
    best = server.ask(RERANK, asked | {"top_n": 2, "return_documents": True})[1]["results"]
    assert best == [each | {"document": asked["documents"][each["index"]]} for each in expected[:2]]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"top_n": 0}, "top_n"),
        ({"documents": [{"image": "a.png"}]}, "documents.0.text"),
        ({"documents": ["a"] * 2049}, "at most 2048"),
        ({"documents": ["\ud800"]}, "invalid_request_error"),
        ({"query": "cat " * 400}, "context_length_exceeded"),
        ({"max_tokens_per_doc": 5}, "max_tokens_per_doc"),
        ({"rank_fields": ["title"]}, "rank_fields is not supported"),
        ({"model": "vectors"}, "vectors is not a model for /v1/rerank. Use tiny."),
    ],
)
def test_a_bad_request_to_rerank_gets_its_cause(server, body, words):
    status, answer = server.ask(RERANK, {"query": "cat", "documents": ["dog"]} | body)
    assert status == 400 and words in str(answer)


def test_reranking_leaves_the_event_loop_free(server, monkeypatch):
    steps = [(TextPreprocessor, "encode"), (models.TextEncoder, "__call__")]
    steps += [(encoder_services, "json_response")]
    on_the_loop = watch_the_loop(monkeypatch, steps)
    assert server.ask(RERANK, {"query": "cat", "documents": DOCUMENTS})[0] == 200
    assert on_the_loop == dict.fromkeys(steps, False)


def test_one_server_chats_embeds_and_reranks(server):
    client, messages = server.client, [{"role": "user", "content": "cat"}]
    assert [each.id for each in client.models.list()] == ["tiny", "chat", "vectors"]
    assert client.embeddings.create(model="vectors", input="cat").model == "vectors"
    assert client.chat.completions.create(model="chat", messages=messages, max_tokens=1).choices
    status, answer = server.ask("/v1/embeddings", {"model": "other", "input": "cat"})
    assert status == 404 and "'tiny', 'chat', 'vectors'" in answer["error"]["message"]


def test_language_models_share_the_memory_equally(int4_folder, reranker):
    def contexts(named, memory):
        with running(named, memory=memory) as server:
            return [worker.engine.context for worker in server.api.workers]

    lm = models.load(int4_folder)
    [alone] = contexts({"a": lm}, 2e5)
    assert alone < lm.config.context
    assert contexts({"a": lm, "b": lm, "c": reranker}, 4e5) == [alone, alone]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["MODEL", "MODEL"], "a name of its own"),
        (["MODEL", "other", "--name", "a"], "a name of its own"),
        (["MODEL", "--top-k", "3"], "needs a language model"),
    ],
)
def test_serve_refuses_flags_that_do_not_suit_its_models(reranker_folder, flags, words, capsys):
    assert main(["serve", *(str(reranker_folder) if x == "MODEL" else x for x in flags)]) == 1
    assert words in capsys.readouterr().err
