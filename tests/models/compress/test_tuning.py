import dataclasses

import jax
import numpy as np
import pytest

from bitfold import models, pack

from ..checkpoints import TEXT


@pytest.fixture(scope="module")
def int2(lm):
    params = {n: pack(w, "int2/rotated") if w.ndim == 2 else w for n, w in lm.params.items()}
    return dataclasses.replace(lm, params=params)


@pytest.mark.slow
def test_tuning_lowers_the_divergence_and_resumes_exactly(lm, int2, tmp_path):
    seen, options = [], {"steps": 48, "state": tmp_path / "state"}

    def interrupt(stage, done, kl):
        seen.append((stage, done))
        if done == 0.5 and seen.count(seen[-1]) == 1:
            raise KeyboardInterrupt

    for _ in range(3):  # Halfway through each stage.
        with pytest.raises(KeyboardInterrupt):
            models.tune(int2, lm, **options, progress=interrupt)
    resumed = models.tune(int2, lm, **options, progress=interrupt)
    assert seen[-48:] == [("Tuning scales", step / 48) for step in range(1, 49)]
    whole = models.tune(int2, lm, steps=48)
    jax.tree.map(np.testing.assert_array_equal, resumed, whole)
    before, after = (models.evaluate(m, TEXT, lm, chunks=4, context=256).kl for m in (int2, whole))
    assert after < 0.9 * before and whole.weight_bytes == int2.weight_bytes
    with pytest.raises(ValueError, match="is not the work of tuning this model"):
        models.tune(whole, lm, **options)


def test_a_few_steps_on_the_scales_lower_the_divergence(lm, int2, tmp_path):
    (tmp_path / "text").write_text(TEXT, "utf-8")
    with pytest.warns(UserWarning, match="Only scales"):
        tuned = models.tune(int2, lm, text=tmp_path / "text", steps=8)
    before, after = (models.evaluate(m, TEXT, lm, chunks=1, context=256).kl for m in (int2, tuned))
    assert after < 0.97 * before


def test_mistakes_name_their_cause(lm, int2, gpt2_folder):
    mistakes = {
        "no quantized weights": lambda: models.tune(lm, int2),
        "reference is quantized": lambda: models.tune(int2, int2),
        "another architecture": lambda: models.tune(int2, models.load(gpt2_folder)),
        "Cannot tune for nan minutes": lambda: models.tune(int2, lm, minutes=np.nan),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
