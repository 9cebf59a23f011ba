"""Gemma 4 beyond its float logits."""

import shutil

import numpy as np
import pytest

import bitfold
from bitfold import models
from bitfold.ops.backends.pages import page_shapes

from ..checkpoints import edit_json, edit_tensors, random_ids
from ..encoders.test_encoders import dequantized
from .test_decoders import VARIANTS
from .test_mixtures import budgeted_to_beat_int4, write

TABLE = "model.embed_tokens_per_layer.weight"


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gemma4"), "gemma4_text-sharing")


def test_only_layers_with_keys_of_their_own_have_a_cache(sharing):
    states = (models.load(sharing).config.initial_state(i, 512, "int8") for i in range(6))
    shapes = [state and (state.window, state.pages) for state in states]
    sliding, full = (5, page_shapes(1, 2, 16, "int8")), (512, page_shapes(1, 2, 32, "int8"))
    assert shapes == [sliding, sliding, full, None, None, None]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("variant", ["gemma4_text-sharing", "gemma4_text-experts"])
def test_the_published_spelling_of_a_checkpoint_means_the_same(variant, tmp_path):
    before = models.load(write(tmp_path, variant))
    edit_json(tmp_path / "config.json", ["per_layer_config"], **VARIANTS[variant])
    unused = f"model.layers.{before.config.layers - 1}.self_attn.k_norm.weight"
    edit_tensors(tmp_path, lambda tensors: tensors.update({unused: np.ones(32, "f")}))
    assert models.load(tmp_path).config == before.config


@pytest.mark.parametrize(
    "setting",
    [
        {"use_bidirectional_attention": "all"},
        {"num_kv_shared_layers": 4},
        {"vocab_size_per_layer_input": 100},
        {"per_layer_config": {"5": {"head_dim": 32}}},
        {"per_layer_config": dict.fromkeys("25", {"head_dim": 32, "rms_norm_eps": 1})},  # noqa: RUF024
    ],
)
def test_what_cannot_be_run_is_refused_by_name(sharing, setting, tmp_path):
    folder = shutil.copytree(sharing, tmp_path / "m")
    edit_json(folder / "config.json", **setting)
    with pytest.raises(ValueError, match=next(iter(setting))):
        models.load(folder)


@pytest.mark.slow
def test_packed_weights_are_read_by_the_kernels(tmp_path):
    lm = models.quantize(write(tmp_path, "gemma4_text-experts"), "int4", activations="float")
    assert all(lm.params[name].format.grid == "int8" for name in lm.config.embeddings)
    assert not any("dequantized" in weight.note for weight in bitfold.report(lm).weights)
    np.testing.assert_allclose(lm(ids := random_ids(1, 37)), dequantized(lm)(ids), atol=1e-3)


@pytest.mark.slow
def test_calibration_reaches_shared_keys_and_per_layer_embeddings(tmp_path):
    small = budgeted_to_beat_int4("gemma4_text-experts", tmp_path)
    assert isinstance(small.params[TABLE], bitfold.QArray)
    assert dict(small.notes).keys() == {*small.config.float_matrices}  # None saw too little data.
