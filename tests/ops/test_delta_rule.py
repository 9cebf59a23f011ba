import jax
import numpy as np
import pytest

from bitfold.ops.delta_rule import delta_rule


def operands(tokens, keys=5, values=7, keys_repeat=False):
    rng, shape = np.random.default_rng(0), (2, tokens, 3)
    q, k, v = (rng.normal(size=(*shape, size)) for size in (keys, keys, values))
    g, beta = -(rng.exponential(size=shape) ** 4), rng.random(shape)
    if keys_repeat:  # The worst case for the triangular system.
        k[:], g[:], beta[:] = k[:, :1], 0, 1
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    return [x.astype("f4") for x in (rng.normal(size=(2, 3, keys, values)), q, k, v, g, beta)]


def compiled(*args):
    return jax.jit(lambda *args: delta_rule(*args))(*args)  # Traced anew, for the path in use.


@pytest.mark.parametrize(("tokens", "keys_repeat"), [(1, False), (75, False), (75, True)])
def test_every_path_gives_what_the_recurrence_does(path, tokens, keys_repeat):
    y, last = compiled(*operands(tokens, 5, 87, keys_repeat))
    state, q, k, v, g, beta = (x.astype("f8") for x in operands(tokens, 5, 87, keys_repeat))
    for t in range(tokens):
        state = state * np.exp(g[:, t, :, None, None])
        error = v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + np.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        np.testing.assert_allclose(y[:, t], np.einsum("bhk,bhkv->bhv", q[:, t], state), atol=3e-4)
    np.testing.assert_allclose(last, state, atol=3e-4)


def test_padding_leaves_the_state_as_it_is(path):
    state, q, k, v, g, beta = operands(3)
    np.testing.assert_array_equal(compiled(state, q, k, v, 0 * g, 0 * beta)[1], state)


def test_the_kernel_maps_and_differentiates_as_the_definition_does(monkeypatch):
    state, *others = operands(1)

    def run():
        def total(state):
            return sum((x**2).sum() for x in delta_rule(state, *others))

        states = np.stack([state, 2 * state])
        return jax.jit(jax.vmap(total))(states), jax.jit(jax.grad(total))(state)

    found = run()
    monkeypatch.setenv("BITFOLD_KERNELS", "jax")
    for ours, expected in zip(found, run(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5, atol=1e-5)
