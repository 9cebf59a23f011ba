import os

import jax
import numpy as np
import pytest

from bitfold import Budget, models
from bitfold.models.compress import resuming
from bitfold.ptq import pipeline

from ..checkpoints import write_checkpoint


def interrupted(share, *args, **options):
    def progress(done, total):
        if done > share * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
        patch.setattr(resuming, "_MIN_SECONDS", -1)
        models.quantize(*args, progress=progress, **options)


def counted(*args, **options):
    steps = []
    return models.quantize(*args, progress=lambda *s: steps.append(s), **options), len(steps)


def assert_same(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found.params, expected.params)
    assert (found.errors, found.notes) == (expected.errors, expected.notes)


@pytest.mark.parametrize(
    ("held_bytes", "shares"),
    [
        (0, [0.8]),
        pytest.param(0, [0.35, 0.5, 0.6], marks=pytest.mark.slow),
        pytest.param(1e9, [0.3, 0.85], marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_gives_the_same_bits_in_fewer_steps(
    tmp_path, monkeypatch, held_bytes, shares
):
    monkeypatch.setattr(pipeline, "_MAX_HELD_BYTES", held_bytes)
    folder = write_checkpoint(tmp_path / "model", num_hidden_layers=4, max_position_embeddings=32)
    expected, all_steps = counted(folder)
    for share in shares:
        interrupted(share, folder, state=tmp_path / "state")
    found, steps = counted(folder, state=tmp_path / "state")
    assert_same(found, expected)
    assert steps < (0.6 if held_bytes == 0 else 0.8) * all_steps


@pytest.mark.slow
def test_only_the_same_job_is_resumed_and_only_its_files_are_removed(tmp_path):
    folder, state = write_checkpoint(tmp_path / "model", max_position_embeddings=32), tmp_path / "s"
    interrupted(0.9, folder, state=state)
    (state / "weights-mine.safetensors").write_text("kept")
    assert_same(models.quantize(folder, Budget(3), state=state), models.quantize(folder, Budget(3)))

    interrupted(0.9, folder, state=state)
    write_checkpoint(folder, max_position_embeddings=32, rms_norm_eps=0.5)
    assert_same(models.quantize(folder, state=state), models.quantize(folder))

    interrupted(0.9, folder, state=state)
    (state / "weights-0.safetensors").write_bytes((state / "place.safetensors").read_bytes()[:99])
    assert_same(models.quantize(folder, state=state), models.quantize(folder))
    resuming.discard(state)
    assert (state / "weights-mine.safetensors").read_text() == "kept"
    assert not resuming.has_work(state)


def test_a_job_is_its_files_and_a_pipe_is_never_the_same(tmp_path):
    def job(data):
        return resuming.job_of(tmp_path, data, tmp_path / "state")

    for name in ("images/cats/1.png", "others/cats/1.png", "state/place.safetensors", "log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        before = job(None)
        (tmp_path / name).write_text("x")
        assert job(None) == before
    assert job(tmp_path / "images") == job(tmp_path / "images") != job(tmp_path / "others")
    os.mkfifo(tmp_path / "pipe")
    assert job(tmp_path / "pipe") != job(tmp_path / "pipe")


def test_a_run_that_is_killed_has_saved_its_work(llama_folder, tmp_path, monkeypatch):
    def progress(done, total):
        assert done < total - 2

    monkeypatch.setattr(resuming, "_SAVE_SECONDS", -1)
    with pytest.raises(AssertionError):
        models.quantize(llama_folder, "int4", state=tmp_path, progress=progress)
    with pytest.raises(FileNotFoundError):
        models.quantize(llama_folder, "int4", state=tmp_path, calibration=tmp_path / "typo")
    found, steps = counted(llama_folder, "int4", state=tmp_path)
    assert_same(found, models.quantize(llama_folder, "int4"))
    assert steps <= 7
