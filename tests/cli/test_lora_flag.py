"""`--lora` in the commands."""

import io
import sys

import jax
import pytest

from bitfold import models, qat
from bitfold.serving.application import Api, Server

from ..models.checkpoints import TEXT
from .test_commands import shell  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(scope="module")
def adapter(int4_folder, tmp_path_factory):
    lm, folder = models.load(int4_folder), tmp_path_factory.mktemp("lora") / "adapter"
    factors = qat.lora_factors(jax.random.key(0), lm, 2, lambda path: "0.mlp.down_proj" in path)
    models.save_lora(folder, lm, {name: x + 3 for name, x in factors.items()})
    return folder


def test_generate_and_chat_apply_the_adapter(shell, int4_folder, adapter, monkeypatch):
    lm, flags = models.load(int4_folder), ("--lora", adapter, "--max-tokens", 6)
    expected = models.generate(models.load_lora(lm, adapter), "cat", max_tokens=6).text
    assert expected != models.generate(lm, "cat", max_tokens=6).text
    assert shell.text("generate", int4_folder, "cat", *flags) == f"{expected}\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat\n")))
    assert shell.text("chat", int4_folder, *flags) == f"{expected}\n"


def test_serve_applies_the_adapter_to_its_first_model(shell, int4_folder, adapter, monkeypatch):
    logits = {}

    def look(server):
        server._socket.close()
        for name, each in server._api.models.items():
            logits[name] = each.services[0].lm([[5, 6]]).tolist()

    monkeypatch.setattr(Api, "warm_up", lambda *_: None)
    monkeypatch.setattr(Server, "listen", look)
    flags = "--name", "tuned", "--name", "base", "--lora", adapter, "--port", 0
    status, _, err = shell.run("serve", int4_folder, int4_folder, *flags)
    assert status == 0 and "Serving tuned" in err and "Serving base" in err
    base = models.load(int4_folder)
    expected = {"tuned": models.load_lora(base, adapter), "base": base}
    assert logits == {name: lm([[5, 6]]).tolist() for name, lm in expected.items()}


def test_eval_and_export_apply_the_adapter_and_inspect_shows_it(
    shell, int4_folder, adapter, tmp_path
):
    adapted = models.load_lora(models.load(int4_folder), adapter)
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    flags = "--text", text, "--chunks", 1, "--context", 16, "--lora", adapter
    expected = models.evaluate(adapted, TEXT, chunks=1, context=16).perplexity
    assert shell.json("eval", int4_folder, *flags)["perplexity"] == pytest.approx(expected)

    export = "export", int4_folder, "--lora", adapter, "--format", "gguf", "--overwrite", "--out"
    assert "a part of it" in shell.error(*export, adapter / "adapter_model.safetensors")
    shell.text(*export, tmp_path / "m.gguf")
    models.save(tmp_path / "whole", adapted)
    for path, format in ("m.gguf", "int8"), ("whole", "int4 + LoRA of rank 2"):
        weights = shell.json("inspect", tmp_path / path)["weights"]
        assert [w["format"] for w in weights if "0.mlp.down" in w["name"]] == [format]
