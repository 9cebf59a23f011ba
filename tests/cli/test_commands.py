import dataclasses
import gzip
import io
import json
import os
import resource
import shutil

import numpy as np
import pytest

import bitfold
from bitfold import models
from bitfold.cli import main
from bitfold.ops.backends.dispatch import kernels

from ..models.checkpoints import TEXT, edit_tensors

UP = "model.layers.1.mlp.up_proj.weight"


@dataclasses.dataclass
class Shell:
    capsys: pytest.CaptureFixture

    def run(self, *args):
        self.capsys.readouterr()
        return main([str(arg) for arg in args]), *self.capsys.readouterr()

    def text(self, *args):
        status, out, err = self.run(*args)
        assert status == 0, err
        return out

    def json(self, *args):
        return json.loads(self.text(*args, "--json"))

    def error(self, *args):
        status, out, err = self.run(*args)
        assert status != 0
        assert (out, err.count("\n"), err[:7]) == ("", 1, "error: ")
        return err


@pytest.fixture
def shell(capsys, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    return Shell(capsys)


@pytest.mark.slow
def test_tune_shows_its_progress_and_leaves_only_the_folder(
    shell, llama_folder, tmp_path, tmp_path_factory
):
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    small = tmp_path_factory.mktemp("int2")
    models.save(small, models.quantize(llama_folder, "int2/rotated"))
    command = "tune", small, "--reference", llama_folder, "--out", tmp_path / "out"
    status, out, err = shell.run(*command, "--text", text, "--steps", 20, "--json")
    assert status == 0 and 0 < json.loads(out)["kl"] < json.loads(out)["kl_before"]
    assert "Tuning scales: 100%" in err and "Only scales will be tuned" in err
    assert sorted(os.listdir(tmp_path)) == ["out", "text"]
    assert "already exists" in shell.error(*command)


@pytest.mark.slow
def test_the_default_recipe_beats_plain_int4_in_less_room(
    shell, llama_folder, int4_folder, tmp_path
):
    written = shell.json("quantize", llama_folder, "--out", tmp_path / "new" / "[q] é")
    found = shell.json("inspect", tmp_path / "new" / "[q] é")
    assert written["weight_bytes"] == found["weight_bytes"]
    assert found["weight_bytes"] == sum(weight["bytes"] for weight in found["weights"])
    assert 4.6 < written["bits_per_weight"] == found["bits_per_weight"] <= 4.7
    assert written["seconds"] > 0
    matrices = [weight for weight in found["weights"] if len(weight["shape"]) == 2]
    assert all("rotated" in w["format"] and 0 < w["error"] < 0.5 for w in matrices)
    assert shell.json("inspect", llama_folder)["bits_per_weight"] == 32
    assert UP in shell.text("inspect", tmp_path / "new" / "[q] é")
    original, *packed = map(models.load, (llama_folder, tmp_path / "new" / "[q] é", int4_folder))
    default, plain = (
        models.evaluate(lm, TEXT, original, chunks=4, context=256).kl for lm in packed
    )
    assert default < 0.75 * plain and packed[0].weight_bytes < packed[1].weight_bytes


@pytest.mark.slow
def test_a_short_calibration_text_is_counted_aloud(shell, llama_folder, tmp_path):
    (tmp_path / "text").write_text("the cat sat on the mat " * 10)
    options = "--to", "int4", "--method", "awq", "--calibration", tmp_path / "text"
    status, _, err = shell.run("quantize", llama_folder, "--out", tmp_path / "out", *options)
    count = len(models.load(llama_folder).tokenizer.encode("the cat sat on the mat " * 10))
    assert status == 0 and err.count("\n") == 1 and f"gave {count} tokens" in err
    formats = {weight["format"] for weight in shell.json("inspect", tmp_path / "out")["weights"]}
    assert formats == {"int4/scaled", "int8", "float32"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--to", "int4", "--bits-per-weight", "4"], "only one"),
        (["--bits-per-weight", "nan"], "2.1 to 8.5"),
        (["--bits-per-weight", "2.1"], "needs at least"),
        (["--method", "best"], "best"),
        (["--calibration", "absent.txt"], "absent.txt"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused(
    shell, llama_folder, tmp_path, options, message
):
    assert message in shell.error("quantize", llama_folder, "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_plot_shows_that_more_bits_lose_less(shell, llama_folder, tmp_path):
    sizes = "--bits-per-weight", 6, "--bits-per-weight", 4.7
    small, large = shell.json("plot", llama_folder, "--out", tmp_path / "a.svg", *sizes)["points"]
    assert small["weight_bytes"] < large["weight_bytes"] and small["kl"] > 2 * large["kl"]
    assert "<svg" in (tmp_path / "a.svg").read_text()
    assert ".png or .svg" in shell.error("plot", llama_folder, "--out", tmp_path / "a.txt")


def test_generate_prints_the_new_text_alone(shell, int4_folder):
    args = "generate", int4_folder, "the cat", "--max-tokens", 20, "--temperature", 1, "--seed", 2
    options = {"max_tokens": 20, "temperature": 1, "seed": 2}
    expected = models.generate(models.load(int4_folder), "the cat", **options)
    assert shell.json(*args) == dataclasses.asdict(expected)
    assert shell.text(*args) == expected.text + "\n"
    assert shell.json(*args, "--raw")["ids"] != expected.ids


def test_generate_says_when_the_context_ends_it(shell, gpt2_folder):
    status, _, err = shell.run("generate", gpt2_folder, "a" + " cat" * 75)
    assert (status, err) == (0, "Stopped: the model's context of 80 tokens is full.\n")


def test_eval_reads_a_windows_file_as_a_clean_one(shell, int4_folder, llama_folder, tmp_path):
    text = TEXT.replace(" . ", ".\n")
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "windows").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    args = "eval", int4_folder, "--chunks", 2, "--context", 37, "--text"
    clean = shell.json(*args, tmp_path / "clean", "--reference", llama_folder)
    assert shell.json(*args, tmp_path / "windows", "--reference", llama_folder) == clean
    assert clean["tokens"] == 36 and clean["kl"] > 0 and 0 < clean["top1"] < 1
    assert "kl" not in shell.json(*args, tmp_path / "clean")
    assert f"{clean['perplexity']:.3f}" in shell.text(*args, tmp_path / "clean")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b" \r\n" * 999, "is empty"),
        (b"the cat", "too short"),
        (TEXT.encode("utf-16"), "UTF-8"),
        ("the cat".encode("utf-16-le"), "UTF-8"),
        ("café".encode("cp1252"), "UTF-8"),
    ],
    ids=range(7),
)
def test_a_text_that_cannot_be_scored_is_refused(shell, llama_folder, content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    assert message in shell.error("eval", llama_folder, "--text", tmp_path / "text")


def test_bench_reports_speed_and_memory(shell, int4_folder):
    result = shell.json("bench", int4_folder, "--prompt-tokens", 40, "--new-tokens", 70)
    assert min(result["prefill_tokens_per_s"], result["decode_tokens_per_s"]) > 0
    assert result["peak_rss_bytes"] > 50e6
    assert "context holds 2048" in shell.error("bench", int4_folder, "--new-tokens", 10**9)


@pytest.mark.parametrize(
    "format",
    ["gguf", "compressed-tensors", "stablehlo", pytest.param("savedmodel", marks=pytest.mark.slow)],
)
def test_export_reports_what_it_wrote(shell, int4_folder, format, tmp_path):
    out = tmp_path / "m"
    result = shell.json("export", int4_folder, "--format", format, "--out", out)
    written = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert result == {"path": str(out), "bytes": written}
    if format in ("gguf", "compressed-tensors"):
        assert "int4" in shell.text("inspect", out)


def test_a_hostile_file_gets_one_short_line(shell, folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "\x1b[2J\n" * 10**5}))
    assert len(shell.error("inspect", folder)) < 2100
    assert "not GGUF" in shell.error("inspect", folder / "config.json")
    assert "weights alone" in shell.error("inspect", folder / "model.safetensors")
    assert "hf download" in shell.error("inspect", "someone/model.gguf")


