import dataclasses
import functools
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import bitfold
from bitfold import models
from bitfold.io.mapped import MappedFiles
from bitfold.io.tensors import read_tensors, write_tensors

from ..checkpoints import edit_json, edit_tensors, random_ids, reference_logits, write_checkpoint

IDS = random_ids(1, 37)
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def shard(folder):
    """Splits the weights in two, and leaves a stray file of other weights beside them."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: w for name, w in tensors.items() if files[name] == file}
        safetensors.numpy.save_file(part, folder / file)
    safetensors.numpy.save_file({UP: 0 * tensors[UP]}, folder / "consolidated.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize("stored", [[TABLE], [HEAD], [TABLE, HEAD]])
def test_a_tied_table_is_held_and_stored_once(folder, lm, int4, stored, tmp_path):
    edit_tensors(folder, lambda t: t.update(dict.fromkeys(stored, t.pop(TABLE))))
    np.testing.assert_array_equal(models.load(folder)(IDS), lm(IDS))
    models.save(tmp_path / "out", models.quantize(folder, "int4"))
    again = models.load(tmp_path / "out")
    assert len({TABLE, HEAD} & set(again.params)) == 1
    np.testing.assert_array_equal(again(IDS), int4(IDS))


def test_tied_tables_that_differ_stay_apart_as_in_transformers(folder, tmp_path):
    edit_tensors(folder, lambda t: t.update({HEAD: t[TABLE][::-1].copy()}))
    np.testing.assert_allclose(models.load(folder)(IDS), reference_logits(folder, IDS), atol=3e-4)
    models.save(tmp_path / "out", models.quantize(folder, "int4"))
    assert {TABLE, HEAD} <= set(models.load(tmp_path / "out").params)


def test_shards_give_the_logits_of_one_file(folder, lm):
    shard(folder)
    np.testing.assert_array_equal(models.load(folder)(IDS), lm(IDS))


def test_a_missing_shard_is_named(folder):
    shard(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model-00002-of-00002"):
        models.load(folder)


@pytest.mark.parametrize("path", ["../other.safetensors", "/other.safetensors", "a/../../b"])
def test_an_index_cannot_point_outside_its_folder(folder, path):
    shard(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={UP: path})
    with pytest.raises(ValueError, match="same folder"):
        models.load(folder)


def test_gpt2_loads_without_a_prefix_and_with_its_mask_buffers(gpt2_folder, tmp_path):
    def as_first_released(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = np.tri(80, dtype=bool)[None, None]

    copy = shutil.copytree(gpt2_folder, tmp_path / "copy")
    edit_tensors(copy, as_first_released)
    np.testing.assert_array_equal(models.load(copy)(IDS), models.load(gpt2_folder)(IDS))


def test_json_files_may_have_a_byte_order_mark_and_windows_line_ends(folder, lm):
    for file in folder.glob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert models.generate(models.load(folder), "cat") == models.generate(lm, "cat")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"model_type": "xlnet"}, "'xlnet', which is not supported"),
        ({"rope_parameters": {"rope_type": "axial"}}, "'axial', which is not supported"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}}, "long_factor"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq', which is not supported"),
        ({"head_dim": 2**40}, "at most 4096"),
        ({"hidden_size": "96"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \(160, 96\)"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(folder, settings, message):
    edit_json(folder / "config.json", **settings)
    with pytest.raises(ValueError, match=message):
        models.load(folder)


@pytest.mark.parametrize("read", [models.load, models.quantize])
@pytest.mark.parametrize("name", [UP, TABLE, "model.norm.weight"])
def test_a_weight_that_is_not_finite_is_named(folder, read, name):
    edit_tensors(folder, lambda tensors: np.put(tensors[name], -1, np.nan))
    with pytest.raises(ValueError, match=f"{name}.*not finite"):
        read(folder)


def test_an_integer_weight_is_named(folder):
    edit_tensors(folder, lambda tensors: tensors.update({UP: tensors[UP].astype(np.int8)}))
    with pytest.raises(ValueError, match=f"{UP} is stored as I8"):
        models.load(folder)


def test_a_quantized_folder_stands_alone(folder, tmp_path):
    packed = models.quantize(folder, "int4")
    shutil.rmtree(folder)
    models.save(tmp_path / "out", packed)
    again = models.load(tmp_path / "out")
    np.testing.assert_array_equal(again(IDS), packed(IDS))
    assert models.generate(again, "cat", max_tokens=8) == models.generate(
        packed, "cat", max_tokens=8
    )


def test_matrices_take_the_format_and_the_table_int8(int4):
    formats = {name: str(w.format) for name, w in int4.params.items() if w.ndim == 2}
    assert formats.pop(TABLE) == "int8"
    assert list(formats.values()) == ["int4"] * 14


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_a_quantized_model_computes_its_dequantized_weights(family, tmp_path):
    write_checkpoint(tmp_path, family, dtype="bfloat16")
    packed = models.quantize(tmp_path, bitfold.Format("int4", activations="float"))
    plain = jax.tree.map(
        lambda w: w.dequantize(np.float32) if isinstance(w, bitfold.QArray) else w,
        packed,
        is_leaf=lambda w: isinstance(w, bitfold.QArray),
    )
    np.testing.assert_allclose(packed(IDS), plain(IDS), atol=3e-4)


def test_gpt2_groups_run_along_the_inputs(gpt2_folder, tmp_path):
    name = "transformer.h.0.attn.c_proj.weight"
    loud = shutil.copytree(gpt2_folder, tmp_path / "loud")
    edit_tensors(loud, lambda t: np.multiply.at(t[name], (slice(None), 5), 1000))
    before, after = (
        np.delete(models.quantize(folder, "int4").params[name].dequantize(), 5, axis=1)
        for folder in (gpt2_folder, loud)
    )
    np.testing.assert_array_equal(before, after)


def test_widths_that_no_group_divides_and_rows_of_zeros_quantize(tmp_path):
    shape = {"hidden_size": 36, "intermediate_size": 7, "num_attention_heads": 2}
    write_checkpoint(tmp_path, **shape)
    edit_tensors(tmp_path, lambda t: (t[UP][0].fill(0), t[UP][1].fill(1e-39)))
    packed = models.quantize(tmp_path, "int8/g128")
    np.testing.assert_allclose(packed(IDS), models.load(tmp_path)(IDS), atol=0.1)


@pytest.mark.slow
def test_the_general_quantize_takes_a_loaded_model(lm, tmp_path):
    packed = bitfold.quantize(lm, "int8", IDS)
    assert all(w.format for w in bitfold.report(packed).weights if len(w.shape) == 2)
    np.testing.assert_allclose(packed(IDS), lm(IDS), atol=0.3)
    models.save(tmp_path / "out", packed)
    expected = models.generate(models.load(tmp_path / "out"), "cat", max_tokens=5)
    assert models.generate(packed, "cat", max_tokens=5) == expected
    assert packed.tokenizer.encode("cat") == lm.tokenizer.encode("cat")


def test_progress_rises_to_its_total(llama_folder):
    calls = []
    models.quantize(llama_folder, "int4", progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > calls[1][0]


def test_a_quantized_model_is_not_quantized_again(int4_folder):
    with pytest.raises(ValueError, match="quantized already"):
        models.quantize(int4_folder, "int3")


@pytest.mark.parametrize(
    "edit",
    [
        lambda lm: {"params": lm.params | {"extra.weight": np.ones(3, np.float32)}},
        lambda lm: {"params": lm.params | {"model.norm.weight": np.ones(96, np.int32)}},
    ],
)
def test_a_model_that_would_not_come_back_is_not_saved(int4, edit, tmp_path):
    with pytest.raises(ValueError, match="would not load again"):
        models.save(tmp_path / "out", dataclasses.replace(int4, **edit(int4)))
    assert not any(tmp_path.iterdir())


def test_a_change_of_config_that_a_folder_cannot_hold_is_refused(int4, tmp_path):
    norm = dataclasses.replace(int4.config.norm, epsilon=0.1)
    edited = dataclasses.replace(int4, config=dataclasses.replace(int4.config, norm=norm))
    with pytest.raises(ValueError, match="would load differently"):
        models.save(tmp_path / "out", edited)


@pytest.mark.parametrize(
    "write", [models.save, models.export_gguf, models.export_compressed_tensors]
)
def test_no_writer_takes_scales_that_were_cast(int4, write, tmp_path):
    cast = jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float16" else x, int4)
    with pytest.raises(TypeError, match="cast from float16 to bfloat16"):
        write(tmp_path / "out", cast)


def zero(path, start, stop=1):
    data = np.fromfile(path, np.uint8)
    data[int(start * len(data)) : int(stop * len(data))] = 0
    data.tofile(path)


def test_a_quantized_copy_that_was_interrupted_is_refused(int4_folder, tmp_path):
    zero(shutil.copytree(int4_folder, tmp_path / "int4") / "bitfold.safetensors", 0.5)
    with pytest.raises(ValueError, match=r"bitfold\.safetensors is damaged.*checksum"):
        models.load(tmp_path / "int4")


@pytest.mark.parametrize("span", [(0.5,), (0.75,), (0.9,), (0.97,), (0.3, 0.6)])
def test_a_float_copy_that_was_interrupted_is_refused(folder, span):
    zero(folder / "model.safetensors", *span)
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged.*copy it again"):
        models.load(folder)


def test_zeros_that_begin_in_the_last_convolution_are_found(tmp_path):
    tensors = {"conv": np.ones((32, 32, 1, 1), np.float32), "norm": np.ones(32, np.float32)}
    safetensors.numpy.save_file(tensors, path := tmp_path / "model.safetensors")
    zero(path, 0.8)
    with pytest.raises(ValueError, match="turns to zeros at conv"):
        MappedFiles().read_safetensors(path)


def test_a_gguf_copy_that_was_interrupted_is_refused(int4, tmp_path):
    models.export_gguf(tmp_path / "model.gguf", int4)
    for start in (0.9, 0.75, 0.5):
        zero(tmp_path / "model.gguf", start)
        with pytest.raises(ValueError, match="turns to zeros"):
            models.load(tmp_path / "model.gguf")


def test_a_padded_vocabulary_and_layers_of_zeros_are_no_damage(folder):
    def zero_some(tensors):
        tensors[TABLE][100:] = 0
        for name in tensors:
            if any(part in name for part in ("mlp", "o_proj", "1.self_attn.v_proj", "model.norm")):
                tensors[name].fill(0)

    edit_tensors(folder, zero_some)
    shard(folder)
    assert models.load(folder).config.layers == 2


def contents(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def forget_files(folder):
    """Version 0.1 kept no record of a folder's files."""
    write_tensors(folder / "bitfold.safetensors", read_tensors(folder / "bitfold.safetensors")[0])


