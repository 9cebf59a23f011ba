import os

import jax
import pytest

from bitfold.ops.backends import cpu, native

# Each kernel is written once for all instruction sets, so the fast tier runs the fastest and the
# most common. Under a sanitizer or an emulator (tests/kernels), it runs them all.
ALL = cpu.instruction_sets()
FAST = ALL if "BITFOLD_RUNNER" in os.environ else (*ALL[:1], "avx2")
TARGETS = [pytest.param(name, marks=[] if name in FAST else pytest.mark.slow) for name in ALL]


@pytest.fixture(params=[*TARGETS, "jax"])
def path(request, monkeypatch):
    """Runs a test on each instruction set that this machine has, and on the plain definitions."""
    monkeypatch.setenv("BITFOLD_KERNELS", request.param)
    return request.param


@pytest.fixture(params=TARGETS)
def against_definition(request, monkeypatch):
    """Returns a function that calls `f` on one instruction set, and then on the definitions."""

    def run(f):
        results = []
        for name in (request.param, "reference"):
            monkeypatch.setenv("BITFOLD_KERNELS", name)
            before = native.kernel_calls().total()
            results.append(jax.block_until_ready(f()))
            assert (native.kernel_calls().total() > before) == (name != "reference")
        return results

    return run


@pytest.fixture
def count_calls():
    """Returns a function that gives the result of `f`, and how many kernel calls it made."""

    def run(f, *args):
        before = native.kernel_calls().total()
        result = jax.block_until_ready(f(*args))
        return result, native.kernel_calls().total() - before

    return run


@pytest.fixture(scope="module")
def as_on_a_gpu():
    """From here to the end of a module, any device runs what is meant for a GPU."""

    def choose(*args, default, **others):
        return others.get("cuda", default)(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", choose)
        jax.clear_caches()
        yield
    jax.clear_caches()
