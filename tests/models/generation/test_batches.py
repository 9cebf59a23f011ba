"""A prompt gets the same tokens in any batch, and batches take few programs."""

import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.models.families.building_blocks import row_sums
from bitfold.models.generation import programs

from ..checkpoints import random_ids, write_checkpoint
from .test_generation import PROMPTS


@pytest.mark.parametrize(("model", "temperature"), [("lm", 0.9), ("int4", 0)])
def test_a_batch_gives_the_tokens_of_one_at_a_time(model, temperature, request):
    lm = request.getfixturevalue(model)
    options = {"max_tokens": 70, "temperature": temperature, "stop_ids": range(0, 333, 40)}
    alone = [models.generate(lm, p, seed=3 + i, **options) for i, p in enumerate(PROMPTS)]
    assert models.generate_batch(lm, PROMPTS, seed=3, **options) == alone
    assert len({len(completion.ids) for completion in alone}) > 1


@pytest.mark.parametrize("width", [96, 576, 2048])
def test_a_rows_sum_does_not_depend_on_its_batch(width):
    x = np.random.default_rng(0).normal(size=(64, 1, width)).astype(np.float32)
    alone = np.stack([jax.jit(row_sums)(row[None])[0] for row in x])
    np.testing.assert_array_equal(jax.jit(row_sums)(x), alone)
    np.testing.assert_allclose(alone, x.sum(axis=-1, keepdims=True), atol=1e-4)


def test_a_large_batch_of_a_wide_model_gives_the_tokens_of_one_at_a_time(tmp_path):
    wide = write_checkpoint(tmp_path, hidden_size=576, num_hidden_layers=1, intermediate_size=64)
    lm, prompts = models.quantize(wide, "int8"), random_ids(61, 3).tolist()
    options = {"max_tokens": 40, "temperature": 1.5, "stop_ids": ()}
    alone = [models.generate(lm, prompt, seed=i, **options) for i, prompt in enumerate(prompts)]
    assert models.generate_batch(lm, prompts, seed=0, **options) == alone


def test_any_batch_and_any_stop_tokens_take_few_programs(lm, monkeypatch):
    shapes = set()

    def record(config, params, cache, rows, *others):
        shapes.add(tuple(map(np.shape, jax.tree.leaves((cache, rows, others)))))
        return cache, np.full((64, len(rows.token)), 5), None

    monkeypatch.setattr(programs, "decode_steps", record)
    for count in (*range(1, 20), 33, 100):
        batch = models.generate_batch(lm, [[5]] * count, max_tokens=2, stop_ids=range(-count, 0))
        assert len(batch) == count
    assert len(shapes) == 6
