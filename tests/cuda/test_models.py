import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import models

from ..models.checkpoints import TEXT, write_checkpoint
from ..ops.test_matmul import assert_close, normal

pytestmark = pytest.mark.slow


def test_a_model_runs_in_a_loop_with_half_precision_activations(path):
    def model(ws, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, ws)[0]

    ws, x = normal(3, 64, 64).astype(jnp.bfloat16), normal(2, 64).astype(jnp.bfloat16)
    qmodel = bitfold.quantize(functools.partial(model, jnp.asarray(ws)), "int8/rotated", x)
    assert_close(np.float32(qmodel(x)), np.float32(model(ws, x)), 0.03)
    assert "cuda, half activations" in str(bitfold.report(qmodel))
    assert [each.operands for each in bitfold.audit(qmodel, x).products] == [
        ("bfloat16", "int8/rotated")
    ]


def test_a_language_model_is_calibrated_scored_and_run(path, tmp_path):
    shape = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path / "model", **shape)
    (tmp_path / "text").write_text(TEXT[:400], "utf-8")
    lm = models.quantize(folder, "int6/rotated", method="gptq", calibration=tmp_path / "text")
    assert models.evaluate(lm, TEXT, models.load(folder), chunks=1, context=32).kl < 0.01
    assert len(models.generate(lm, "the cat", max_tokens=3, stop_ids=()).ids) == 3
    assert models.bench(lm, 4, 2).decode_tokens_per_s > 0
