import json

import gguf
import numpy as np
import pytest

from bitfold import models

from ...checkpoints import (
    VOCABULARY,
    edit_json,
    edit_tensors,
    sentencepiece_tokenizer,
    write_checkpoint,
)
from ...families.test_decoders import VARIANTS
from .foreign import UP


def read(path):
    reader = gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    types = {tensor.name: tensor.tensor_type.name for tensor in reader.tensors}
    values = {t.name: gguf.quants.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    return fields, types, values


@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("int4", "Q4_0"),
        ("int4/asym", "Q4_1"),
        ("int5", "Q5_0"),
        ("int8", "Q8_0"),
        ("nl4", "IQ4_NL"),
        ("mxfp4", "MXFP4"),
    ],
)
def test_packed_weights_are_exported_without_loss(llama_folder, format, kind, tmp_path):
    lm = models.quantize(llama_folder, format)
    models.export_gguf(tmp_path / "m.gguf", lm)
    fields, types, values = read(tmp_path / "m.gguf")
    np.testing.assert_array_equal(values["blk.1.ffn_up.weight"].T, lm.params[UP].dequantize())
    assert types["blk.1.ffn_up.weight"] == kind
    assert (types["token_embd.weight"], types["output_norm.weight"]) == ("Q8_0", "F32")
    assert "output.weight" not in types
    assert kind in gguf.LlamaFileType(fields["general.file_type"]).name
    assert len(fields["tokenizer.ggml.tokens"]) == VOCABULARY


def test_codes_scales_and_biases_of_queries_and_keys_move_together(tmp_path):
    lm = models.quantize(write_checkpoint(tmp_path / "model", attention_bias=True), "int4")
    models.export_gguf(tmp_path / "m.gguf", lm)
    values = read(tmp_path / "m.gguf")[2]
    for name, heads in (("q", 6), ("k", 2)):
        order = [16 * head + i + half for head in range(heads) for i in range(8) for half in (0, 8)]
        weight, bias = (
            lm.params[f"model.layers.0.self_attn.{name}_proj.{p}"] for p in ("weight", "bias")
        )
        np.testing.assert_array_equal(
            values[f"blk.0.attn_{name}.weight"], np.asarray(weight.dequantize()).T[order]
        )
        np.testing.assert_array_equal(values[f"blk.0.attn_{name}.bias"], np.asarray(bias)[order])


def test_float_gpt2_is_transposed_into_f16(gpt2_folder, tmp_path):
    models.export_gguf(tmp_path / "m.gguf", gpt2_folder)
    _, types, values = read(tmp_path / "m.gguf")
    expected = models.load(gpt2_folder).params["transformer.h.0.attn.c_proj.weight"]
    np.testing.assert_array_equal(values["blk.0.attn_output.weight"].T, expected.astype(np.float16))
    assert (types["blk.0.attn_qkv.weight"], types["blk.0.attn_qkv.bias"]) == ("F16", "F32")


@pytest.mark.parametrize("format", ["int3", "int4/g128", "int5/asym", "nf4"])
def test_a_format_that_gguf_cannot_hold_is_refused_by_tensor(llama_folder, format, tmp_path):
    with pytest.raises(
        ValueError, match=f"layers.0.self_attn.q_proj.weight is {format}.*--target gguf"
    ):
        models.export_gguf(tmp_path / "m.gguf", models.quantize(llama_folder, format))
    assert not any(tmp_path.iterdir())


def test_a_width_that_blocks_do_not_divide_is_refused_by_tensor(tmp_path):
    lm = models.quantize(write_checkpoint(tmp_path, intermediate_size=33), "int4")
    with pytest.raises(ValueError, match=r"layers.0.mlp.down_proj.weight has 33 inputs"):
        models.export_gguf(tmp_path / "m.gguf", lm)