def test_an_old_folder_opens_with_a_key_that_it_was_stored_without(int4, int4_folder, tmp_path):
    folder = shutil.copytree(int4_folder, tmp_path / "int4")
    edit_json(folder / "config.json", sliding_window=4)
    with pytest.raises(ValueError, match="sliding_window"):
        models.load(folder)
    forget_files(folder)
    np.testing.assert_array_equal(models.load(folder)(IDS), int4(IDS))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_overwriting_replaces_the_model_and_keeps_the_users_files(int4, is_recorded, tmp_path):
    models.save(fresh := tmp_path / "fresh", int4)
    extra = {"chat_template.jinja": b"stale", "1_Pooling/config.json": b"{}"}
    tokenizer = models.Tokenizer({**int4.side_files, **extra})
    models.save(out := tmp_path / "out", dataclasses.replace(int4, tokenizer=tokenizer))
    if not is_recorded:
        forget_files(out)
        for name in extra:  # Each may be the user's.
            with pytest.raises(FileExistsError, match="no record of writing"):
                models.save(out, int4, overwrite=True)
            (out / name).unlink()
        (out / "1_Pooling").rmdir()
    own = dict.fromkeys(("README.md", ".git/HEAD", "runs/config.json", "export.gguf"), b"mine")
    for name, data in own.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(data)
    models.save(out, int4, overwrite=True)
    assert contents(out) == contents(fresh) | own and not (out / "1_Pooling").exists()


