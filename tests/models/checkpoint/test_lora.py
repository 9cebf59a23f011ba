"""LoRA adapters, in bitfold's folders and in PEFT's. exchange/test_peft.py has PEFT itself."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import bitfold
from bitfold import models, qat
from bitfold.errors import InputError, UsageError
from bitfold.io.tensors import read_tensors

from ..checkpoints import edit_json, edit_tensors, random_ids

IDS = random_ids(1, 9)
Q = "model.layers.0.self_attn.q_proj"
ROOT = "base_model.model."


def trained(model, where=None, size=0.02, rank=4):
    """Returns factors that change the model."""
    normal = np.random.default_rng(0).normal
    factors = qat.lora_factors(jax.random.key(0), model, rank, where)
    return {
        name: np.float32(normal(0, size, x.shape)) if name.endswith(".b") else np.asarray(x)
        for name, x in factors.items()
    }


def weights(model):
    return {
        name: np.asarray(w.dequantize() if hasattr(w, "dequantize") else w)
        for name, w in model.params.items()
    }


def assert_same_weights(found, expected):
    found, expected = weights(found), weights(expected)
    assert found.keys() == expected.keys()
    for name, w in expected.items():
        np.testing.assert_allclose(found[name], w, atol=1e-6, err_msg=name)


def edit_adapter(folder, edit):
    tensors = safetensors.numpy.load_file(path := folder / "adapter_model.safetensors")
    edit(tensors)
    path.unlink()
    safetensors.numpy.save_file(tensors, path)


@pytest.fixture(scope="module")
def factors(int4):
    return trained(int4)


@pytest.fixture(scope="module")
def adapted(int4, factors):
    return qat.with_lora(int4, factors, 2.0)


@pytest.fixture
def adapter(int4, factors, tmp_path):
    models.save_lora(tmp_path / "adapter", int4, factors, 2.0)
    return tmp_path / "adapter"


def test_an_adapted_model_is_saved_whole_in_a_file_that_older_versions_refuse(
    adapted, int4_folder, tmp_path
):
    models.save(tmp_path, adapted)
    np.testing.assert_array_equal(models.load(tmp_path)(IDS), adapted(IDS))
    for folder, version in (tmp_path, 2), (int4_folder, 1):
        with safetensors.safe_open(folder / "bitfold.safetensors", "np") as file:
            assert json.loads(file.metadata()["bitfold"])["version"] == version


def test_an_adapted_float_model_is_saved_and_then_quantized(lm, adapter, factors, tmp_path):
    assert trained(lm).keys() == factors.keys()
    adapted = models.load_lora(lm, adapter)
    change = 2 * factors[f"{Q}.weight.a"] @ factors[f"{Q}.weight.b"]
    np.testing.assert_allclose(
        adapted.params[f"{Q}.weight"], lm.params[f"{Q}.weight"] + change, atol=1e-6
    )
    models.save(tmp_path / "merged", adapted)
    assert_same_weights(models.load(tmp_path / "merged"), adapted)
    packed = models.quantize(tmp_path / "merged", "int4").params[f"{Q}.weight"]
    np.testing.assert_array_equal(
        packed.codes, bitfold.pack(adapted.params[f"{Q}.weight"], "int4").codes
    )


def test_the_engine_generates_what_the_adapted_models_logits_say(adapted, int4):
    prompt = IDS[0, :6].tolist()
    ids = models.generate(adapted, prompt, max_tokens=3, temperature=0, cache="float32").ids
    sequence = np.array([prompt + list(ids)])
    assert adapted(sequence)[0, 5:-1].argmax(-1).tolist() == list(ids)
    assert abs(adapted(sequence) - int4(sequence)).max() > 0.1


def test_an_adapter_has_pefts_names_and_loads_again(int4, adapted, factors, adapter):
    tensors = safetensors.numpy.load_file(adapter / "adapter_model.safetensors")
    table = "model.embed_tokens"
    for key, expected in {
        f"{Q}.lora_A.weight": factors[f"{Q}.weight.a"].T,
        f"{Q}.lora_B.weight": factors[f"{Q}.weight.b"].T,
        f"{table}.lora_embedding_A": factors[f"{table}.weight.b"],
        "lm_head.lora_A.weight": factors[f"{table}.weight.a"].T,  # The head is tied.
    }.items():
        np.testing.assert_array_equal(tensors[ROOT + key], expected)
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    assert (config["r"], config["lora_alpha"]) == (4, 8)
    loaded = models.load_lora(int4, adapter)
    assert loaded.config.tied
    assert_same_weights(loaded, adapted)


@pytest.mark.parametrize(
    ("settings", "of_q", "of_others"),
    [
        ({"lora_alpha": 2, "use_dora": False, "a_future_flag": False}, 0.5, 0.5),
        ({"use_rslora": True}, 4, 4),
        ({"alpha_pattern": {"proj": 1, r"0\.self_attn.q_proj": 12}}, 3, 2),
        ({"r": 16, "rank_pattern": {r".*_proj": 4, "embed_tokens|lm_head": 4}}, 2, 2),
    ],
)
def test_the_config_sets_each_modules_scale(int4, factors, adapter, settings, of_q, of_others):
    edit_json(adapter / "adapter_config.json", **settings)
    scaled = factors | {f"{Q}.weight.b": factors[f"{Q}.weight.b"] * of_q / of_others}
    assert_same_weights(models.load_lora(int4, adapter), qat.with_lora(int4, scaled, of_others))


def test_an_adapter_of_the_head_alone_unties_it(int4, adapted, adapter, tmp_path):
    edit_adapter(adapter, lambda own: [own.pop(key) for key in list(own) if "embed" in key])
    models.save(tmp_path / "whole", models.load_lora(int4, adapter))
    found, table = weights(models.load(tmp_path / "whole")), int4.config.embedding
    np.testing.assert_array_equal(found[table], weights(int4)[table])
    np.testing.assert_allclose(found["lm_head.weight"], weights(adapted)[table], atol=1e-6)


def test_a_tied_table_under_the_heads_name_has_the_same_adapter(lm, adapter, factors, folder):
    table = lm.config.embedding
    edit_tensors(folder, lambda own: own.update({"lm_head.weight": own.pop(table)}))
    other, expected = models.load(folder), models.load_lora(lm, adapter)
    assert_same_weights(models.load_lora(other, adapter), expected)
    renamed = {name.replace(table, "lm_head.weight"): x for name, x in factors.items()}
    models.save_lora(adapter, other, renamed, 2.0, overwrite=True)
    assert_same_weights(models.load_lora(lm, adapter), expected)


@pytest.mark.parametrize("start", ["model.language_model.", "language_model.model."])
def test_a_multimodal_models_adapter_applies_to_its_text_model(int4, adapted, adapter, start):
    def edit(tensors):
        for key in list(tensors):
            tensors[key.replace(f"{ROOT}model.", ROOT + start)] = tensors.pop(key)
        tensors[f"{ROOT}model.vision_tower.layers.0.mlp.up_proj.lora_A.weight"] = np.ones((4, 8))

    edit_adapter(adapter, edit)
    with pytest.warns(UserWarning, match="does not run.*vision_tower"):
        assert_same_weights(models.load_lora(int4, adapter), adapted)


@pytest.mark.devices
def test_a_sharded_model_takes_an_adapter_and_is_saved_with_it(int4, adapted, adapter, tmp_path):
    sharded = models.load_lora(models.shard(int4, jax.make_mesh((2,), ("model",))), adapter)
    np.testing.assert_allclose(sharded(IDS), adapted(IDS), atol=0.05)
    models.save(tmp_path / "whole", sharded)
    assert_same_weights(models.load(tmp_path / "whole"), adapted)


@pytest.mark.devices
def test_an_adapted_model_is_sharded_though_that_pads_its_weights(adapted):
    sharded = models.shard(adapted, jax.make_mesh((2,), ("model",)))
    table = adapted.config.embedding
    assert sharded.params[table].pitch > adapted.params[table].pitch
    np.testing.assert_allclose(sharded(IDS), adapted(IDS), atol=0.05)


def test_whole_tensors_and_the_chat_template_of_an_adapter_replace_the_models(int4, adapter):
    norm, head = np.full(96, 2, np.float32), np.full((333, 96), 0.5, np.float32)

    def edit(tensors):
        del tensors[f"{ROOT}lm_head.lora_A.weight"], tensors[f"{ROOT}lm_head.lora_B.weight"]
        tensors.update({f"{ROOT}model.norm.weight": norm, f"{ROOT}lm_head.weight": head})

    edit_adapter(adapter, edit)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    loaded = models.load_lora(int4, adapter)
    np.testing.assert_array_equal(loaded.params["model.norm.weight"], norm)
    np.testing.assert_allclose(loaded.params["lm_head.weight"].dequantize(), head.T, rtol=0.01)
    assert loaded.tokenizer.chat_template.endswith("!")


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"alora_invocation_tokens": [5]},
        {"trainable_token_indices": [5]},
        {"a_future_variant": {"on": True}},
        {"lora_alpha": "8"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_cannot_be_honoured_is_refused_by_name(int4, adapter, settings):
    edit_json(adapter / "adapter_config.json", **settings)
    with pytest.raises(InputError, match=next(iter(settings))):
        models.load_lora(int4, adapter)


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{Q}.lora_A.weight", np.ones((4, 64)), "do not fit .*q_proj"),
        (f"{Q}.lora_A.weight", np.ones((2, 96)), "q_proj.* rank 4"),
        (f"{Q}.lora_A.weight", np.full((4, 96), np.nan), "q_proj.* not finite"),
        (f"{Q}.lora_A.weight", np.ones((4, 96), np.int32), "q_proj.* floats"),
        (f"{Q}.lora_A.weight", None, "two factors for .*q_proj"),
        (f"{Q}.lora_magnitude_vector", np.ones(96), "lora_magnitude_vector"),
        ("model.layers.2.mlp.up_proj.lora_A.weight", np.ones((4, 96)), r"layers\.2"),
        ("model.embed_tokens.base_layer.weight", np.ones((335, 96)), r"embed_tokens.*335"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(int4, adapter, key, tensor, message):
    def edit(tensors):
        tensors.pop(ROOT + key) if tensor is None else tensors.update({ROOT + key: tensor})

    edit_adapter(adapter, edit)
    with pytest.raises(InputError, match=message):
        models.load_lora(int4, adapter)


def test_pickles_second_adapters_and_missing_folders_are_refused(int4, adapted, adapter):
    with pytest.raises(UsageError, match="has LoRA factors"):
        models.load_lora(adapted, adapter)
    with pytest.raises(FileNotFoundError, match=r"adapter_config\.json"):
        models.load_lora(int4, adapter / "missing")
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(FileNotFoundError, match=r"adapter_model\.bin"):
        models.load_lora(int4, adapter)


def test_saving_spares_other_files_and_refuses_a_diverged_run(int4, int4_folder, factors, adapter):
    with pytest.raises(FileExistsError, match="overwrite"):
        models.save_lora(adapter, int4, factors)
    own = shutil.copytree(int4_folder, adapter.parent / "model")
    with pytest.raises(FileExistsError, match="holds a model"):
        models.save_lora(own, int4, factors, overwrite=True)
    (template := adapter / "chat_template.jinja").write_text("An earlier adapter's.")
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja"):
        models.save_lora(adapter, int4, factors, overwrite=True)
    template.unlink()
    diverged = factors | {f"{Q}.weight.b": factors[f"{Q}.weight.b"] * np.nan}
    with pytest.raises(InputError, match=r"q_proj.* not finite"):
        models.save_lora(adapter, int4, diverged, overwrite=True)
    with pytest.raises(InputError, match=r"q_proj.* not finite"):
        models.save(own, qat.with_lora(int4, diverged), overwrite=True)
    assert read_tensors(own / "bitfold.safetensors")[0].keys() == int4.params.keys()


@pytest.mark.slow
def test_an_exported_program_has_the_factors(adapted, int4, tmp_path):
    models.export_stablehlo(tmp_path / "program", adapted)
    logits = jax.export.deserialize(bytearray((tmp_path / "program").read_bytes())).call(IDS)
    assert abs(logits - adapted(IDS)).mean() < 0.1 * abs(logits - int4(IDS)).mean()


def share_kept(merged, adapted, base):
    made, meant = (
        weights(m)[f"{Q}.weight"] - weights(base)[f"{Q}.weight"] for m in (merged, adapted)
    )
    return (made * meant).sum() / (meant * meant).sum()


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_a_merge_keeps_a_change_that_is_smaller_than_its_steps(llama_folder, format):
    base = models.quantize(llama_folder, format)
    # It changes a weight by a fifth of an int8 step.
    adapted = qat.with_lora(base, trained(base, lambda path: "q_proj" in path, size=0.002))
    assert share_kept(qat.merge_lora(adapted), adapted, base) == pytest.approx(1, abs=0.08)
    assert_same_weights(qat.merge_lora(adapted, None), adapted)


def test_half_precision_does_not_round_a_change_away():
    floats = {"w": jax.numpy.ones((32, 16), "bfloat16")}
    factors = {"w.a": np.full((32, 1), 1e-2), "w.b": np.full((1, 16), 1e-2)}
    packed = qat.with_lora({"w": bitfold.pack(floats["w"], "int4")}, factors)
    for merged in qat.with_lora(floats, factors), qat.merge_lora(packed, None):
        np.testing.assert_allclose(merged["w"], 1.0001, atol=1e-6)


def test_a_merge_that_would_round_the_fine_tune_away_is_refused(int4):
    adapted = qat.with_lora(int4, trained(int4, lambda path: "q_proj" in path, size=0.01))
    with pytest.raises(InputError, match=r"int4 would round away \d+%"):
        qat.merge_lora(adapted, "int4")


@pytest.mark.filterwarnings("ignore:.*went out in float16")
@pytest.mark.parametrize("export", [models.export_gguf, models.export_compressed_tensors])
def test_an_export_keeps_the_fine_tune(int4, export, tmp_path):
    adapted = qat.with_lora(int4, trained(int4, lambda path: "q_proj" in path, size=0.01))
    with pytest.warns(UserWarning, match="LoRA fine-tune") as warnings:
        export(tmp_path / "out", adapted)
    assert not any("vLLM" in str(each.message) for each in warnings)
    exported = models.load(tmp_path / "out")
    assert share_kept(exported, adapted, int4) == pytest.approx(1, abs=0.05)
    assert exported.params["model.layers.0.mlp.up_proj.weight"].format.grid == "int4"