def test_audit_lists_the_products_and_fails_on_a_finding(
    shell, int4_folder, llama_folder, tmp_path
):
    result = shell.json("audit", int4_folder)
    assert result["findings"] == []
    assert {tuple(p["operands"]) for p in result["products"]} == {
        ("int8", "int4"),
        ("int8", "int8"),
    }
    models.save(tmp_path / "slow", models.quantize(llama_folder, "int4/g8"))
    status, out, _ = shell.run("audit", tmp_path / "slow")
    assert status == 1 and "unpacked" in out


def test_info_names_the_kernels(shell):
    result = shell.json("info")
    assert set(result) == {"version", "jax", "kernels", "threads"}
    assert (result["version"], result["kernels"]) == (bitfold.__version__, kernels())


@pytest.mark.slow
def test_demo_compares_float_int4_and_the_default_recipe(shell, gpt2_folder):
    result = shell.json("demo", gpt2_folder)
    for stage in (result["int4"], result["default"]):
        assert result["float"]["weight_bytes"] > 3 * stage["weight_bytes"]
        assert 0 < stage["kl"] < 0.2 and stage["top1"] > 0.5


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "no config.json"),
        (lambda folder: truncate(folder / "config.json"), "config.json is not valid JSON"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda folder: truncate(folder / "model.safetensors"), "model.safetensors is truncated"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b""), "is truncated"),
        (lambda folder: truncate(folder / "tokenizer.json"), "tokenizer.json"),
        (lambda folder: edit_tensors(folder, lambda t: t.pop(UP)), f"no tensor {UP}"),
        (lambda folder: edit_tensors(folder, lambda t: np.put(t[UP], 3, np.inf)), UP),
        (lambda folder: edit_tensors(folder, lambda t: np.put(t[UP], 3, 1e9)), UP),
    ],
)
def test_a_damaged_checkpoint_gets_one_line_and_no_output(shell, folder, damage, message, tmp_path):
    damage(folder)
    assert message in shell.error("quantize", folder, "--to", "int4", "--out", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["quantize", "./m", "--out", "o", "--to", "int9"], "Unknown format 'int9'"),
        (["quantize", "./m"], "--out"),
        (["generate", "./m", "hi"], "no folder"),
        (["generate", "./m", "hi", "--max-tokens", "many"], "--max-tokens"),
        (["export", "./m", "--format", "onnx", "--out", "o"], "gguf"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_a_mistyped_command_gets_one_line(shell, args, message):
    assert message in shell.error(*args)


def test_only_a_folder_that_bitfold_wrote_is_overwritten(shell, folder, tmp_path):
    args, out = ("quantize", folder, "--out"), tmp_path / "out"
    before = shell.json(*args, out, "--to", "int4")
    assert "--overwrite" in shell.error(*args, out)
    assert shell.json(*args, out, "--to", "int8", "--overwrite") != before
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("keep")
    for precious in (folder, tmp_path, tmp_path / "notes"):
        assert "never overwritten" in shell.error(*args, precious, "--overwrite")
    assert "is a file" in shell.error(*args, tmp_path / "notes" / "todo.txt", "--overwrite")
    inside = folder.rename(out / "source")
    assert "never overwritten" in shell.error("quantize", inside, "--out", out, "--overwrite")


def test_a_failed_overwrite_keeps_the_old_folder(shell, folder, tmp_path):
    args = "quantize", folder, "--to", "int4", "--out", tmp_path / "out", "--overwrite"
    before = shell.json(*args)
    edit_tensors(folder, lambda tensors: np.put(tensors[UP], 0, np.nan))
    shell.error(*args)
    assert shell.json("inspect", tmp_path / "out")["weight_bytes"] == before["weight_bytes"]


@pytest.mark.parametrize("format", [None, "gguf", "compressed-tensors", "stablehlo"])
def test_a_full_disk_is_named_with_the_path(
    shell, llama_folder, int4_folder, format, tmp_path, monkeypatch
):
    command = (
        ("export", int4_folder, "--format", format)
        if format
        else ("quantize", llama_folder, "--to", "int4")
    )
    command += "--out", tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: (10**9, 10**9, 1000))
        assert f"{tmp_path / 'out'}: No space left" in shell.error(*command)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        message = shell.error(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{tmp_path / 'out'}: File too large" in message and not any(tmp_path.iterdir())


def test_an_encoder_is_quantized_and_inspected(shell, sentence_folder, tmp_path):
    written = shell.json("quantize", sentence_folder, "--out", tmp_path / "out", "--to", "int4")
    found = shell.json("inspect", tmp_path / "out")
    assert written["weight_bytes"] == found["weight_bytes"]
    assert {weight["format"] for weight in found["weights"]} == {"int4", "int8", "float32"}


@pytest.mark.parametrize("command", ["generate", "eval", "bench", "demo", "export"])
def test_commands_for_language_models_refuse_an_encoder(shell, resnet_folder, tmp_path, command):
    (tmp_path / "text").write_text("the cat")
    options = {
        "generate": ["the cat"],
        "eval": ["--text", tmp_path / "text"],
        "export": ["--format", "gguf", "--out", tmp_path / "out"],
    }
    assert "resnet is an encoder" in shell.error(command, resnet_folder, *options.get(command, []))


def test_embed_writes_a_vector_for_each_line(shell, sentence_folder, tmp_path, monkeypatch):
    texts = ["the cat sat", "", "a dog"]
    expected, data = (
        models.embed(models.load(sentence_folder), texts),
        "\r\n".join(texts).encode("utf-8-sig"),
    )
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    monkeypatch.setattr("bitfold.cli.commands.embedding._TEXTS_AT_ONCE", 2)
    lines = shell.text("embed", sentence_folder).splitlines()
    np.testing.assert_allclose([json.loads(line) for line in lines], expected, atol=1e-5)

    (text := tmp_path / "lines.txt").write_bytes(data)
    command = "embed", sentence_folder, "--text", text, "--out"
    assert shell.text(*command, tmp_path / "v.npy") == ""
    assert "Name a .npy file" in shell.error(*command, text)
    assert "--overwrite" in shell.error(*command, tmp_path / "v.npy")
    text.write_bytes(b"")
    assert "no lines" in shell.error(*command, tmp_path / "v.npy", "--overwrite")
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), expected, atol=1e-5)
    text.write_bytes(b"a dog")
    shell.text(*command, tmp_path / "v.npy", "--overwrite")
    np.testing.assert_allclose(np.load(tmp_path / "v.npy"), expected[2:], atol=1e-5)


@pytest.mark.filterwarnings("ignore:2 of 4 texts")
def test_embed_reads_records_and_counts_the_cut_ones(shell, sentence_folder, tmp_path, monkeypatch):
    texts = ["cat " * 30, "", "the cat\nsat", "dog " * 30]
    expected = models.embed(models.load(sentence_folder), texts)
    records = "".join(json.dumps({"id": i, "text": text}) + "\n" for i, text in enumerate(texts))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(records.encode()))
    monkeypatch.setattr("bitfold.cli.commands.embedding._TEXTS_AT_ONCE", 3)
    status, out, err = shell.run("embed", sentence_folder, "--text", tmp_path / "a.jsonl.gz")
    assert (status, err) == (0, "2 of 4 texts were cut to the model's limit of 24 tokens.\n")
    np.testing.assert_allclose([json.loads(line) for line in out.splitlines()], expected, atol=1e-5)