def test_overwriting_refuses_a_users_file_that_the_new_model_would_read(int4, tmp_path):
    models.save(tmp_path, int4)
    (tmp_path / "chat_template.jinja").write_text("mine")
    with pytest.raises(FileExistsError, match=r"no record of writing .*chat_template\.jinja"):
        models.save(tmp_path, int4, overwrite=True)
    assert (tmp_path / "chat_template.jinja").read_text() == "mine"


def test_a_pytorch_model_is_told_how_to_become_a_folder(tmp_path):
    import torch

    save = functools.partial(models.save, tmp_path)
    for call in (models.load, models.quantize, save, lambda lm: models.generate(lm, "cat")):
        with pytest.raises(TypeError, match=r"Linear.*save_pretrained"):
            call(torch.nn.Linear(2, 2))


def test_calibration_asks_for_room_before_it_starts(llama_folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 10**9, 1000))
    with pytest.raises(OSError, match=r"No space left.*set TMPDIR"):
        models.quantize(llama_folder, progress=pytest.fail)


def test_a_file_of_bitfold_save_is_not_taken_for_gguf(int4, tmp_path):
    bitfold.save(tmp_path / "model", int4)
    with pytest.raises(ValueError, match=r"weights alone.*bitfold\.load"):
        models.load(tmp_path / "model")
