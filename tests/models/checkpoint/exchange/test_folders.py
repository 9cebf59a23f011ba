import json
import warnings

import numpy as np
import pytest
import safetensors.numpy

import bitfold
from bitfold import models

from ...checkpoints import edit_tensors, random_ids, reference_logits, write_checkpoint
from .foreign import UP, edit_section, quantize_folder, words

IDS = random_ids(1, 37)
WIDENED = "embed_tokens.weight.* went out in float16"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("method", "options", "format"),
    [
        ("gptq", {"symmetric": True}, "int4"),
        ("gptq", {"bits": 2, "group": -1}, "int2/row/asym"),
        ("gptq", {"bits": 3, "group": 64}, "int3/g64/asym"),
        ("gptq", {"bits": 8, "checkpoint_format": "gptq_v2"}, "int8/asym"),
        ("awq", {"version": "GEMM"}, "int4/asym"),
    ],
)
def test_gptq_and_awq_weights_are_read_exactly(folder, method, options, format):
    expected = quantize_folder(folder, method, **options)
    params = models.load(folder).params
    assert str(params[UP].format) == format
    for name, values in expected.items():
        np.testing.assert_array_equal(params[name].dequantize(), values)


def test_a_zero_point_that_the_first_gptq_format_wraps_is_refused(folder):
    quantize_folder(folder, "gptq")
    edit_tensors(folder, lambda t: np.put(t[UP.replace("weight", "qzeros")], 0, -1))
    with pytest.raises(ValueError, match=f"{UP} .* zero point of 0.*gptq_v2"):
        models.load(folder)


def test_scattered_groups_become_int8_and_say_so(folder):
    expected = quantize_folder(folder, "gptq", shuffled=True, desc_act=True)[UP]
    with pytest.warns(UserWarning, match="14 matrices converted to int8, since act-order"):
        w = models.load(folder).params[UP]
    np.testing.assert_allclose(w.dequantize(), expected, atol=abs(expected).max() / 200)


def test_an_imported_folder_is_saved_as_our_own_and_not_quantized_again(folder, tmp_path):
    quantize_folder(folder, "awq")
    models.save(tmp_path / "out", lm := models.load(folder))
    np.testing.assert_array_equal(models.load(tmp_path / "out")(IDS), lm(IDS))
    with pytest.raises(ValueError, match="quantized already"):
        models.quantize(folder, "int4")
    with pytest.raises(
        ValueError, match=r"q_proj.weight has scales whose offsets Q4_1 would round"
    ):
        models.export_gguf(tmp_path / "m.gguf", lm)


GROUP = {"weights": {"num_bits": 4}}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "pack-quantized", "bits": None}
COMPRESSED |= {"group_size": None, "config_groups": {"a": GROUP}}


def test_the_keys_that_the_writers_add_are_known_and_both_copies_count(folder):
    import transformers

    quantize_folder(folder, "gptq", checkpoint_format="gptq")
    config = transformers.GPTQConfig(4, group_size=32, dataset="c4", meta={"quantizer": ["a"]})
    own = {"method": "gptq", "pack_dtype": "int32", "rotation": None}
    own |= {
        "act_bits": 16,
        "act_sym": True,
        "v2": False,
        "dynamic": {"-:a": False, "b": {"bits": 4}},
    }
    edit_section(folder, **config.to_dict() | own)
    assert models.load(folder).params[UP].format.bits == 4
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "rotation": "random"}))
    with pytest.raises(ValueError, match="rotation"):
        models.load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes', which is not supported"),
        ({"checkpoint_format": "marlin"}, "'marlin', which is not supported"),
        ({"bits": 5}, "bits = 5"),
        ({"bits": 8}, "cannot be read.*calls for a qzeros"),
        ({"group_size": 0}, "group_size = 0"),
        ({"rotation": "hadamard"}, "has rotation, which is not supported"),
        ({"act_bits": 8}, "act_bits"),
        ({"pack_dtype": "int16"}, "pack_dtype"),
        ({"dynamic": {"+:.*up_proj": {"bits": 8}}}, "dynamic in the quantization_config has bits"),
        ({"quant_method": "awq", "format": "gemv"}, "'gemv', which is not supported"),
        ({"quant_method": "awq", "smoothing": 0.5}, "smoothing"),
        (COMPRESSED | {"permutation": [1]}, "has permutation"),
        (
            COMPRESSED | {"config_groups": {"a": GROUP | {"output_activations": {"a": 1}}}},
            "output_",
        ),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"offset": 1}}}}, "offset"),
        ({"quant_method": "awq", "version": "gemv"}, "'gemv', which is not supported"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "'marlin-24'"),
    ],
)
def test_a_scheme_that_cannot_be_followed_is_refused(folder, changes, message):
    quantize_folder(folder, "gptq")
    edit_section(folder, **changes)
    with pytest.raises(ValueError, match=message):
        models.load(folder)