def test_a_weight_too_large_for_f16_is_named_and_leaves_no_file(folder, tmp_path):
    edit_tensors(folder, lambda tensors: np.put(tensors[UP], 0, 1e6))
    with pytest.raises(ValueError, match=f"{UP} is not finite in F16"):
        models.export_gguf(tmp_path / "m.gguf", folder)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config.json", {"hidden_act": "relu"}, "activation relu"),
        ("config.json", VARIANTS["qwen2-yarn"], "yarn"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "pre_tokenizer"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "normalizer Lowercase"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(folder, file, settings, message):
    edit_json(folder / file, **settings)
    with pytest.raises(ValueError, match=message):
        models.export_gguf(folder / "m.gguf", folder)


def test_a_file_is_replaced_only_with_overwrite_and_the_source_never(folder):
    models.export_gguf(path := folder / "m.gguf", folder)
    with pytest.raises(FileExistsError, match="--overwrite"):
        models.export_gguf(path, folder)
    path.write_text("notes")
    models.export_gguf(path, folder, overwrite=True)
    assert path.read_bytes().startswith(b"GGUF")

    (folder / "link").symlink_to(path)
    first, second = (folder / f"m-0000{n}-of-00002.gguf" for n in (1, 2))
    first.touch(), second.touch()
    pairs = [(folder / name, folder) for name in ("", "model.safetensors", "tokenizer.json")]
    for destination, source in [*pairs, (folder / "link", path), (second, first)]:
        for format in ("gguf", "stablehlo", "compressed_tensors", "savedmodel"):
            with pytest.raises(ValueError, match="the model itself"):
                getattr(models, f"export_{format}")(destination, source, overwrite=True)


def export_with_changes(path, model, message):
    """Checks that the export is refused, and that `allow_changes` writes it."""
    with pytest.raises(ValueError, match=f"{message}.*--allow-changes"):
        models.export_gguf(path, model)
    assert not path.exists()
    with pytest.warns(UserWarning, match=message):
        models.export_gguf(path, model, allow_changes=True)
    return path


DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize(
    ("settings", "context"),
    [(DYNAMIC, 2048), ({"model_type": "mistral", "sliding_window": 64}, 64)],
)
def test_a_shorter_context_must_be_allowed(folder, settings, context):
    edit_json(folder / "config.json", ["attention_bias", "mlp_bias"], **settings)
    path = export_with_changes(folder / "m.gguf", folder, f"context is {context}")
    assert read(path)[0]["llama.context_length"] == context


def test_losing_a_stop_token_must_be_allowed(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[1, 5, 6, 7])
    export_with_changes(folder / "m.gguf", folder, r"not also \[7\]")


def test_other_token_ids_must_be_allowed(folder):
    spec = json.loads((folder / "tokenizer.json").read_bytes())
    spec["model"]["vocab"]["zq"] = len(spec["model"]["vocab"])  # No merge makes it.
    spec["model"]["ignore_merges"] = True
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    export_with_changes(folder / "a.gguf", folder, "other ids .* 'zq'")
    (folder / "tokenizer.json").write_text(sentencepiece_tokenizer(), "utf-8")
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    export_with_changes(folder / "b.gguf", folder, "other ids .* 'a<s>a'")


def test_unicode_composition_is_kept(folder):
    edit_json(folder / "tokenizer.json", normalizer={"type": "NFC"})
    models.export_gguf(folder / "m.gguf", folder)
    tokenizer = models.load(folder / "m.gguf").tokenizer
    assert tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")


@pytest.mark.filterwarnings("error::UserWarning")
def test_suppressed_tokens_are_kept(folder):
    edit_json(folder / "generation_config.json", suppress_tokens=[5, 9])
    models.export_gguf(path := folder / "m.gguf", folder)
    assert read(path)[0]["tokenizer.ggml.suppress_tokens"] == [5, 9]
    generation = json.loads(models.load(path).side_files["generation_config.json"])
    assert generation == {"suppress_tokens": [5, 9]}
