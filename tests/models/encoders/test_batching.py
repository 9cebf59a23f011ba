"""The shapes in which texts run."""

import dataclasses
import math

import numpy as np
import pytest

from bitfold import models
from bitfold.models.encoders import batching


@pytest.fixture
def used(sentence_folder, monkeypatch):
    """Returns a function from the lengths of texts to the shapes of their batches."""
    model, shapes = models.load(sentence_folder), []
    vars(model)["preprocess"] = dataclasses.replace(model.preprocess, max_tokens=32_768)

    def first_ids(_, ids, *others):
        shapes.append(ids.shape)
        return ids[:, 0]

    def used(*lengths):
        shapes.clear()
        rows = [np.full((length, 2), index) for index, length in enumerate(lengths)]
        assert batching.run_batches(model, rows).tolist() == [*range(len(rows))]
        compiled = batching.batch_shapes(model.preprocess)
        assert {*shapes} <= {*compiled} and len(compiled) <= 26
        return shapes

    monkeypatch.setattr(models.TextEncoder, "__call__", first_ids)
    monkeypatch.setattr(batching.cpu, "threads", lambda: 2)
    return used


def test_a_long_text_runs_alone_and_a_few_short_ones_in_one_small_batch(used):
    assert used(5) == [(1, 16)]
    assert used(5, 9, 3) == [(8, 16)]
    assert used(32_768, 3, 600) == [(1, 32_768), (1, 768), (1, 16)]
    assert used(8160, *[3] * 31) == [(1, 8192), (32, 16)]


@pytest.mark.parametrize("typical", [20, 70, 300])
def test_padding_is_under_a_quarter_and_only_a_lone_text_exceeds_the_budget(used, typical):
    lengths = np.random.default_rng(0).lognormal(np.log(typical), 0.5, 200).astype(int)
    shapes = used(*lengths)
    assert lengths.sum() > 0.75 * sum(map(math.prod, shapes))
    assert all(texts == 1 or texts * tokens <= 512 for texts, tokens in shapes)