def test_scales_that_float16_would_lose_are_refused(folder):
    quantize_folder(folder, "gptq")
    name = UP.replace("weight", "scales")
    edit_tensors(folder, lambda t: t.update({name: t[name].astype(np.float32) * 1e-6}))
    with pytest.raises(ValueError, match="too small for float16"):
        models.load(folder)


def test_a_group_index_out_of_range_is_refused(folder):
    quantize_folder(folder, "gptq")
    edit_tensors(folder, lambda t: np.put(t[UP.replace("weight", "g_idx")], 3, 2**30))
    with pytest.raises(ValueError, match=f"{UP} cannot be read. Its g_idx"):
        models.load(folder)


def mixed(lm):
    def recipe(path, weight):
        kinds = {"self_attn.o": "int8/row", "self_attn": "int3/asym", "down": None, "mlp": "int4"}
        return next((format for part, format in kinds.items() if part in path), "int8")

    return bitfold.quantize(lm, recipe, *lm.example, activations="float")


@pytest.mark.slow
def test_compressed_tensors_has_the_published_layout_and_comes_back(lm, tmp_path):
    packed = mixed(lm).model
    with pytest.warns(UserWarning, match=WIDENED):
        models.export_compressed_tensors(tmp_path / "out", packed)
    name = "model.layers.0.self_attn.k_proj.weight"
    stored = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    codes, scales, zeros = map(np.asarray, packed.params[name].unpack())
    np.testing.assert_array_equal(stored[f"{name}_packed"], words(codes, 3))
    np.testing.assert_array_equal(stored[f"{name}_zero_point"], words(zeros.T, 3).T)
    np.testing.assert_array_equal(stored[f"{name}_scale"], scales)

    again = models.load(tmp_path / "out")
    for name, w in packed.params.items():
        if isinstance(w, bitfold.QArray) and "layers" in name:
            np.testing.assert_array_equal(again.params[name].dequantize(), w.dequantize())
    assert again.tokenizer.chat_template == lm.tokenizer.chat_template
    with pytest.raises(FileExistsError, match="not empty"):
        models.export_compressed_tensors(tmp_path / "out", packed)


def test_a_layer_takes_the_group_size_that_divides_it(int4, tmp_path):
    with pytest.warns(UserWarning, match=WIDENED):
        models.export_compressed_tensors(tmp_path / "out", int4)
    # 96 inputs make three groups of 32, and would make three of 40.
    groups = {str(n): {"weights": {"num_bits": 4, "group_size": n}} for n in (40, 32)}
    edit_section(tmp_path / "out", config_groups=groups, quantization_status="frozen")
    again = models.load(tmp_path / "out")
    np.testing.assert_array_equal(again.params[UP].dequantize(), int4.params[UP].dequantize())


def test_overwrite_replaces_an_earlier_export_and_nothing_else(int4, folder, tmp_path):
    with pytest.warns(match=WIDENED):
        models.export_compressed_tensors(out := tmp_path / "out", int4)
    with pytest.raises(FileExistsError, match="not empty"):
        models.export_compressed_tensors(out, int4)
    (out / "notes").write_text("mine")
    (out / "chat_template.jinja").write_text("of the earlier model")
    with pytest.warns(match=WIDENED):
        models.export_compressed_tensors(out, int4, overwrite=True)
    assert (out / "notes").exists() and not (out / "chat_template.jinja").exists()
    assert (out / "model.safetensors").stat().st_mode == (out / "notes").stat().st_mode
    with pytest.raises(FileExistsError, match="another model's files"):
        models.export_compressed_tensors(folder, int4, overwrite=True)


