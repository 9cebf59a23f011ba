import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bitfold
from bitfold import Format, qat, quantize, trainable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), jnp.float32)


X, W = normal(16, 72), normal(72, 20) / 8


def linear(w):
    return functools.partial(lambda w, x, show=False: w if show else x @ w, w)


def nudged(student):
    """As if it had trained: every leaf moves a little."""
    return jax.tree.map(lambda leaf: leaf * 1.013 + 0.02 * (leaf == 0), student)


def same_bits(a, b):
    return a.dtype == b.dtype and np.asarray(a).tobytes() == np.asarray(b).tobytes()


@jax.jit(static_argnums=(1, 2, 3))
def fit(student, loss, rate=1e-2, steps=40):
    adam = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def update(carry, _):
        value, gradients = jax.value_and_grad(loss)(carry[0])
        updates, state = adam.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), state), value

    (student, _), losses = jax.lax.scan(update, (student, adam.init(student)), length=steps)
    return student, losses


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("int4", "float32"),
        ("int4", "bfloat16"),
        ("int2/asym/scaled", "float32"),
        ("bell4/g64/rotated", "bfloat16"),
        ("int3/affine", "float32"),
        ("trellis3/g64", "float32"),
        ("ternary/row", "float32"),
        ("mxfp4", "float32"),
        ("nvfp4", "float32"),
        ("fp8", "float32"),
    ],
)
def test_packed_weights_are_the_trained_ones_bit_for_bit(format, dtype):
    student = nudged(trainable(linear(W.astype(dtype)), format, X))
    if format == "int4":  # Put half the weights exactly between two levels.
        scales = quantize(student).model.args[0].unpack()[1].astype("f4")
        steps = jnp.repeat(scales, 32, axis=1).T[:72]
        halves = steps * (jnp.floor(W / steps) + 0.5)
        student.model = jax.tree.map(lambda w: w.at[::2].set(halves[::2]), student.model)
    packed = quantize(student).model.args[0]
    assert packed.format == Format.parse(format, "float")
    assert jnp.abs(packed.dequantize() - W).mean() < 0.06
    assert same_bits(student(X, True), packed.dequantize())
    assert same_bits(jax.jit(lambda s: s(X, True))(student), packed.dequantize())
    if format == "int4":
        with jax.disable_jit():
            assert same_bits(student(X, True), packed.dequantize())
        assert (packed.unpack()[1] != bitfold.pack(W.astype(dtype), format).unpack()[1]).all()


def test_a_student_starts_as_the_quantized_model_and_beats_it():
    x = normal(256, 8) @ normal(8, 72)
    start = quantize(linear(W), "int2/rotated", x * 0, activations="float")
    student = trainable(start, None, x)
    assert same_bits(student(x, True), start.model.args[0].dequantize())
    student, losses = fit(student, lambda s: jnp.square(s(x) - x @ W).mean())
    assert jnp.square(quantize(student)(x) - x @ W).mean() < 0.3 * losses[0]


def test_a_bare_dict_trains_rounded_and_weight_decay_spares_its_zero_points():
    def apply(params, x):
        return x @ params["w"] + params["b"]

    params = {"w": W, "b": normal(20)}
    student = trainable(params, "int2/asym", X, call=apply)
    packed = quantize(student).model["w"]
    for y in (apply(student, X), bitfold.intercept(apply)(student, X)):
        np.testing.assert_allclose(y, X @ packed.dequantize() + params["b"], atol=1e-5)
    with pytest.raises(TypeError, match="bypass the student's rounding"):
        student.items()
    decayed = jax.jit(lambda s: jax.tree.map(lambda x: x / 4, s), donate_argnums=0)(student)
    np.testing.assert_array_equal(quantize(decayed).model["w"].zeros, packed.zeros)
    assert not params["b"].is_deleted()


def test_steps_that_are_pushed_down_stay_positive_and_zero_weights_learn():
    student = trainable(linear(0 * W), "int4", X, activations="int4")
    pushed = jax.tree.map(lambda leaf: jnp.where(leaf == 0, -1e3, leaf), student)
    loss = jax.jit(jax.value_and_grad(lambda s: jnp.square(s(X) - X @ W).mean()))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(loss(pushed)))
    packed = quantize(pushed).model.args[0]
    assert (packed.unpack()[1] > 0).all() and packed.input_grid[0, 0] > 0
    assert jnp.abs(loss(student)[1].model.args[0]).min() > 0


@jax.custom_vjp
def custom(x, w):
    return x @ w


custom.defvjp(lambda x, w: jax.vjp(jnp.matmul, x, w), lambda backward, g: backward(g))


