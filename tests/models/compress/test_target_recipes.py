import gguf
import pytest

import bitfold
from bitfold import models

from ..checkpoints import TEXT, edit_json, write_checkpoint


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT[:2500], "utf-8")
    return tmp_path / "text"


def test_a_budget_for_gguf_mixes_its_types(text, tmp_path):
    folder = write_checkpoint(
        tmp_path / "model", "gpt2", n_inner=40, n_positions=64, vocab_size=700
    )
    with pytest.warns(UserWarning, match="2 matrices stay in float, such as .*mlp.c_proj"):
        lm = models.quantize(folder, bitfold.Budget(8.5), calibration=text, target="gguf")
    assert 8.2 < lm.bits_per_weight <= 8.5
    models.export_gguf(tmp_path / "m.gguf", lm)
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert len(types - {"F16", "F32"}) > 1


def test_a_budget_for_compressed_tensors_keeps_joined_matrices_alike(llama_folder, text, tmp_path):
    lm = models.quantize(
        llama_folder, bitfold.Budget(4), calibration=text, target="compressed-tensors"
    )
    layers = [w for name, w in lm.params.items() if name != lm.config.embedding]
    assert 3.8 < 8 * sum(w.nbytes for w in layers) / sum(w.size for w in layers) <= 4
    assert len({w.format for w in layers if w.ndim == 2}) > 1
    with pytest.warns(UserWarning) as caught:
        models.export_compressed_tensors(tmp_path / "out", lm)
    assert ["float16" in str(warning.message) for warning in caught] == [True]


def test_what_the_target_cannot_hold_is_refused_before_calibration(folder):
    def quantize(*args, target="gguf", **options):
        models.quantize(folder, *args, calibration="absent", target=target, **options)

    with pytest.raises(ValueError, match=r"q_proj.weight is int4/scaled.*rtn or gptq"):
        quantize("int4", method="awq")
    with pytest.raises(ValueError, match="Unknown target 'onnx'"):
        quantize(target="onnx")
    edit_json(folder / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    with pytest.raises(ValueError, match="pre_tokenizer"):
        quantize()