def test_byte_order_marks_are_not_exported(folder, tmp_path):
    text = (folder / "tokenizer.json").read_text("utf-8")
    (folder / "tokenizer.json").write_text(text, "utf-8-sig")
    with pytest.warns(UserWarning, match=WIDENED):
        models.export_compressed_tensors(tmp_path / "out", models.quantize(folder, "int4"))
    assert (tmp_path / "out/tokenizer.json").read_text("utf-8") == text


@pytest.mark.parametrize(
    ("format", "message"),
    [
        ("nl4", "q_proj.weight is nl4.*--target compressed-tensors"),
        ("int4/rotated", "q_proj.weight is int4/rotated"),
        ("int4/g128", "q_proj.weight has 96 inputs.*--to int4/g32"),
    ],
)
def test_what_compressed_tensors_cannot_hold_is_refused(llama_folder, format, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.export_compressed_tensors(tmp_path / "out", models.quantize(llama_folder, format))
    assert not any(tmp_path.iterdir())
    with pytest.raises(ValueError, match=message):  # Before the calibration text is even read.
        models.quantize(llama_folder, format, calibration="absent", target="compressed-tensors")


def test_gpt2_and_float_models_are_not_written_as_compressed_tensors(gpt2_folder, lm, tmp_path):
    for model, message in (gpt2_folder, "Conv1D"), (lm, "no quantized layers"):
        with pytest.raises(ValueError, match=message):
            models.export_compressed_tensors(tmp_path / "out", model)


def test_matrices_that_vllm_joins_are_named_if_they_differ(lm, tmp_path):
    packed = bitfold.quantize(lm, lambda path, _: "int4" if "k_proj" in path else None, IDS)
    with (
        pytest.warns(match="11 more went out in float16"),
        pytest.warns(match="k_proj.* vLLM does not"),
    ):
        models.export_compressed_tensors(tmp_path / "out", packed)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("format", ["int4", "int2/row/asym", "int7", None])
def test_transformers_gives_our_logits(family, format, tmp_path):
    folder = write_checkpoint(
        tmp_path / "m", family, "bfloat16", tie_word_embeddings=family == "qwen2"
    )
    if format is None:
        packed = mixed(models.load(folder))
    else:
        packed = models.quantize(folder, bitfold.Format.parse(format, "float"))
    with pytest.warns(UserWarning, match=WIDENED):
        models.export_compressed_tensors(tmp_path / "out", packed)
    np.testing.assert_allclose(reference_logits(tmp_path / "out", IDS), packed(IDS), atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"]
)
def test_what_compressed_tensors_writes_is_read(preset, tmp_path):
    import torch
    import transformers
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q

    folder = write_checkpoint(
        tmp_path, hidden_size=128, intermediate_size=256, num_attention_heads=4
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = q.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    q.apply_quantization_config(model, config)
    expected = {}
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            args, w = scheme.weights, layer.weight.data
            groups = w.reshape(*(*layer.weight_scale.shape, 1)[:2], -1)
            low, high = (
                f(groups, -1).reshape(layer.weight_scale.shape) for f in (torch.amin, torch.amax)
            )
            overall = getattr(layer, "weight_global_scale", None)
            if overall is not None:
                overall.data = q.utils.generate_gparam(w.min(), w.max())
            scale, zero = q.utils.calculate_qparams(low, high, args, overall)
            layer.weight_scale.data, layer.weight_zero_point.data = scale, zero
            values = q.fake_quantize(w, scale, zero, args, global_scale=overall)
            expected[f"{name}.weight"] = values.detach().numpy().T
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert "quantization_config" in json.loads((folder / "config.json").read_text())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*scales rounded to float16")
        params = models.load(folder).params
    for name, values in expected.items():
        np.testing.assert_allclose(params[name].dequantize(), values, rtol=1e-3, atol=1e-6)
