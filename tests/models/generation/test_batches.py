"""A prompt gets the same tokens in any batch, and batches take few programs."""

import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.models.generation import programs
from bitfold.ops.sampling import Picked

from ..checkpoints import random_ids, write_checkpoint
from ..families.test_decoders import VARIANTS
from .test_generation import PROMPTS


@pytest.mark.parametrize(("model", "temperature"), [("lm", 0.9), ("int4", 0)])
def test_a_batch_gives_the_tokens_of_one_at_a_time(model, temperature, request):
    lm = request.getfixturevalue(model)
    options = {"max_tokens": 70, "temperature": temperature, "stop_ids": range(0, 333, 40)}
    alone = [models.generate(lm, p, seed=3 + i, **options) for i, p in enumerate(PROMPTS)]
    assert models.generate_batch(lm, PROMPTS, seed=3, **options) == alone
    assert len({len(completion.ids) for completion in alone}) > 1


@pytest.mark.parametrize(
    "variant",
    [
        "gemma3_text",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("gemma4_text-sharing", "gpt2", "gpt_oss", "granitemoe")
        ),
    ],
)
def test_a_quantized_models_logprobs_are_the_same_to_the_bit_in_a_batch(variant, tmp_path):
    write_checkpoint(tmp_path, variant.partition("-")[0], **VARIANTS.get(variant, {}))
    lm, options = models.quantize(tmp_path, "int4"), {"max_tokens": 12, "logprobs": 0}
    prompts = [random_ids(length, seed=length).tolist() for length in (4, 9, 14)]
    alone = [models.generate(lm, prompt, **options) for prompt in prompts]
    assert models.generate_batch(lm, prompts, **options) == alone


def test_a_large_batch_of_a_wide_model_gives_the_tokens_of_one_at_a_time(tmp_path):
    wide = write_checkpoint(tmp_path, hidden_size=576, num_hidden_layers=1, intermediate_size=64)
    lm, prompts = models.quantize(wide, "int8"), random_ids(61, 3).tolist()
    options = {"max_tokens": 40, "temperature": 1.5, "stop_ids": ()}
    alone = [models.generate(lm, prompt, seed=i, **options) for i, prompt in enumerate(prompts)]
    assert models.generate_batch(lm, prompts, seed=0, **options) == alone


def test_any_batch_and_any_stop_tokens_take_few_programs(lm, monkeypatch):
    shapes = set()

    def record(config, params, memory, batch, outputs, rules):
        shapes.add(tuple(map(np.shape, jax.tree.leaves((memory, batch, outputs, rules)))))
        return memory, Picked(np.full(outputs.rows.draws.shape, 5), None, None)

    monkeypatch.setattr(programs, "step", record)
    for count in (*range(1, 20), 33, 100):
        batch = models.generate_batch(lm, [[5]] * count, max_tokens=2, stop_ids=range(-count, 0))
        assert len(batch) == count
    assert len(shapes) == 6 + 1  # The last few of many prompts get a smaller batch.
