import jax
import numpy as np
import pytest

from bitfold.ops.ragged import ragged_dot


@pytest.mark.parametrize("sizes", [(0, 30, 1, 0, 12), (43, 0, 0, 0, 0), (1, 2, 3, 4, 5), (0,) * 5])
def test_it_is_laxs_ragged_dot_with_the_same_gradients(sizes):
    rng = np.random.default_rng(0)
    x, w, cotangent = (rng.normal(size=s).astype("f4") for s in [(43, 7), (5, 7, 3), (43, 3)])

    def with_gradients(dot):
        y, backward = jax.vjp(lambda x, w: dot(x, w, np.int32(sizes)), x, w)
        return y, *backward(cotangent)

    for ours, theirs in zip(*map(with_gradients, (ragged_dot, jax.lax.ragged_dot)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
