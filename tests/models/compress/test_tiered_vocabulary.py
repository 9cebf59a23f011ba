"""All that takes a quantized language model takes one whose vocabulary has tiers."""

import jax
import numpy as np
import pytest

import bitfold
from bitfold import models, qat
from bitfold.errors import InputError
from bitfold.formats.tiers import Tiered
from bitfold.ptq import tiering

from ..checkpoints import TEXT, VOCABULARY, random_ids, write_checkpoint

TABLE, IDS = "model.embed_tokens.weight", random_ids(2, 24)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    settings = {"tie_word_embeddings": True, "max_position_embeddings": 64}
    folder = write_checkpoint(tmp_path_factory.mktemp("tied"), **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiering, "_MIN_COLUMNS", VOCABULARY)
        patch.setattr(tiering, "tier_sizes", lambda s: [64, len(s.columns) - 64])
        patch.setattr(tiering, "is_worth_it", lambda *_: True)
        lm = models.quantize(folder, activations="float")
    assert isinstance(lm.params[TABLE], Tiered) and lm.bits_per_weight <= 4.7
    return lm, models.load(folder)


def assert_runs_as_its_floats(lm):
    np.testing.assert_allclose(lm(IDS), bitfold.dequantize(lm)(IDS), atol=2e-3)


def test_it_is_saved_and_generates(pair, tmp_path):
    models.save(tmp_path / "out", pair[0])
    lm = models.load(tmp_path / "out")
    np.testing.assert_array_equal(lm(IDS), pair[0](IDS))
    assert_runs_as_its_floats(lm)
    (first,) = models.generate(lm, IDS[0].tolist(), max_tokens=1, stop_ids=(), cache="float32").ids
    assert first == lm(IDS)[0, -1].argmax()
    table = lm.params[TABLE]
    np.testing.assert_allclose(bitfold.lookup(table, IDS), table.dequantize().T[IDS], atol=1e-5)


@pytest.mark.slow
def test_its_table_takes_lora_factors(pair, tmp_path):
    rng, (depth, columns) = np.random.default_rng(0), pair[0].params[TABLE].shape
    factors = {
        f"{TABLE}.a": rng.normal(size=(depth, 2)),
        f"{TABLE}.b": rng.normal(size=(2, columns)),
    }
    adapted = qat.with_lora(pair[0], jax.tree.map(lambda x: np.float32(x / 9), factors))
    models.save(tmp_path / "out", adapted)
    np.testing.assert_allclose(
        models.load(tmp_path / "out")(IDS), qat.merge_lora(adapted, None)(IDS), atol=2e-3
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*Only scales will be tuned")
def test_it_is_tuned_and_trained_in_the_same_size(pair):
    lm, original = pair
    tuned = models.tune(lm, original, steps=30)
    before, after = (models.evaluate(x, TEXT, original, context=64).kl for x in (lm, tuned))
    assert after < before and tuned.weight_bytes == lm.weight_bytes
    assert_runs_as_its_floats(tuned)
    trained = bitfold.quantize(bitfold.trainable(lm, None, IDS))
    assert bitfold.report(trained).weight_bytes == lm.weight_bytes
    np.testing.assert_allclose(trained(IDS), lm(IDS), atol=0.05)


@pytest.mark.slow
def test_it_is_diagnosed_and_exported(pair, tmp_path):
    lm, original = pair
    assert len(bitfold.compare(lm, original, IDS, causes=2).causes) == 2
    models.export_stablehlo(tmp_path / "program", lm)
    with pytest.raises(InputError, match="rotated"):
        models.export_gguf(tmp_path / "model.gguf", lm)
