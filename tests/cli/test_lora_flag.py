"""`--lora` in the commands that generate."""

import io
import sys

import jax
import pytest

from bitfold import models, qat
from bitfold.serving.application import Api, Server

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
