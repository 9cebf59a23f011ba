import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import vq


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


X, CODES, PADDINGS = normal(3, 5, 4), normal(9, 2, 2), np.arange(15).reshape(3, 5) % 4 // 3
QUANTIZERS = {
    "rotated": lambda x, p: vq.quantize(x, CODES, p, beta=1, rotate=True, normalize_inputs=True),
    "random": lambda x, p: vq.random_projection(x, normal(4, 4), CODES, p),
    "gumbel": lambda x, p: vq.gumbel(
        x, normal(4, 9), normal(9), CODES[:, 0], p, temperature=1, key=jax.random.key(0)
    ),
    "residual": lambda x, p: vq.residual([QUANTIZERS["rotated"]] * 2, x, p),
    "fsq": vq.FSQ([8, 5, 5, 2]),
    "lfq": vq.LFQ(4),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_padded_frames_may_hold_anything_and_bf16_stays_bf16(name):
    def objective(x, paddings):
        result = QUANTIZERS[name](x, paddings)
        return result.vectors.astype("f4").sum() + result.loss, result

    run = jax.jit(jax.grad(objective, has_aux=True))
    filled = (
        np.where(PADDINGS[..., None], fill, X).astype(jnp.bfloat16) for fill in (0, 1e6, np.nan)
    )
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (gradient, result), *others = (run(x, PADDINGS) for x in filled)
        _, empty = run(X.astype(jnp.bfloat16), 0 * PADDINGS + 1)
    for other in others:
        assert jax.tree.all(jax.tree.map(jnp.array_equal, other, (gradient, result)))
    padded = PADDINGS == 1
    assert (result.ids[padded] == -1).all() and (result.ids[~padded] >= 0).all()
    assert not result.vectors[padded].any() and not gradient[padded].any()
    assert (result.ids.dtype, result.vectors.dtype) == (jnp.int32, jnp.bfloat16)
    assert (empty.loss, *empty.usage[:4]) == (0, 0, 1, 0, 0)


def test_the_rotation_trick_turns_gradients_as_it_turns_the_input():
    x, code = normal(4), normal(1, 4)
    slope = jax.jit(jax.jacobian(lambda x: vq.quantize(x, code, beta=1, rotate=True).vectors))
    np.testing.assert_allclose(slope(x) @ x, code[0], atol=1e-5)
    np.testing.assert_allclose(
        slope(x).T @ slope(x), np.eye(4) * np.sum(code**2) / (x @ x), atol=1e-5
    )
    assert np.linalg.det(slope(x)) > 0 and (slope(0 * x) == np.eye(4)).all()


def test_usage_is_averaged_by_frames():
    few, many = (vq.Usage(*np.float32(row)) for row in ([0.2, 2, 1, 1, 2], [0.6, 6, 3, 6, 1]))
    np.testing.assert_allclose(vq.Usage.mean([few, many]), [0.5, 5, 2.5, 8 / 3, 3], rtol=1e-6)


@pytest.mark.parametrize("scalar", [vq.FSQ([8, 5, 2, 255]), vq.FSQ([2**16, 2**15]), vq.LFQ(31)])
def test_codes_encode_back_to_their_ids(scalar):
    ids = np.linspace(0, scalar.size - 1, 20400).round().astype(np.int32)
    result = jax.jit(lambda ids: scalar(scalar.decode(ids)))(ids)
    np.testing.assert_array_equal(result.ids, ids)
    np.testing.assert_allclose(result.usage[:2], [20400 / scalar.size, 20400], rtol=1e-3)
    assert not scalar.decode(-1).any() and scalar.encode(np.nan * result.vectors[0]) == -1


def test_scalar_quantizers_choose_the_nearest_code():
    for scalar in (vq.FSQ([8, 5, 5, 2]), vq.LFQ(4)):
        expected = vq.nearest(X, scalar.decode(np.arange(scalar.size)))
        np.testing.assert_array_equal(scalar.encode(X), expected)


def test_lfq_has_the_entropies_of_the_softmax_over_all_codes():
    x, codes = normal(20, 5), np.float32(list(itertools.product([-1, 1], repeat=5)))
    chances = jax.nn.softmax(-np.square(x[:, None] - codes).sum(-1) / 2)
    extras, entropy = jax.jit(vq.LFQ(5, temperature=2))(x).extras, jax.scipy.special.entr
    np.testing.assert_allclose(extras["frame_entropy"], entropy(chances).sum(1).mean(), rtol=1e-5)
    np.testing.assert_allclose(extras["batch_entropy"], entropy(chances.mean(0)).sum(), rtol=1e-5)


def test_mistakes_name_their_cause():
    mistakes = {
        "needs 4 features, not 3": lambda: vq.quantize(X[..., :3], CODES, beta=1),
        r"needs paddings \(3, 5\)": lambda: vq.quantize(X, CODES, PADDINGS.T, beta=1),
        r"projection must be \(4, 4\)": lambda: vq.random_projection(X, normal(4, 3), CODES),
        "Pass key=": lambda: vq.gumbel(X, normal(4, 2, 9), normal(2, 9), CODES, temperature=1),
        "an id for each group": lambda: vq.decode(np.zeros(3, int), CODES),
        "ids must be integers": lambda: vq.decode(np.zeros(2), CODES),
        "ids are int32": lambda: vq.FSQ([8] * 11),
        "at least 2, not 1": lambda: vq.FSQ([1, 5]),
        r"x must be \[\.\.\., 3\]": lambda: vq.LFQ(3)(X),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
