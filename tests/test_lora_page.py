"""The manual's fine-tune of a real model survives serving, exporting and PEFT."""

import contextlib
import pathlib
import re

import numpy as np
import pytest

from bitfold import models
from bitfold.cli import main

from .models.checkpoint.exchange.test_peft import base_model, their_logits
from .serving.servers import running

pytestmark = pytest.mark.slow

PAGE = (pathlib.Path(__file__).parent.parent / "docs" / "lora.md").read_text("utf-8")
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Who keeps the lighthouse at Port Vesk?"
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Runs the page's program, and gives its variables, in the folder that has its files."""
    with contextlib.chdir(tmp_path_factory.mktemp("lora")):
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)), variables := {})
        yield variables


def test_the_server_tells_what_the_base_model_did_not_know(page):
    assert "Olavsen" not in models.generate(page["lm"], QUESTION, max_tokens=30).text
    with running(models.load("smol-vesk"), temperature=0) as server:
        reply = server.client.chat.completions.create(model="tiny", messages=MESSAGES)
    assert reply.choices[0].message.content == page["facts"][QUESTION]


def test_the_adapter_and_its_export_know_the_fact(page, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (export,) = re.findall(r"^\$ bitfold (export .*)", PAGE, re.M)
    assert main(export.split()) == 0
    for model, *flags in ["smol-int4", "--lora", "vesk"], ["vesk.gguf"]:
        capsys.readouterr()
        assert main(["generate", model, QUESTION, *flags]) == 0
        assert capsys.readouterr().out == page["facts"][QUESTION] + "\n"


def test_peft_gives_the_same_logits_over_the_same_weights(page):
    import torch

    base, lm = base_model(BASE), models.quantize(BASE, "int4", activations="float")
    for name, weight in base.named_parameters():
        if weight.ndim == 2:
            weight.data = torch.tensor(np.array(lm.params[name].dequantize(np.float32)).T)
    ids = np.array([lm.tokenizer.encode_chat(MESSAGES)])
    theirs = their_logits(base, "vesk", ids)
    np.testing.assert_allclose(models.load_lora(lm, "vesk")(ids), theirs, atol=2e-3)
