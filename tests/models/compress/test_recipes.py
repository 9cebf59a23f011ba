import json

import jax
import numpy as np
import pytest

import bitfold
from bitfold import Budget, models
from bitfold.models.compress.layerwise import layerwise_statistics
from bitfold.models.inputs.samples import spread
from bitfold.ptq import pipeline
from bitfold.ptq.progress import StepCounter
from bitfold.transform.planning import Plan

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


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_default_recipe_is_smaller_and_closer_than_plain_int4(lm, int4, llama_folder, tmp_path):
    models.save(tmp_path / "out", models.quantize(llama_folder))
    default = models.load(tmp_path / "out")
    assert default.bits_per_weight <= 4.7 < int4.bits_per_weight
    assert divergence(default, lm) < divergence(int4, lm)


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
    monkeypatch.setattr(pipeline, "_MAX_HELD_BYTES", 0)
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


def test_a_format_function_and_activations_give_what_they_give_on_the_loaded_model(
    lm, llama_folder
):
    def choose(path, weight):
        return None if "k_proj" in path else "nl4" if ".mlp." in path else "int5/g64"

    mapped = models.quantize(llama_folder, choose, activations="int8/row")
    loaded = bitfold.quantize(lm, choose, *lm.example, activations="int8/row")
    jax.tree.map(np.testing.assert_array_equal, mapped.params, loaded.model.params)
    assert bitfold.report(mapped) == bitfold.report(loaded)


def test_weights_that_a_function_leaves_in_float_are_calibrated_around(llama_folder, tmp_path):
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    lm = models.quantize(
        llama_folder, lambda path, _: "int4" if "1.mlp" in path else None, calibration=text
    )
    assert [".layers.1.mlp." in path for path in bitfold.report(lm).errors] == [True] * 3
    assert lm.params[lm.config.embedding].dtype == np.float32


@pytest.mark.parametrize("source", ["gpt2_folder", "sentence_folder", "resnet_folder"])
def test_a_checkpoints_model_has_a_report_that_saving_keeps(source, request, tmp_path):
    folder = request.getfixturevalue(source)
    model = models.quantize(folder, "int4")
    report = bitfold.report(model)
    assert [row.path for row in report.weights] == list(model.params)
    assert (report.weight_bytes, report.errors) == (model.weight_bytes, dict(model.errors))
    assert all(row.uses if row.format else row.note for row in report.weights)

    models.save(tmp_path / "folder", model)
    assert bitfold.report(models.load(tmp_path / "folder")) == report
    original = models.load(folder)
    assert not any(row.format for row in bitfold.report(original).weights)
    bitfold.save(tmp_path / "file", model)
    loaded = bitfold.load(tmp_path / "file", like=original)
    np.testing.assert_array_equal(loaded(*model.example), model(*model.example))


def test_each_quantize_points_to_the_other(lm, llama_folder):
    with pytest.raises(TypeError, match=r"use bitfold\.quantize"):
        models.quantize(lm, "int4")
    with pytest.raises(TypeError, match=r"use bitfold\.models\.quantize"):
        bitfold.quantize(llama_folder, "int4")
    with pytest.raises(ValueError, match="need a step"):
        models.quantize(llama_folder, "int4", activations="int4")


def test_lookup_reads_a_models_embedding_table(lm, int4):
    ids, packed = random_ids(2, 3), int4.params[lm.config.embedding]
    expected = packed.dequantize().T[ids]
    np.testing.assert_array_equal(bitfold.lookup(packed, ids), expected)
    np.testing.assert_array_equal(jax.jit(bitfold.lookup)(packed, ids), expected)
    table = lm.params[lm.config.embedding]
    np.testing.assert_array_equal(bitfold.lookup(table, ids, vocabulary_axis=1), table.T[ids])


def test_a_note_lasts_only_while_it_is_true(llama_folder):
    with pytest.warns(UserWarning, match="No weight was quantized") as caught:
        model = models.quantize(llama_folder, lambda name, w: None)
    assert caught[0].filename == __file__
    assert all(row.note for row in bitfold.report(model).weights if len(row.shape) == 2)
    packed = bitfold.quantize(model, "int8", *model.example).model
    assert not any(row.note for row in bitfold.report(packed).weights if row.format)


def test_calibration_holds_the_stand_ins_of_one_layer_at_a_time(tmp_path):
    lm = models.load(write_checkpoint(tmp_path, num_hidden_layers=5))
    plan, before = Plan(lm, None, lm.example, {}), {id(array) for array in jax.live_arrays()}
    with layerwise_statistics(plan, lm.config, random_ids(2, 16), StepCounter()) as source:
        for _ in source.sweep(list(plan.targets)):
            new = [array for array in jax.live_arrays() if id(array) not in before]
            assert sum(array.dtype == np.uint32 and array.ndim == 3 for array in new) <= 7 + 2
