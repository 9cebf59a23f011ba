import collections
import dataclasses
import functools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import Budget, Format, awq, gptq, quantize, report, rtn
from bitfold.ptq.budget import ROTATED_ERRORS
from bitfold.ptq.encoding import SINGULAR, UNREACHED, encode
from bitfold.ptq.statistics import Statistics
from bitfold.transform.planning import Target

# Some tests make a model far off on purpose, or close over a matrix. Those warnings have their own.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",
    "ignore:.*1 of 2 matrices not",
    "ignore:On the example",
    "ignore:The call closes over",
)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def correlated(*lead, seed=0):
    return normal(*lead, 8, seed=seed) @ normal(8, 64) / 3 + 0.1 * normal(*lead, 64, seed=seed)


W = normal(2, 64, 64) / 8
BATCHES = [correlated(4, 256, seed=seed) for seed in range(1, 5)]
X = correlated(4, 256)
linear = functools.partial(lambda w, x: x @ w, W[0])


def error(qmodel, model, x=X):
    expected = model(x)
    return float(jnp.linalg.norm(qmodel(x) - expected) / jnp.linalg.norm(expected))


def layer(x, w):
    return x + jnp.tanh(x @ w)


@jax.custom_vjp
def custom_layer(x, w):
    return layer(x, w)


custom_layer.defvjp(lambda x, w: jax.vjp(layer, x, w), lambda backward, g: backward(g))

MODELS = {
    "jit": lambda w, x: jax.jit(layer)(x, w[1]),
    "scan": lambda w, x: jax.lax.scan(lambda x, w: (layer(x, w), None), x, w)[0],
    "remat": lambda w, x: jax.checkpoint(layer)(x, w[1]),
    "custom derivative": lambda w, x: custom_layer(x, w[1]),
    "frozen": lambda w, x: jax.lax.stop_gradient(layer(x, w[1])),
    "heads": lambda w, x: jnp.einsum("btd,hdf->bthf", x, w),
    "experts": lambda w, x: jax.lax.ragged_dot(x.reshape(-1, 64), w, jnp.array([400, 624])),
    "convolution": lambda w, x: jax.lax.conv_general_dilated(
        x, w, [1], "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_gptq_clearly_beats_rounding_wherever_the_layer_is(name):
    model = functools.partial(MODELS[name], W)
    format = "int4/rotated" if name in ("scan", "heads", "experts") else "int4"
    calibrated = quantize(model, format, X, method=gptq(iter(BATCHES)))
    assert error(calibrated, model) < 0.7 * error(quantize(model, format, X), model)


def test_a_model_that_cannot_be_differentiated_is_calibrated_forwards():
    def loop(w, x):
        return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] @ w), (0, x))[1]

    model = functools.partial(loop, W[0])
    with pytest.warns(UserWarning, match="cannot be differentiated"):
        calibrated = quantize(model, "int4", X, method=gptq(BATCHES))
    assert error(calibrated, model) < 0.7 * error(quantize(model, "int4", X), model)


@pytest.mark.parametrize(
    "format",
    [
        "int2/asym",
        "int3/row/rotated",
        "int8",
        "nl4/scaled",
        "nf4",
        "mxfp4",
        "nvfp4/scaled",
        "int3/affine",
        "trellis3/row/rotated",
        "fp8",
        "ternary",
    ],
)
def test_gptq_serves_every_kind_of_format(format):
    options = {"activations": "float"}
    calibrated = quantize(linear, format, X, method=gptq(BATCHES), **options)
    assert error(calibrated, linear) < 0.7 * error(quantize(linear, format, X, **options), linear)
    assert report(calibrated).weights[0].error == pytest.approx(error(calibrated, linear), rel=0.1)


def test_errors_move_away_from_the_outputs_that_matter():
    model = functools.partial(lambda w, x: x @ w @ normal(64, 4), W[0])
    batches, x = [normal(4, 256, 64, seed=seed) for seed in (1, 2, 3)], normal(4, 256, 64)
    calibrated = quantize(model, "int4", x, method=gptq(batches))
    assert error(calibrated, model, x) < 0.7 * error(quantize(model, "int4", x), model, x)


def test_a_tied_table_is_calibrated_for_both_its_uses():
    model = functools.partial(
        lambda t, ids: t[ids] @ (normal(64, 4) @ normal(4, 64)) @ t.T, normal(300, 64) / 32
    )
    ids, *batches = np.random.default_rng(0).integers(300, size=(5, 512))
    calibrated = quantize(model, "int4", ids, method=gptq(batches))
    assert error(calibrated, model, ids) < 0.7 * error(quantize(model, "int4", ids), model, ids)


