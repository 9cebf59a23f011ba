import collections
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import dequantize, quantize
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.backends.native import kernel_calls


class Bench:
    """Compares quantized models with their dequantized twins, and counts their kernel calls."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def normal(self, *shape, dtype=jnp.float32):
        return jnp.asarray(self._rng.normal(size=shape).astype(np.float32) / 4, dtype)

    dequantized = staticmethod(dequantize)

    def counted(self, function, *args, matmul=0, lookup=0, **kwargs):
        """Returns the function's result, having checked how many kernel calls it made."""
        if kernels() == "jax":
            return function(*args, **kwargs)
        before = collections.Counter(kernel_calls())
        result = jax.block_until_ready(function(*args, **kwargs))
        calls = kernel_calls() - before
        assert (calls["matmul"], calls["lookup"]) == (matmul, lookup)
        return result

    def close(self, actual, expected, tolerance=1e-4):
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.nanmax(abs(b), initial=0))

    def model(self, model, *args, matmul=0, lookup=0, tolerance=1e-4, fuse=True):
        """Quantizes without rounding activations, so that only the order of sums differs."""
        qmodel = quantize(
            model, "int4", *jax.eval_shape(lambda: args), activations="float", fuse=fuse
        )
        actual = self.counted(qmodel, *args, matmul=matmul, lookup=lookup)
        twin = self.dequantized(qmodel)
        self.close(actual, jax.jit(lambda *args: twin(*args))(*args), tolerance)
        return qmodel

    def function(self, function, params, *args, **expected):
        return self.model(functools.partial(function, params), *args, **expected)


@pytest.fixture
def bench():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Such as an unreported fallback.
        yield Bench()
