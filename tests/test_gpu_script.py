"""`.ci/gpu` is rehearsed with no GPU, so that time on a card is not lost to a mistake in it."""

import os
import pathlib
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow

SCRIPT = pathlib.Path(__file__).parent.parent / ".ci" / "gpu"
# compute-sanitizer refuses a program that makes no CUDA call. This drops its options and values.
SANITIZER = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\nexec "$@"\n'


@pytest.fixture
def rehearse(tmp_path):
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "OUT": str(tmp_path),
        "BITFOLD_GPU_BUILD": str(tmp_path / "build"),
    }
    env.pop("PYTEST_XDIST_WORKER", None)
    return lambda *parts: subprocess.run(
        [SCRIPT, "--rehearse", *parts], env=env, capture_output=True, text=True
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_every_part_runs_and_each_target_is_shown(rehearse):
    done = rehearse()
    assert done.returncode == 0, done.stdout + done.stderr
    for target in "3", "2.5", "1.8", "1", "450", "380", "22,000", "1.2", "20", "60":
        assert f"(target {target}: " in done.stdout
    assert done.stdout.count("compute-sanitizer") == 5


def test_a_failed_build_ends_the_run_with_its_table(rehearse, tmp_path):
    (tmp_path / "build").write_text("A file is in the way.")
    done = rehearse()
    assert done.returncode == 1 and "| The build | FAILED" in done.stdout
    assert "Timing" not in done.stdout


def test_an_unknown_part_is_refused(rehearse):
    done = rehearse("decode")
    assert done.returncode == 2 and "The parts are: build products" in done.stderr