def test_a_layer_that_calibration_never_reached_is_reported():
    def branches(w, x):
        return jax.lax.cond(x.max() < 1e9, lambda: x @ w["used"], lambda: x @ w["spare"])

    model = functools.partial(branches, {"used": W[0], "spare": W[1]})
    with pytest.warns(UserWarning, match=f"spare: {UNREACHED}"):
        calibrated = quantize(model, "int4", X, method=gptq(BATCHES))
    assert {w.path: w.note for w in report(calibrated).weights} == {"used": "", "spare": UNREACHED}


def test_a_singular_hessian_gives_finite_weights_and_the_count_is_said():
    x = normal(8, 64)
    x[:, 0], x[:, 1] = 0, x[:, 2]
    plain = error(quantize(linear, "int4", x), linear)
    for data, message in ((x, "only 8 rows, for 64 inputs"), (0 * x, UNREACHED)):
        with pytest.warns(UserWarning, match=message):
            assert error(quantize(linear, "int4", x, method=gptq([data])), linear) < 2 * plain


def test_statistics_that_cannot_be_factored_fall_back_to_rounding():
    statistics = Statistics(10**6, 10 - 9 * np.eye(64, dtype="f4"), np.ones(64, "f4"))
    outcome = encode("w", Target(W[0], (0,)), bitfold.Format(), "gptq", {0: statistics})
    assert outcome.note == SINGULAR
    assert np.abs(outcome.packed.dequantize() - W[0]).max() < 0.05


@pytest.mark.parametrize("method", [rtn, awq])
def test_a_dead_channel_and_a_huge_one_leave_the_error_below_rounding(method):
    w, x = W[0].copy(), normal(512, 64)
    w[:, 3], x[:, 0], x[:, 1] = 0, 0, 1e4 * x[:, 1]
    model, options = functools.partial(linear.func, w), {"activations": "float"}
    calibrated = quantize(model, "int4", x, method=method([x]), **options)
    plain = error(quantize(model, "int4", x, **options), model, x)
    assert error(calibrated, model, x) < {rtn: 0.7, awq: 0.2}[method] * plain
    expected = Format.parse({rtn: "int4", awq: "int4/scaled"}[method], "float")
    assert report(calibrated).weights[0].format == expected


@pytest.mark.slow
def test_what_padding_holds_makes_no_difference():
    model = functools.partial(lambda w, x: layer(x + 1, w), W[0])
    mask = np.arange(256) < np.array([[256], [100], [0], [7]])

    def packed(fill):
        batches = [np.where(mask[..., None], X, fill), np.full_like(X, fill)]
        method = gptq(batches, masks=[mask, np.zeros_like(mask)])
        return jax.tree.leaves(quantize(model, "int4", X, method=method))

    for fill in (1e6, np.nan):
        jax.tree.map(np.testing.assert_array_equal, packed(fill), packed(0))
    with pytest.warns(UserWarning, match="only 7 rows"):
        quantize(model, "int4", X, method=gptq([X[3:]], masks=[mask[3:]]))


def test_padding_may_be_anything_in_a_waveform_or_under_a_norm():
    def network(w, wave):
        h = wave.reshape(4, -1, 64) @ w[0]
        return (h / jnp.maximum(jnp.linalg.norm(h, axis=-1, keepdims=True), 1e-12)) @ w[1]

    model, wave = functools.partial(network, W), X.reshape(4, -1)
    mask = np.arange(wave.shape[1]) < 64 * np.array([[256], [100], [0], [7]])
    first, second = (
        quantize(model, "int4", wave, method=gptq([np.where(mask, wave, fill)], masks=[mask]))
        for fill in (1e6, np.nan)
    )
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (first, second)))


def test_a_batch_may_be_a_named_tuple_or_keywords():
    expected = quantize(linear, "int4", X, method=gptq([X]))(X)
    graph = collections.namedtuple("Graph", "nodes edges")(X, 0)
    model = functools.partial(lambda w, graph: graph.nodes @ w, W[0])
    np.testing.assert_array_equal(
        quantize(model, "int4", graph, method=gptq([graph]))(graph), expected
    )
    np.testing.assert_array_equal(
        quantize(linear, "int4", x=X, method=gptq([{"x": X}]))(X), expected
    )


def test_a_budget_takes_a_weight_without_gradients_to_be_typical():
    def network(w, x):
        return (jax.lax.stop_gradient(x @ w[0]) + x @ w[1]) / 100

    model = functools.partial(network, list(W))
    frozen, free = report(quantize(model, Budget(4.5), X, method=gptq([X]))).weights
    assert frozen.format == free.format


def test_a_single_logit_still_gives_gradients():
    model = functools.partial(lambda t, ids: t[ids] @ normal(64, 1), W[0])
    ids = np.arange(256) % 64
    assert (
        report(quantize(model, "int4", ids, method=gptq([ids], logits=True))).weights[0].note == ""
    )


