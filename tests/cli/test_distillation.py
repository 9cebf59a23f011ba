import dataclasses

import numpy as np

from bitfold import models
from bitfold.models.evaluation import quality

from .test_commands import shell  # noqa: F401

# ruff: noqa: F811
NORM = "model.norm.weight"


def test_a_model_that_tuning_made_worse_is_saved_as_it_was(
    shell, int4_folder, llama_folder, tmp_path, monkeypatch
):
    def spoil(lm, original, state, **_):
        state.touch()
        return dataclasses.replace(lm, params=lm.params | {NORM: -lm.params[NORM]})

    monkeypatch.setattr(models, "tune", spoil)
    monkeypatch.setattr(quality, "sampled_text", lambda _: {"text": [*range(16)], "context": 16})
    scores = shell.json("tune", int4_folder, "--reference", llama_folder, "--out", tmp_path / "out")
    assert scores["kl"] == scores["kl_before"]
    saved, given = (models.load(each).params[NORM] for each in (tmp_path / "out", int4_folder))
    np.testing.assert_array_equal(saved, given)


def test_a_users_file_is_not_taken_for_the_training_state(
    shell, int4_folder, llama_folder, tmp_path
):
    (notes := tmp_path / "out.tuning").write_text("mine")
    command = "tune", int4_folder, "--reference", llama_folder, "--out", tmp_path / "out"
    assert "move that file away" in shell.error(*command, "--overwrite", "--steps", 1)
    assert notes.read_text() == "mine"
