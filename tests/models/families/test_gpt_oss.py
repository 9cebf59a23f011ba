"""gpt-oss as it is published, with its experts in MXFP4."""

import shutil

import numpy as np
import pytest

import bitfold
from bitfold import models
from bitfold.models.families.experts import DOWN, GATE_UP

from ..checkpoints import TEXT, edit_json, edit_tensors, random_ids, reference_logits
from .test_mixtures import LAYER, write

PUBLISHED = {
    "experts_per_token": 2,
    "initial_context_length": 4096,
    "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    "rope_scaling": {
        "rope_type": "yarn",
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "rope_theta": 150000,
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A checkpoint with random MXFP4 experts, and the float one that transformers makes of it."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    root, rng, pairs = tmp_path_factory.mktemp("gpt_oss"), np.random.default_rng(0), {}

    def replace(tensors):
        for name in [name for name in tensors if name.endswith((GATE_UP, DOWN))]:
            experts, inputs, outputs = tensors[name].shape
            shape = experts, outputs, inputs // 32
            pair = rng.integers(256, size=(*shape, 16), dtype="u1"), rng.integers(120, 124, shape)
            pairs[name] = pair = [part.astype("u1") for part in pair]
            decoded = convert_moe_packed_tensors(*map(torch.tensor, pair), dtype=torch.float32)
            tensors[name] = decoded.numpy()

    def pack(tensors):
        for name, (blocks, scales) in pairs.items():
            del tensors[name]
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}

    edit_tensors(write(root / "float", "gpt_oss"), replace)
    edit_json(root / "float" / "config.json", swiglu_limit=7.0)
    edit_tensors(shutil.copytree(root / "float", root / "mxfp4"), pack)
    edit_json(root / "mxfp4" / "config.json", ["rope_parameters", "swiglu_alpha"], **PUBLISHED)
    return root / "mxfp4", root / "float"


@pytest.mark.filterwarnings("error::UserWarning")
def test_mxfp4_experts_load_as_they_are(folders):
    packed, original = map(models.load, folders)
    assert packed.config == original.config
    for name in (LAYER + GATE_UP, LAYER + DOWN):
        assert str(packed.params[name].format) == "mxfp4"
        np.testing.assert_array_equal(packed.params[name].dequantize(), original.params[name])
    assert not any("dequantized" in weight.note for weight in bitfold.report(packed).weights)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["int8", bitfold.Budget(5.5)])
def test_quantizing_keeps_the_experts_and_packs_the_rest(folders, format, tmp_path):
    (text := tmp_path / "text").write_text(TEXT, "utf-8")
    calibration = None if format == "int8" else text
    with pytest.warns(UserWarning, match="packed as mxfp4 already"):
        small = models.quantize(folders[0], format, calibration=calibration, activations="float")
    assert small.params[LAYER + DOWN].format.activations == "float"
    models.save(tmp_path / "small", small)
    small, before, ids = models.load(tmp_path / "small"), models.load(folders[0]), random_ids(1, 37)
    np.testing.assert_array_equal(*(lm.params[LAYER + DOWN].dequantize() for lm in (small, before)))
    assert isinstance(small.params[LAYER + "self_attn.q_proj.weight"], bitfold.QArray)
    expected = reference_logits(folders[1], ids)
    assert (
        np.median(abs(small(ids) - expected)) < (0.05 if format == "int8" else 0.2) * expected.std()
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_published_checkpoint_is_a_reference_for_tuning(folders):
    small, original = models.quantize(folders[0], "int3"), models.load(folders[0])
    tuned = models.tune(small, original, steps=8)
    ids = random_ids(1, 9)
    assert tuned.weight_bytes == small.weight_bytes and (tuned(ids) != small(ids)).any()


@pytest.mark.filterwarnings("ignore:.*llama.cpp ignores YaRN")
def test_mxfp4_experts_go_through_gguf_as_they_are(folders, tmp_path):
    models.export_gguf(tmp_path / "m.gguf", folders[0], allow_changes=True)
    again, original = models.load(tmp_path / "m.gguf"), models.load(folders[1])
    for name in (LAYER + GATE_UP, LAYER + DOWN):
        assert str(again.params[name].format) == "mxfp4"
        np.testing.assert_array_equal(again.params[name].dequantize(), original.params[name])


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", lambda x: x[:, 1:], "calls for a .*down_proj_scales"),
        ("scales", lambda x: x | 255, "not finite"),
        ("blocks", lambda x: x[0], "no stack"),
    ],
)
def test_damaged_experts_are_named(folders, part, change, message, tmp_path):
    folder, name = shutil.copytree(folders[0], tmp_path / "m"), f"{LAYER}{DOWN}_{part}"
    edit_tensors(folder, lambda tensors: tensors.update({name: change(tensors[name]).copy()}))
    with pytest.raises(ValueError, match=f"down_proj cannot be read.*{message}"):
        models.load(folder)
