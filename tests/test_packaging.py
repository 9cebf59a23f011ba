"""What a user installs works away from the checkout, with a compiler or without one."""

import os
import pathlib
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from bitfold.ops.backends import cpu

from .hub import serving
from .models.checkpoints import gpt2_folder  # noqa: F401

pytestmark = pytest.mark.slow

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
assert bitfold.models.inputs.chat.render_chat("{{ 1 + 1 }}", [], {}) == "2"
print(bitfold.report(qmodel))
assert main(["info"]) == 0
"""


needs_git = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the repository")


@pytest.fixture
def user(tmp_path, gpt2_folder):  # noqa: F811
    """Runs a command outside the checkout, with empty caches, and returns all that it prints."""
    with serving(gpt2_folder) as hub:
        env = os.environ | dict.fromkeys(
            ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"), str(tmp_path)
        )
        env |= {"PYTHONPATH": str(tmp_path / "site"), "HF_ENDPOINT": hub.url, "BITFOLD_CUDA": "OFF"}
        env |= {"ZIG_GLOBAL_CACHE_DIR": os.path.expanduser("~/.cache/zig")}

        def run(*command, **settings):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            done = subprocess.run(command, cwd=tmp_path, env=env | settings, **options)
            assert done.returncode == 0, done.stdout[-5000:]
            return done.stdout

        yield run


@pytest.fixture
def no_compiler(tmp_path):
    """A PATH that has git and a shell."""
    (tmp_path / "bin").mkdir()
    for name in ("git", "git-upload-pack", "sh", "uname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return {"PATH": str(tmp_path / "bin")}


@pytest.fixture
def no_nvcc(no_compiler, tmp_path):
    """A PATH that also has the system's C++ compiler."""
    for name in ("as", "c++", "cc", "g++", "gcc", "ld", "strip"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return no_compiler


def install_and_run(user, source, folder, *options, **settings):
    pip = "-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", folder / "site"
    user(sys.executable, *pip, *options, source, **settings)
    return user(sys.executable, "-c", PROGRAM, folder / "site", **settings)


def assert_native(user, source, folder, *options, **settings):
    output = install_and_run(user, source, folder, *options, **settings)
    assert "int8 activations" in output and "slow" not in output
    demo = user(folder / "site/bin/bitfold", "demo", "--quick", **settings)
    assert f"with {cpu.instruction_sets()[0]} kernels" in " ".join(demo.split())


@pytest.mark.skipif(sys.platform != "linux", reason="manylinux is for Linux")
def test_the_sdist_gives_a_manylinux_wheel_with_all_kernels(user, no_nvcc, tmp_path):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]
    [linux] = settings["overrides"]
    user(sys.executable, "-m", "build", "--outdir", "dist", ROOT, **no_nvcc, **linux["environment"])
    user(sys.executable, "-m", "auditwheel", "repair", *tmp_path.glob("dist/*.whl"))
    [wheel] = tmp_path.glob("wheelhouse/*-py3-none-manylinux*.whl")
    assert wheel.stat().st_size < 100e6  # PyPI's limit.
    assert not any(".libs/" in name for name in zipfile.ZipFile(wheel).namelist())
    assert_native(user, wheel, tmp_path, PATH="")
    user("sh", "-c", *linux["test-command"])


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")
@pytest.mark.parametrize(
    ("programs", "choice", "is_brought"),
    [
        ({}, "", False),
        ({}, "ON", True),
        ({"nvidia-smi": "GPU 0: NVIDIA L4"}, "", True),
        ({"nvidia-smi": "GPU 0: NVIDIA L4"}, "OFF", False),
        ({"nvidia-smi": "GPU 0: NVIDIA L4", "nvcc": "release 11.5"}, "", True),
        ({"nvidia-smi": "GPU 0: NVIDIA L4", "nvcc": "release 12.4"}, "", False),
    ],
)
def test_a_gpu_with_no_nvcc_brings_one(user, no_nvcc, tmp_path, programs, choice, is_brought):
    for name, output in programs.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho {output}")
        (tmp_path / "bin" / name).chmod(0o755)
    program = f"""
import build, build.env
with build.env.DefaultIsolatedEnv() as env:
    project = build.ProjectBuilder.from_isolated_env(env, {str(ROOT)!r})
    env.install(project.build_system_requires)
    print(project.get_requires_for_build("wheel"))
"""
    output = user(sys.executable, "-c", program, **no_nvcc, BITFOLD_CUDA=choice)
    assert ("cuda-toolkit" in output) == is_brought


@needs_git
def test_with_no_compiler_a_git_url_brings_its_own(user, no_compiler, tmp_path):
    assert_native(user, f"git+{ROOT.as_uri()}", tmp_path, **no_compiler)


@needs_git
def test_with_a_broken_compiler_it_installs_and_the_slow_path_is_named_once(user, tmp_path):
    output = install_and_run(user, f"git+{ROOT.as_uri()}", tmp_path, CXX=str(tmp_path / "absent"))
    assert "no kernels were built" in output and output.count("on the slow path") == 1


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    "fault",
    [
        '*--version*) echo "Cuda compilation tools, release 11.5";; *compute_90*) exit 1',
        "*nearest.cu*) exit 1",
    ],
    ids=["old", "broken"],
)
def test_a_bad_nvcc_costs_only_the_cuda_kernels(user, fault, tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f'#!/bin/sh\ncase "$*" in {fault};; *) exec {shutil.which("nvcc")} "$@";; esac')
    nvcc.chmod(0o755)
    settings = {"CUDACXX": str(nvcc), "BITFOLD_CUDA": "ON"}
    output = install_and_run(user, ROOT, tmp_path, "-Ccmake.build-type=Debug", **settings)
    assert "int8 activations" in output and not (tmp_path / "site/bitfold/_cuda.so").exists()