def test_a_matrix_with_too_many_inputs_for_its_statistics_is_rounded_and_reported(monkeypatch):
    for module in (bitfold.ptq.recorder, bitfold.ptq.encoding):
        monkeypatch.setattr(module, "MAX_INPUTS", 63)
    with pytest.warns(UserWarning, match="not calibrated, since it has over"):
        assert error(quantize(linear, "int4", X, method=gptq([X])), linear) < 0.15


@pytest.mark.skipif(sys.platform != "linux", reason="sets the affinity mask")
@pytest.mark.slow
def test_calibration_finishes_on_one_core():
    script = """
import functools, os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import bitfold, numpy as np
x = np.random.default_rng(0).standard_normal((512, 64), np.float32)
model = functools.partial(lambda w, x: x @ w, x[:64])
bitfold.quantize(model, "int4", x, method=bitfold.rtn([x] * 600))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


@pytest.mark.parametrize("bits", [2.6, 4.0, 8.5])
def test_a_budget_is_kept_and_goes_where_it_matters(bits):
    weights = {"loud": normal(64, 128), "quiet": normal(64, 128, seed=1)}
    model = functools.partial(lambda w, x: x @ w["loud"] + 0.2 * (x @ w["quiet"]), weights)
    summary = report(quantize(model, Budget(bits), X, method=gptq(BATCHES[:1], logits=bits == 4)))
    loud, quiet = summary.weights
    assert bits - 0.6 < summary.bits_per_weight <= bits
    assert loud.bytes > quiet.bytes or (bits != 4 and loud.bytes == quiet.bytes)


@pytest.mark.slow
def test_an_expert_that_few_rows_reach_borrows_the_statistics_of_the_others():
    def experts(w, x, sizes):
        return jax.lax.ragged_dot(x, w, sizes)

    model, x = jax.tree_util.Partial(experts, jnp.asarray(normal(3, 64, 21))), X.reshape(-1, 64)

    def errors(*sizes):
        method = gptq([(x, jnp.array(sizes))])
        packed = quantize(model, "trellis3/row", *method.batches[0], method=method).model.args[0]
        return np.linalg.norm(x @ np.asarray(packed.dequantize() - model.args[0]), axis=(1, 2))

    with pytest.warns(UserWarning, match="1 of 3 matrices not reached by calibration"):
        uneven = errors(len(x) - 3, 3, 0)
    assert (uneven < 1.4 * errors(*[len(x) // 3] * 3)).all()


@pytest.mark.slow
def test_a_budget_knows_the_error_of_each_format():
    w = normal(512, 64)
    errors = {
        name: np.square(bitfold.pack(w, name).dequantize() - w).mean() for name in ROTATED_ERRORS
    }
    assert errors == pytest.approx(ROTATED_ERRORS, rel=0.04)


def test_a_calibrated_model_survives_saving(tmp_path):
    calibrated = quantize(linear, "nl4/rotated", X, method=gptq(BATCHES[:1]))
    bitfold.save(tmp_path / "model", calibrated)
    loaded = bitfold.load(tmp_path / "model", like=linear)
    np.testing.assert_array_equal(loaded(X), calibrated(X))
    assert report(loaded) == report(calibrated)


@pytest.mark.parametrize(
    ("format", "method", "message"),
    [
        ("int4", "gptq", "must be bitfold.gptq"),
        ("int4", gptq([]), "no calibration batches"),
        ("int4", gptq(X), "in a list"),
        ("int4", gptq([X], masks=[]), "has no mask"),
        ("int4", gptq([X], masks=[np.ones(3)]), "shape"),
        ("int4", gptq([X * np.nan]), "not finite"),
        (Budget(4), gptq([X * np.nan]), "not finite"),
        (Budget(4), None, "needs data"),
        (Budget(2.2), gptq([X]), "at least 2.5 bits"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(format, method, message):
    with (
        warnings.catch_warnings(action="error"),
        pytest.raises((TypeError, ValueError), match=message),
    ):
        quantize(linear, format, X, method=method)


@pytest.mark.parametrize("bits", [2.0, 8.6, float("nan"), "4"])
def test_a_budget_out_of_range_is_refused(bits):
    with pytest.raises(ValueError, match=r"2\.1 to 8\.5"):
        Budget(bits)


def test_shrinkage_protects_the_channels_that_calibration_never_excited():
    quiet = [batch * np.where(np.arange(64) % 2, 1, 1e-3).astype("f4") for batch in BATCHES]
    plain, shrunk = (
        error(quantize(linear, "int4/rotated", X, method=method), linear)
        for method in (gptq(quiet), dataclasses.replace(gptq(quiet), shrinkage=1.0))
    )
    assert shrunk < 0.15 < plain
