"""The CUDA kernels run on a GPU if JAX has one, and otherwise their source runs in an emulator."""

import os
import pathlib
import sys

import filelock
import jax
import pytest

from bitfold._compat import deferred
from bitfold.ops.backends import cuda, native

from ..kernels.test_builds import build

HAS_GPU = jax.default_backend() == "gpu"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The fast tier takes only the first case of each test in this folder."""
    seen = set()
    for item in items:
        if item.path.parent == pathlib.Path(__file__).parent:
            if (item.path, item.originalname) in seen:
                item.add_marker(pytest.mark.slow)
            seen.add((item.path, item.originalname))


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if HAS_GPU:
        return None
    if sys.platform != "linux":
        pytest.skip("CUDA is for Linux")
    if not (path := os.environ.get("BITFOLD_EMULATOR")):
        run = tmp_path_factory.getbasetemp()
        folder = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "emulator"
        with filelock.FileLock(f"{folder}.lock"):  # Workers share one build.
            path = build(folder, "emulator", "-O1") + ".so"
    return native.register(path, cuda.OPS, "_cuda", "cpu")


@pytest.fixture(scope="module")
def as_on_a_gpu():
    """A CPU takes CUDA's branches."""
    original = jax.lax.platform_dependent

    def choose(*args, default, **others):
        return original(*args, cpu=others.get("cuda", default), default=default)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", original if HAS_GPU else choose)
        jax.clear_caches()
        yield
    jax.clear_caches()


@pytest.fixture
def path(emulator, as_on_a_gpu, monkeypatch):
    if emulator:
        emulator.emulate_limits(132, 227 << 10)
        monkeypatch.setattr(cuda, "library", lambda: emulator)
    monkeypatch.setattr(cuda, "checks", [])  # Or one wrong kernel would fail the tests of all.
    # The code for a CPU is traced beside each kernel, so their types must agree.
    monkeypatch.setattr(deferred._DEFERRED, "bind", deferred._run)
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
