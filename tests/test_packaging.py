"""What a user installs works away from the checkout, with a compiler or without one."""

import os
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PROGRAM = """
import sys, jax, numpy as np, bitfold
from bitfold.cli import main
assert bitfold.__file__.startswith(sys.argv[1])
x, w = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("f4")
model = jax.tree_util.Partial(lambda w, x: x @ w, w)
for format in ("int8", "int7/rotated"):
    qmodel = bitfold.quantize(model, format, x)
    np.testing.assert_allclose(qmodel(x), x @ w, atol=1)
    assert np.isfinite(jax.grad(lambda x: bitfold.attention(*[qmodel(x)[None]] * 3).sum())(x)).all()
calibrated = bitfold.quantize(model, "int8", x, method=bitfold.gptq([x]))
np.testing.assert_allclose(calibrated(x), x @ w, atol=1)
assert bitfold.vq.nearest(w, w).tolist() == list(range(64))
assert bitfold.testing.lowering(qmodel, x)
assert bitfold.models.chat.render_chat("{{ 1 + 1 }}", [], {}) == "2"
print(bitfold.report(qmodel))
assert main(["info"]) == 0
"""


def install_and_run(source, folder, **settings):
    """Returns what `PROGRAM` prints, to stdout and to stderr."""
    env = os.environ | {"PYTHONPATH": str(folder / "site")} | settings
    pip = "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", folder / "site", source
    for args in pip, ("-c", PROGRAM, folder / "site"):
        done = subprocess.run(
            [sys.executable, *args], cwd=folder, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_has_the_kernels(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    out, err = install_and_run(*tmp_path.glob("*.whl"), tmp_path)
    assert "int8 activations" in out and "slow" not in err


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the repository")
def test_without_a_compiler_git_installs_and_the_slow_path_is_named_once(tmp_path):
    out, err = install_and_run(f"git+{ROOT.as_uri()}", tmp_path, CXX=str(tmp_path / "absent"))
    assert "no kernels were built" in out
    assert err.count("on the slow path") == 1