def everything(p, ids):
    x = p["table"][ids]
    x = jax.lax.conv_general_dilated(x, p["conv"], (1,), "SAME", None, None, ("NWC", "OIW", "NWC"))
    x = jax.nn.relu(x).reshape(-1, 32)
    x, _ = jax.lax.scan(jax.checkpoint(lambda x, w: (x + jnp.tanh(x @ w), None)), x, p["layers"])
    x += jax.lax.ragged_dot(x, p["experts"], jnp.array([5, 19]))
    x += custom(x, p["custom"]) + x @ jax.lax.stop_gradient(p["frozen"])
    return x @ p["table"].T


SHAPES = {"table": (20, 32), "conv": (32, 32, 3), "layers": (2, 32, 32), "experts": (2, 32, 32)}
SHAPES |= {"custom": (32, 32), "frozen": (32, 32)}
EVERYTHING = functools.partial(
    everything, {name: normal(*s, seed=i) / 6 for i, (name, s) in enumerate(SHAPES.items())}
)
IDS = np.arange(24).reshape(2, 12) % 20


@pytest.mark.slow
@pytest.mark.parametrize("activations", ["int8", "int8/fixed"])
def test_rounded_activations_deploy_exactly_and_keep_the_gradients(activations, tmp_path):
    student = trainable(EVERYTHING, "int4", IDS, activations=activations)
    bitfold.save(tmp_path / "model", quantize(student))
    deployed = bitfold.load(tmp_path / "model", EVERYTHING)
    run = jax.jit(jax.value_and_grad(lambda s: (jnp.sin(y := s(IDS)).sum(), y), has_aux=True))
    (_, y), ours = run(student)
    np.testing.assert_allclose(deployed(IDS), y, atol=1e-6)

    (_, unrounded), theirs = run(trainable(EVERYTHING, "int4", IDS))
    assert 0 < jnp.linalg.norm(y - unrounded) < 0.05 * jnp.linalg.norm(y)
    for name, expected in theirs.model.args[0].items():
        error = jnp.linalg.norm(ours.model.args[0][name] - expected)
        assert error <= 0.15 * jnp.linalg.norm(expected) and (error > 0) == (name != "frozen")


@pytest.mark.slow
def test_an_activation_step_has_the_gradient_of_lsq():
    student = trainable(linear(W), "int8", X, activations="int3")
    packed = quantize(student).model.args[0]
    step, lowest = packed.input_grid[0]

    def by_hand(step):
        codes = qat.round(jnp.clip(X / step, lowest, lowest + 7), "ste")
        return jnp.sin(step * codes @ packed.dequantize()).sum()

    value, gradients = jax.value_and_grad(lambda s: jnp.sin(s(X)).sum())(student)
    (steps,) = gradients._bitfold_steps.weights.values()
    expected, slope = jax.value_and_grad(by_hand)(step)
    np.testing.assert_allclose([value, steps.input_learned[0]], [expected, 4 * step * slope], 1e-3)
    assert quantize(trainable(quantize(student), None, 0 * X))(X).tolist() == student(X).tolist()


def test_learned_widths_go_where_they_matter_and_fill_the_budget():
    def sums(weights, x):
        return sum(c * x @ w for c, w in zip((0.1, 1, 10), weights, strict=True))

    x, weights = normal(512, 128), [normal(128, 32, seed=seed) / 8 for seed in range(3)]
    student = trainable(functools.partial(sums, weights), bitfold.Budget(4.2), x)
    student, _ = fit(student, lambda s: jnp.square(s(x) - sums(weights, x)).mean(), 3e-3)
    deployed = quantize(student)
    np.testing.assert_allclose(deployed(x), student(x), atol=1e-4)
    low, middle, high = (w.format.bits for w in bitfold.report(deployed).weights)
    assert low <= middle < high and 4.0 < bitfold.report(deployed).bits_per_weight <= 4.2


def test_an_equinox_student_with_tied_weights_trains_with_plain_jax():
    mlp = eqx.nn.MLP(72, 72, 72, 1, key=jax.random.key(0))
    mlp = eqx.tree_at(lambda m: m.layers[1].weight, mlp, mlp.layers[0].weight)
    rounding = functools.partial(qat.round, rule="ewgs")
    student = trainable(mlp, "int3", X[0], rounding=rounding)
    student, losses = fit(student, lambda s: jnp.square(jax.vmap(s)(X) - X).mean())
    deployed = quantize(student)
    assert losses[-1] < 0.5 * losses[0]
    np.testing.assert_allclose(deployed.layers[1](X[0]), student.layers[1](X[0]), atol=1e-5)
    assert deployed.model.layers[0].weight is deployed.model.layers[1].weight


