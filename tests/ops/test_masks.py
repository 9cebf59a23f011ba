import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import bernoulli

KEY = jax.random.key(0)


@pytest.mark.parametrize("stateful", [False, True])
def test_rates_are_unbiased_in_bf16_and_exact_at_the_ends(stateful):
    p = jnp.array([[0], [0.001], [0.9], [1]], jnp.bfloat16)
    rates = np.mean(np.asarray(bernoulli(KEY, p, (4, 2_000_000), stateful=stateful)), 1)
    assert (rates[0], rates[3]) == (0, 1)
    np.testing.assert_allclose(rates[1], 0.001, rtol=0.1)
    np.testing.assert_allclose(rates[2], float(p[2, 0]), atol=1e-3)


def test_a_key_decides_the_mask():
    keys, p = jax.random.split(KEY), np.full(200, 0.5)
    masks = jax.vmap(bernoulli, (0, None))(keys, p)
    np.testing.assert_array_equal(masks[1], bernoulli(jax.random.key_data(keys[1]), shape=[200]))
    assert 70 < (masks[0] != masks[1]).sum() < 130
