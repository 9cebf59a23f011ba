import jax
import numpy as np
import pytest

from bitfold.models.families.delta_rule import delta_rule


@pytest.mark.parametrize("tokens", [1, 75])
@pytest.mark.parametrize("keys_repeat", [False, True])
def test_chunks_give_what_the_recurrence_does(tokens, keys_repeat):
    rng, shape = np.random.default_rng(0), (2, tokens, 3)
    q, k, v = (rng.normal(size=(*shape, size)) for size in (5, 5, 7))
    g, beta = -(rng.exponential(size=shape) ** 4), rng.random(shape)
    if keys_repeat:  # The worst case for the triangular system.
        k[:], g[:], beta[:] = k[:, :1], 0, 1
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    state = rng.normal(size=(2, 3, 5, 7))
    y, last = jax.jit(delta_rule)(state, q, k, v, g, beta)
    for t in range(tokens):
        state = state * np.exp(g[:, t, :, None, None])
        error = v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + np.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        np.testing.assert_allclose(y[:, t], np.einsum("bhk,bhkv->bhv", q[:, t], state), atol=3e-4)
    np.testing.assert_allclose(last, state, atol=3e-4)
