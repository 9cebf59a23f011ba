"""The kinds of RoPE whose angles change with the length of a sequence."""

import jax
import numpy as np
import pytest

from bitfold import models

from ..checkpoints import random_ids, reference_logits, write_checkpoint
from .test_decoders import VARIANTS

LONG = VARIANTS["phi3-partial-longrope"]  # It switches after 64 tokens.


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("phi3"), "phi3", **LONG)


def prompts(*lengths):
    return [random_ids(length, seed=length).tolist() for length in lengths]


def test_the_angles_are_computed_once_for_all_layers(lm):
    text = jax.jit(lambda lm, ids: lm(ids)).lower(lm, random_ids(2, 16)).compile().as_text()
    assert (text.count(" cosine("), text.count(" sine(")) == (1, 1)


def test_longrope_switches_where_transformers_does(phi3):
    lm = models.load(phi3)
    for ids in (random_ids(1, 64), random_ids(1, 65)):
        np.testing.assert_allclose(lm(ids), reference_logits(phi3, ids), atol=3e-4)


def test_under_longrope_each_token_is_the_one_that_its_whole_sequence_predicts(phi3, monkeypatch):
    monkeypatch.setattr("bitfold.models.generation.memory.MAX_CHUNK", 32)
    lm, given = models.load(phi3), prompts(60, 64, 70, 5)
    endings = models.generate_batch(lm, given, max_tokens=9, stop_ids=())
    for prompt, ending in zip(given, endings, strict=True):
        whole = np.resize(prompt + ending.ids, (1, 80))
        short, long = (np.argmax(lm(ids)[0], axis=-1) for ids in (whole[:, :64], whole))
        assert ending.ids == [*short, *long[64:]][len(prompt) - 1 :][:9]


@pytest.mark.slow
def test_a_sample_that_passes_the_switch_does_not_depend_on_its_batch(phi3):
    lm, given = models.quantize(phi3, "int8"), prompts(58, 62)
    options = {"max_tokens": 12, "stop_ids": (), "temperature": 1.0}
    alone = [models.generate(lm, each, seed=i, **options) for i, each in enumerate(given)]
    assert models.generate_batch(lm, given, seed=0, **options) == alone


def test_dynamic_rope_generates_as_transformers_does(tmp_path, monkeypatch):
    import torch
    import transformers

    def continued(prompt):  # A new model each time, since one remembers its longest sequence.
        original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        ids = original.generate(torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None)
        return ids[0, len(prompt) :].tolist()

    monkeypatch.setattr("bitfold.models.generation.memory.MAX_CHUNK", 32)
    lm = models.load(write_checkpoint(tmp_path, **VARIANTS["llama-dynamic-stretched"]))
    endings = models.generate_batch(lm, given := prompts(18, 70), max_tokens=12, stop_ids=())
    assert [ending.ids for ending in endings] == list(map(continued, given))
    with pytest.raises(ValueError, match="context holds 96"):
        lm(random_ids(1, 97))
