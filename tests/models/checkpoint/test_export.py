import jax
import numpy as np
import pytest

import bitfold
from bitfold import models, testing

from ..checkpoints import random_ids

UNROUNDED = bitfold.Format("int4", activations="float")


def exported(model, path):
    models.export_stablehlo(path, model)
    return jax.export.deserialize(bytearray(path.read_bytes())).call


@pytest.mark.parametrize("source", ["llama_folder", "gpt2_folder"])
def test_a_language_model_takes_any_batch_and_length(source, request, tmp_path):
    lm = models.quantize(request.getfixturevalue(source), UNROUNDED)
    call, ids = exported(lm, tmp_path / "m"), random_ids(3, 7)
    np.testing.assert_allclose(call(ids), lm(ids), atol=1e-4)
    with pytest.raises(ValueError) as refusal:
        call(random_ids(1, lm.config.context + 1))
    assert f"tokens <= {lm.config.context}" in f"{refusal.value} {refusal.value.__cause__}"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sentence_folder", "resnet_folder"])
def test_an_encoder_takes_any_batch(source, request, tmp_path):
    encoder = models.quantize(request.getfixturevalue(source), UNROUNDED)
    rng = np.random.default_rng(0)
    inputs = [rng.integers(0, 2, (3, *x.shape[1:])).astype(x.dtype) for x in encoder.example]
    expected = encoder(*inputs)
    np.testing.assert_allclose(
        exported(encoder, tmp_path / "m")(*inputs), expected, atol=1e-3, rtol=1e-3
    )
    testing.assert_clean(encoder, *inputs)
