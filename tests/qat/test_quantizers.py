import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from bitfold import qat

X = np.random.default_rng(0).normal(size=(40, 6)).astype(np.float32)
KINDS = [qat.Uniform, qat.LSQ, qat.StepRange, qat.DuQ]


def slope(x, **options):
    return jax.grad(lambda x: qat.round(x, **options).sum())(x)


@pytest.mark.parametrize(("rule", "deviation"), [("normal_noise", 1), ("uniform_noise", 12**-0.5)])
def test_a_noise_rule_draws_from_its_key(rule, deviation):
    x = jnp.zeros(20_000)
    first, second = (slope(x, rule=rule, scale=0.5, key=jax.random.key(k)) for k in (0, 1))
    np.testing.assert_allclose([first.mean(), first.std()], [1, 0.5 * deviation], rtol=0.02)
    assert (first != second).mean() > 0.99
    with pytest.raises(ValueError, match="key="):
        qat.round(x, rule)


def test_off_is_the_identity_both_ways_and_linear_rules_have_a_forward_mode():
    np.testing.assert_array_equal(qat.round(X, "off"), X)
    np.testing.assert_array_equal(slope(X, rule="off", scale=0.3), 1)
    _, tangent = jax.jvp(lambda x: qat.round(x, "psgd", 0.3), (X,), (np.ones_like(X),))
    np.testing.assert_allclose(tangent, slope(X, rule="psgd", scale=0.3))
    assert jax.grad(lambda scale: qat.round(X, scale=scale).sum())(0.3) == 0


def test_ranges_are_never_zero_and_any_axis_may_hold_channels():
    assert qat.find_range(np.array([-5.0, 0.0])) == 5
    np.testing.assert_array_equal(qat.find_range(np.array([[0.0, 0], [1, -3]]), axes=1), [[1], [3]])
    assert qat.find_range(np.array([1.0, -3]), "mean") == 4
    start = qat.StepRange().calibrate(np.zeros(4, np.float32))
    assert start.step_bounds[0] < start.step and start.range_bounds[0] < start.range


@pytest.mark.parametrize("kind", KINDS)
def test_bad_quantizers_say_what_to_do(kind):
    for bits in (1, 25, 2.5):
        with pytest.raises(ValueError, match="2 to 24 bits"):
            kind(bits=bits)
    with pytest.raises(ValueError, match=r"not calibrated.*calibrate\(x\)"):
        kind()(X)
    with pytest.raises(ValueError, match="Unknown rounding rule"):
        kind(rule="acos")
    with pytest.raises(ValueError, match="packable=True"):
        kind().calibrate(X).pack(X)
    with pytest.raises(ValueError, match=r"axes=\(0,\)"):
        kind(packable=True, axes=1).calibrate(X).pack(X)


def test_duq_may_be_the_identity_and_unsigned_passes_nothing_negative():
    np.testing.assert_array_equal(qat.DuQ(bits=-1)(X), X)
    assert qat.DuQ(signed=False).calibrate(X)(X).min() == 0


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_step_that_is_pushed_past_zero_stays_positive_in_use(kind):
    q = jax.tree.map(lambda _: jnp.float32(1e-3), kind().calibrate(X))
    adam = optax.adam(1e-2)

    def update(carry, _):
        q, state = carry
        updates, state = adam.update(jax.tree.map(jnp.ones_like, q), state)
        q = optax.apply_updates(q, updates)
        return (q, state), jax.value_and_grad(lambda q, x: jnp.square(q(x) - X).sum(), (0, 1))(q, X)

    (q, _), seen = jax.lax.scan(update, (q, adam.init(q)), length=100)
    assert max(jax.tree.leaves(q)) < 0 < q.grid()[0]
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(seen))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_packed_weights_are_the_trained_ones_bit_for_bit(kind, dtype):
    q = kind(bits=4, axes=0, calibration="gaussian", packable=True).calibrate(X)
    q = jax.tree.map(lambda leaf: leaf * 0.83, q)
    step, _ = q.grid()
    w = jnp.concatenate([X, step * (np.arange(-9, 9, dtype="f4")[:, None] + 0.5)]).astype(dtype)
    packed = q.pack(w)
    np.testing.assert_array_equal(packed.unpack()[1].T, step)
    for fake in (q(w), jax.jit(lambda q, w: q(w))(q, w), jax.jit(q.__call__)(w)):
        assert np.asarray(fake).tobytes() == np.asarray(packed.dequantize()).tobytes()


def test_a_penalty_brings_learned_widths_down_to_their_budget():
    model = {name: qat.StepRange(bits=6, calibration="max").calibrate(X) for name in "abcd"}
    budget = 4 * 3.5 * X.size / 8000
    optimizer = optax.chain(
        qat.penalize_size(
            model, optax.linear_schedule(0, 1, 10), weight_budget=budget, weight_lambda=1e3
        ),
        qat.constrain(optax.adam(optax.cosine_decay_schedule(2e-2, 300)), model),
    )

    def loss(model):
        return sum(
            c * jnp.square(q(X) - X).mean()
            for c, q in zip((1, 4, 16, 64), model.values(), strict=True)
        )

    def update(carry, _):
        updates, state = optimizer.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    (model, _), _ = jax.lax.scan(update, (model, optimizer.init(model)), length=300)
    weights, activations = qat.sizes(model)
    assert weights.sum() / 8000 == pytest.approx(budget, rel=0.08) and not activations.size
    assert weights[0] < weights[3]


def test_a_penalty_without_a_budget_or_a_mode_is_refused():
    model = qat.StepRange().calibrate(X)
    with pytest.raises(ValueError, match="needs a weight_budget"):
        qat.penalize_size(model)
    with pytest.raises(ValueError, match="Use sum or max"):
        qat.penalize_size(model, activation_budget=1, mode="mean")
    with pytest.raises(ValueError, match="not calibrated"):
        qat.constrain(optax.sgd(1), dataclasses.replace(model, step=None))


def test_masks_remove_the_smallest_weights_of_each_layer_or_of_all():
    weights = {"a": jnp.arange(1.0, 101), "b": -jnp.arange(101.0, 111)}
    for per_layer, expected in ((True, [29, 2]), (False, [31, 0])):
        masks = qat.pruning_masks(weights, 0.29, per_layer=per_layer)
        for mask, count in zip(masks.values(), expected, strict=True):
            np.testing.assert_array_equal(mask, np.arange(mask.size) >= count)


@pytest.mark.slow
def test_backward_quantizers_are_calibrated_on_what_they_meet():
    w, g, two = X[:6] / 3, X[::-1].copy(), qat.Uniform(bits=2)
    scheme = qat.Scheme(backward_quantizers={"cotangent_for_input": two, "backward_input": two})
    to_x, to_w = jax.vjp(lambda x, w: qat.dense(scheme, x, w), X, w)[1](g)
    np.testing.assert_allclose(to_x, two.calibrate(g)(g) @ w.T, atol=1e-5)
    np.testing.assert_allclose(to_w, two.calibrate(X)(X).T @ g, atol=1e-4)
    with pytest.raises(ValueError, match="key="):
        qat.dense(qat.Scheme(noise={"forward_input": 0.1}), X, w)
    with pytest.raises(ValueError, match="no site 'input'"):
        qat.Scheme(noise={"input": 0.1})


@pytest.mark.parametrize("kind", [qat.LSQ, qat.DuQ])
def test_a_step_below_zero_still_rounds(kind):
    q = kind().calibrate(X)
    np.testing.assert_array_equal(jax.tree.map(jnp.negative, q)(X), q(X))
