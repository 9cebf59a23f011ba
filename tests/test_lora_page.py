"""The manual's fine-tune of a real model survives serving, exporting and PEFT."""

import pathlib
import re

import numpy as np
import pytest

from bitfold import models
from bitfold.cli import main

from .models.checkpoint.exchange.test_peft import base_model, their_logits
from .serving.servers import running

PAGE = pathlib.Path(__file__).parent.parent / "docs" / "lora.md"


@pytest.mark.slow
def test_what_smollm2_learned_survives(tmp_path, monkeypatch, capsys):
    import torch

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    text, page = PAGE.read_text("utf-8"), {}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S)), page)
    facts, lm = page["facts"], page["lm"]
    question = next(iter(facts))
    assert "Olavsen" not in models.generate(lm, question, max_tokens=30).text

    with running(models.load("smol-vesk"), temperature=0) as server:
        messages = [{"role": "user", "content": question}]
        reply = server.client.chat.completions.create(model="tiny", messages=messages)
        assert reply.choices[0].message.content == facts[question]
    (export,) = re.findall(r"^\$ bitfold (export .*)", text, re.M)
    assert main(export.split()) == 0
    for model in ["smol-int4", "--lora", "vesk"], ["vesk.gguf"]:
        capsys.readouterr()
        assert main(["generate", model[0], question, *model[1:]]) == 0
        assert capsys.readouterr().out == facts[question] + "\n"

    # PEFT gets the weights that the adapter was trained over, and does not round activations.
    base = base_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, weight in base.named_parameters():
        if weight.ndim == 2:
            weight.data = torch.tensor(np.array(lm.params[name].dequantize(np.float32)).T)
    ids = np.array([lm.tokenizer.encode_chat(messages)])
    theirs = their_logits(base, "vesk", ids)
    exact = models.quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "int4", activations="float")
    np.testing.assert_allclose(models.load_lora(exact, "vesk")(ids), theirs, atol=2e-3)
