import functools

import jax
import numpy as np
import pytest

from bitfold import intercept, pack, quantize, report
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.backends.native import kernel_calls


@pytest.fixture(autouse=True)
def on_cpu_kernels():
    if kernels() in ("jax", "cuda"):
        pytest.skip("expects the fusions of the CPU kernels")


@pytest.fixture
def fusions(bench):
    """Returns what is fused in `f(params, *args)`, having compared it with the unfused program."""

    def run(f, params, *args, tolerance=2e-5):
        shapes = jax.eval_shape(lambda: args)
        q = quantize(functools.partial(f, params), "int8", *shapes, activations="float")
        bench.close(q(*args), intercept(f, fuse=False)(*q.model.args, *args), tolerance)
        return dict(report(q).fused)

    return run


@pytest.fixture
def replayed():
    """Runs a function with no weights through the replay, and counts one kind of kernel call."""

    def run(op, f, *args, activations="float"):
        w = pack(np.ones((32, 16), np.float32), "int8", activations=activations)
        before = kernel_calls()[op]
        result = jax.block_until_ready(intercept(lambda w, *args: f(*args))(w, *args))
        return result, kernel_calls()[op] - before

    return run
