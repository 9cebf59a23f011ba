"""The CUDA kernels run on a GPU if JAX has one, and otherwise their source runs in an emulator."""

import os
import sys

import jax
import pytest

from bitfold.ops.backends import cuda, native

from ..kernels.test_builds import build
from ..ops.conftest import as_on_a_gpu  # noqa: F401

HAS_GPU = jax.default_backend() == "gpu"


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if HAS_GPU:
        return None
    if sys.platform != "linux":
        pytest.skip("CUDA is for Linux")
    flags = os.environ.get("BITFOLD_EMULATOR_FLAGS", "-O1")
    path = build(tmp_path_factory.mktemp("emulator"), "emulator", flags) + ".so"
    return native.register(path, cuda.OPS, "_cuda", "cpu")


@pytest.fixture
def path(emulator, as_on_a_gpu, monkeypatch):  # noqa: F811
    if emulator:
        emulator.emulate_limits(132, 227 << 10)
        monkeypatch.setattr(cuda, "library", lambda: emulator)
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    with jax.default_matmul_precision("highest"):
        yield "cuda"


@pytest.fixture
def against_definition(path, monkeypatch):
    def run(f):
        before = native.kernel_calls().total()
        result = jax.block_until_ready(f())
        assert HAS_GPU or native.kernel_calls().total() > before  # A graph replays it uncounted.
        with monkeypatch.context() as patch:
            patch.setenv("BITFOLD_KERNELS", "reference")
            return result, f()

    return run