class Normed(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(72, 20, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(20, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.norm(nnx.remat(lambda m, x: m(x))(self.linear, x))


def test_an_nnx_student_keeps_its_state_and_trains_with_nnx():
    model = Normed()
    student = trainable(model, "int2", X)
    student(X)
    np.testing.assert_array_equal(student.model.linear.kernel[...], model.linear.kernel[...])
    assert student.model.norm.mean[...].any() and not model.norm.mean[...].any()
    optimizer = nnx.Optimizer(student, optax.adam(1e-2), wrt=nnx.Param)
    before = quantize(student).model.linear.kernel.get_value().scales

    @nnx.jit
    def step(student, optimizer):
        loss, gradients = nnx.value_and_grad(lambda s: jnp.square(s(X) - X @ W).mean())(student)
        optimizer.update(student, gradients)
        return loss

    losses = [step(student, optimizer) for _ in range(20)]
    student.eval()
    deployed = quantize(student)
    np.testing.assert_allclose(deployed(X), student(X), atol=1e-5)
    assert losses[-1] < 0.5 * losses[0]
    assert (deployed.model.linear.kernel.get_value().scales != before).any()


def test_mistakes_with_students_say_what_to_do():
    model, student = linear(W), trainable(linear(W), "int4", X)
    noisy = functools.partial(qat.round, rule="normal_noise")
    mistakes = {
        "needs a format": lambda: trainable(model, None, X),
        "Unknown format 'int1'": lambda: trainable(model, "int1", X),
        "Pass key=": lambda: trainable(model, "int4", X, rounding=noisy),
        "batch of real inputs": lambda: trainable(model, "int4", 0 * X, activations="int4"),
        "cannot be rotated": lambda: trainable(model, "int4/rotated", X, activations="int4"),
        "a student already": lambda: trainable(student, "int4", X),
        r"quantize\(student\) alone": lambda: quantize(student, "int4", X),
        r"bitfold\.trainable": lambda: quantize(model, "int4", X, activations="int4"),
        "has diverged": lambda: quantize(jax.tree.map(lambda x: x * np.nan, student)),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_lora_has_the_values_and_gradients_of_the_merged_weights():
    qmodel = quantize(EVERYTHING, "int4", IDS, activations="float")
    factors = qat.lora_factors(jax.random.key(0), qmodel, 2, lambda path: path != "frozen")
    factors = jax.tree.map(lambda x: x + 0.03 * normal(*x.shape), factors)

    def merged(factors):
        weights = {path: w.dequantize() for path, w in qmodel.model.args[0].items()}
        for path in SHAPES.keys() - {"frozen"}:
            change = 2 * factors[f"{path}.a"] @ factors[f"{path}.b"]
            weights[path] += change.T.reshape(SHAPES[path]) if path in ("table", "conv") else change
        return jnp.sin(everything(weights, IDS)).sum()

    ours = jax.value_and_grad(lambda f, q: jnp.sin(qat.with_lora(q, f, 2)(IDS)).sum())
    found, expected = jax.jit(ours)(factors, qmodel), jax.jit(jax.value_and_grad(merged))(factors)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * jnp.abs(b).max())


def test_a_model_with_lora_factors_is_saved_whole_and_merges(tmp_path):
    qmodel = quantize(EVERYTHING, "int4", IDS, activations="float")
    factors = qat.lora_factors(jax.random.key(0), qmodel, 2, lambda path: path != "frozen")
    adapted = qat.with_lora(qmodel, jax.tree.map(lambda x: x + 0.03 * normal(*x.shape), factors))
    bitfold.save(tmp_path / "model", adapted)
    loaded, expected = bitfold.load(tmp_path / "model", EVERYTHING), adapted(IDS)
    np.testing.assert_array_equal(loaded(IDS), expected)
    assert bitfold.report(loaded) == bitfold.report(adapted)

    with pytest.warns(UserWarning, match="round the fine-tune away"):
        bitfold.dequantize(loaded)
    merged = qat.merge_lora(loaded)
    formats = {row.path: row.format.grid for row in bitfold.report(merged).weights}
    assert formats == dict.fromkeys(SHAPES, "int8") | {"frozen": "int4"}
    assert abs(merged(IDS) - expected).max() < 0.2 * abs(qmodel(IDS) - expected).max()


def test_lora_keeps_no_float_weights_for_the_backward_pass():
    def two(weights, x):
        return jnp.tanh(x @ weights[0]) @ weights[1]

    x = normal(4, 256)
    qmodel = quantize(functools.partial(two, list(normal(2, 256, 256))), "int4", x)
    factors = qat.lora_factors(jax.random.key(0), qmodel, 4)
    y, backward = jax.vjp(lambda factors: qat.with_lora(qmodel, factors)(x), factors)
    np.testing.assert_array_equal(y, qmodel(x))
    floats = [x.size for x in jax.tree.leaves(backward) if x.dtype == jnp.float32]
    assert sum(floats) < 256 * 256 / 4
