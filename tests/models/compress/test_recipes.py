import json

import numpy as np
import pytest

from bitfold import Budget, models
from bitfold.models.inputs.samples import spread
from bitfold.ptq import pipeline

from ..checkpoints import (
    TEXT,
    edit_json,
    edit_tensors,
    random_ids,
    reference_logits,
    write_checkpoint,
)


def divergence(lm, original):
    return models.evaluate(lm, TEXT, original, chunks=4, context=256).kl


@pytest.mark.slow
def test_gptq_on_the_models_own_text_beats_rounding_and_exports(lm, int4, llama_folder, tmp_path):
    calibrated = models.quantize(llama_folder, "int4", method="gptq")
    assert divergence(calibrated, lm) < divergence(int4, lm)
    models.export_gguf(tmp_path / "model.gguf", calibrated)
    models.save(tmp_path / "out", calibrated)
    assert models.load(tmp_path / "out").errors == calibrated.errors != ()


@pytest.mark.slow
def test_a_budget_is_kept_when_the_statistics_are_too_large_to_hold(
    lm, int4, llama_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(pipeline, "_MOST_HELD_BYTES", 0)
    (tmp_path / "text").write_text(TEXT * 4, "utf-8")
    steps = []
    budgeted = models.quantize(
        llama_folder,
        Budget(4.7),
        calibration=tmp_path / "text",
        progress=lambda *s: steps.append(s),
    )
    assert budgeted.bits_per_weight <= 4.7 < int4.bits_per_weight
    assert divergence(budgeted, lm) < divergence(int4, lm)
    assert steps == [(done + 1, len(steps)) for done in range(len(steps))]


def test_a_long_file_is_sampled_evenly():
    found = spread(iter(range(100_000)), 10)
    np.testing.assert_allclose(found, np.arange(5_000, 100_000, 10_000), atol=2_500)


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_encoder_is_calibrated_on_invented_inputs(sentence_folder):
    encoder = models.load(sentence_folder)
    batch = next(encoder.calibration_batches())
    plain, calibrated = (
        np.linalg.norm(models.quantize(sentence_folder, "int4", method=m)(*batch) - encoder(*batch))
        for m in ("rtn", "gptq")
    )
    assert calibrated < 0.9 * plain


def test_too_few_texts_for_an_encoder_are_counted_aloud(sentence_folder, tmp_path):
    (tmp_path / "texts").write_text("the cat sat\n\nthe dog ran\n")
    with pytest.warns(UserWarning, match="only 10 rows"):
        models.quantize(sentence_folder, "int4", calibration=tmp_path / "texts")


def test_a_tensor_that_the_config_has_no_place_for_is_named(folder):
    bias = "model.layers.0.self_attn.q_proj.bias"
    edit_tensors(folder, lambda tensors: tensors.update({bias: np.ones(96, np.float32)}))
    with pytest.raises(ValueError, match=bias):
        models.quantize(folder, "int4")


def test_mistral_slides_only_in_the_layers_that_say_so(tmp_path):
    folder = write_checkpoint(tmp_path, "mistral", sliding_window=4)
    edit_json(folder / "config.json", layer_types=["full_attention", "sliding_attention"])
    ids = random_ids(1, 12)
    np.testing.assert_allclose(models.load(folder)(ids), reference_logits(folder, ids), atol=1e-3)


def test_a_token_declared_only_in_the_tokenizers_config_is_read(folder):
    size = len(json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"])
    declared = {str(size): {"content": "<|eot|>", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=declared)
    assert models.load(folder).tokenizer.encode("<|eot|>") == [size]
