"""The few programs that /v1/embeddings runs."""

import json

import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.models.encoders.fixed_shapes import FixedShapes
from bitfold.models.encoders.tasks import as_embedder
from bitfold.serving.vector_service import VectorService

from ..models.checkpoints import edit_json
from ..models.encoder_checkpoints import add_pooling
from .servers import running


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


def test_a_long_context_takes_few_programs_and_little_padding(folder, monkeypatch):
    model, shapes = decoder_for_embeddings(folder, 32_768), []
    assert len(VectorService(model, 1).warm_ups()) == 15

    def first_ids(_, ids, *others):
        shapes.append(ids.shape)
        return ids[:, 0]

    def used(*lengths):
        shapes.clear()
        rows = [np.full((length, 2), index) for index, length in enumerate(lengths)]
        assert embed(rows).tolist() == [*range(len(rows))] and {*shapes} <= {*embed.shapes}
        return shapes

    embed = FixedShapes(as_embedder(model))
    monkeypatch.setattr(models.TextEncoder, "__call__", first_ids)
    assert used(5) == [(1, 16)]
    assert used(32_768, 3, 600) == [(1, 32_768), (1, 1024), (1, 16)]
    assert used(*[9, 30, 60] * 16) == [(4, 64)] * 4 + [(8, 32)] * 2 + [(16, 16)]
