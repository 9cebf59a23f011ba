"""The path of an accelerator, run on the CPU and compared with the host's."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import Budget, Format, gptq, models, quantize, report
from bitfold.models.compress import corpus, refitting
from bitfold.ptq import cholesky, encoding, placement
from bitfold.ptq import gptq as rounding
from bitfold.ptq.calibration import WholeModelStatistics
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.recorder import Tally
from bitfold.ptq.statistics import Statistics, moved
from bitfold.ptq.threads import for_each
from bitfold.transform.hooks import observed
from bitfold.transform.planning import Plan, Target

from ..models.checkpoints import TEXT, write_checkpoint
from .test_calibration import BATCHES, MODELS, W, X, correlated, error, linear, normal

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def without_the_host(accelerator, monkeypatch):
    def refuse(*_):
        pytest.fail("This runs on the host.")

    monkeypatch.setattr(observed, "call_on_host", refuse)
    monkeypatch.setattr(cholesky, "_on_host", refuse)
    monkeypatch.setattr(rounding.Feedback, "_on_host", refuse)


def gathered(model, batches):
    plan = Plan(model, None, batches[:1], {})
    source = WholeModelStatistics(plan, gptq(batches), tuple(batches[:1]), {}, StepCounter())
    ((found,),) = (each.values() for each in source.sweep(list(plan.targets)))
    return found


def assert_same_statistics(found, expected):
    assert found.keys() == expected.keys() != set()
    for ours, theirs in ((found[index], expected[index]) for index in found):
        assert (ours.rows, ours.has_gradients) == (theirs.rows, theirs.has_gradients)
        assert ours.unit == pytest.approx(theirs.unit, rel=1e-3)
        sums = [(each.inputs, each.columns, each.outputs) for each in (ours, theirs)]
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4 * b.max()), *sums)


def own_shard_map(w, x):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P("rows")}
    return jax.shard_map(lambda w, x: x @ w[0], mesh=mesh, **specs)(w, x) + x @ w[0]


def under_a_norm(w, x):
    h = x.at[0].set(0) @ w[0]
    return h / jnp.maximum(jnp.linalg.norm(h, axis=-1, keepdims=True), 1e-12)


def in_a_while_loop(w, x):
    return jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] @ w[1]), (0, x))[1]


USES = MODELS | {
    "some columns": lambda w, x: x @ w[1][:, 20:50],
    "an idle expert": lambda w, x: jax.lax.ragged_dot(x[0], w, jnp.array([0, 200])),
    "tied table": lambda w, x: w[1].T[jnp.abs(9 * x[..., 0]).astype(int)] @ w[1],
    "gradients that are not finite": under_a_norm,
    "a branch not taken": lambda w, x: jax.lax.cond(
        x.max() < 1e9, lambda: x @ w[0], lambda: x @ w[1]
    ),
    "shard_map": own_shard_map,
}
del USES["custom derivative"]  # No gradient reaches its weight, and the host counts its rows twice.
FAST_USES = "scan", "tied table"


@pytest.mark.parametrize("name", [name if name in FAST_USES else slow(name) for name in USES])
def test_the_sums_are_the_hosts(request, name):
    model = functools.partial(USES[name], W)
    expected = gathered(model, BATCHES[:2])
    request.getfixturevalue("accelerator")
    found = gathered(model, BATCHES[:2])
    assert_same_statistics(found, expected)
    assert all(placement.is_on_device(s.inputs) == s.has_gradients for s in found.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*1 of 2 matrices not", "ignore:.*cannot be differentiated")
@pytest.mark.parametrize("function", [MODELS["custom derivative"], in_a_while_loop])
def test_a_weight_without_gradients_is_still_calibrated(accelerator, function):
    model = functools.partial(function, W)
    calibrated = quantize(model, "int4", X, method=gptq(BATCHES))
    assert error(calibrated, model) < 0.7 * error(quantize(model, "int4", X), model)


def statistics_of(columns, depth, has_gradients=True):
    tally = Tally(columns, depth, has_gradients)
    x = normal(1200, 8) @ normal(8, depth) + normal(1200, depth)
    if has_gradients:
        tally.add_product(x, normal(1200, 5) @ normal(5, columns) + normal(1200, columns), 0)
    else:
        tally.add_inputs(x)
    return tally.statistics()


@pytest.mark.parametrize(
    ("format", "columns", "has_gradients"),
    [
        ("trellis3/row/rotated", 150, True),
        slow("int3/asym", 1100, True),
        slow("nvfp4/scaled", 37, True),
        slow("int3/affine", 600, False),
        slow("trellis2/row", 21, False),
    ],
)
def test_the_codes_are_the_hosts(accelerator, monkeypatch, format, columns, has_gradients):
    monkeypatch.setattr(rounding, "DEVICE_PIECE", 1)  # A piece is one block.
    target, found = (
        Target(normal(100, columns), (0,)),
        {0: statistics_of(columns, 100, has_gradients)},
    )
    ours, theirs = (
        encoding.encode("w", target, Format.parse(format), "gptq", moved(found, to_device))
        for to_device in (True, False)
    )
    # Sums in another order move a few codes, and those move others.
    assert (ours.packed.unpack()[0] == theirs.packed.unpack()[0]).mean() > 0.9
    assert ours.error == pytest.approx(theirs.error, rel=0.02)


def test_a_hessian_is_damped_until_it_factors_or_else_given_up():
    statistics = Statistics(10**6, np.eye(8), np.ones(8))
    indefinite, hopeless = (each - (each - 1) * np.eye(8, dtype=np.float32) for each in (1.05, 10))
    ours, theirs = (
        cholesky.factor_inputs(h, statistics) for h in (jnp.array(indefinite), indefinite)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), ours, theirs)
    assert cholesky.factor_inputs(jnp.array(hopeless), statistics) is None


@pytest.mark.slow
def test_shrinkage_and_a_budget_need_no_host(request):
    model = functools.partial(MODELS["experts"], W)
    method = dataclasses.replace(gptq(BATCHES), shrinkage=0.1)
    expected = quantize(model, Budget(4.5), X, method=method)
    request.getfixturevalue("without_the_host")
    found = quantize(model, Budget(4.5), X, method=method)
    assert report(found).weights[0].format == report(expected).weights[0].format
    assert error(found, model) == pytest.approx(error(expected, model), rel=0.05)


@pytest.mark.slow
@pytest.mark.devices
def test_a_sharded_model_is_summed_on_the_host_and_rounded_on_one_device(accelerator, monkeypatch):
    mesh = jax.make_mesh((2,), ("columns",), (jax.sharding.AxisType.Auto,))
    w = jax.device_put(W[0], jax.NamedSharding(mesh, jax.P(None, "columns")))
    model = jax.tree_util.Partial(linear.func, w)
    monkeypatch.setattr(cholesky, "_on_host", None)
    for context in (contextlib.nullcontext, lambda: jax.set_mesh(mesh)):
        with context():
            calibrated = quantize(model, "int4", X, method=gptq(BATCHES))
            assert error(calibrated, model) < 0.7 * error(quantize(model, "int4", X), model)


@pytest.mark.devices
def test_the_threads_keep_the_callers_default_device(accelerator):
    with jax.default_device(chosen := jax.devices()[1]):
        assert for_each(lambda _: placement.accelerator(), "a") == {"a": chosen}


@pytest.mark.slow
def test_a_layer_is_refitted_with_statistics_from_the_accelerator(without_the_host, tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    original, lm = models.load(folder), models.quantize(folder, "int3")
    ids = np.random.default_rng(0).integers(original.config.vocabulary, size=(8, 64), dtype="i4")
    (params,) = refitting.refit(original, lm.params, ids, done=0)
    before, after = (
        jnp.abs(each(ids) - original(ids)).mean()
        for each in (lm, dataclasses.replace(lm, params=params))
    )
    assert after < before


@pytest.mark.slow
def test_activations_that_are_not_finite_are_refused(without_the_host):
    with pytest.raises(ValueError, match="not finite"):
        quantize(linear, "int4", X, method=gptq([1e30 * correlated(256)]))


def test_the_host_takes_over_aloud_if_the_accelerator_is_full(accelerator, monkeypatch):
    monkeypatch.setattr(placement, "spare_bytes", lambda: 1000)
    monkeypatch.setattr(cholesky, "_on_device", None)
    with pytest.warns(UserWarning, match="too little free memory") as caught:
        calibrated = quantize(linear, "int4", X, method=gptq(BATCHES[:1]))
    assert len(caught) == 2
    assert report(calibrated).weights[0].error < 0.05


@pytest.mark.slow
def test_a_users_layers_share_their_programs(without_the_host, compiled):
    def programs(layers):
        jax.clear_caches()
        compiled.clear()
        model = functools.partial(
            lambda ws, x: functools.reduce(lambda x, w: x + x @ w, ws, x),
            list(normal(layers, 64, 64) / 30),
        )
        quantize(model, "trellis3/row/rotated", X, method=gptq(BATCHES))
        return sorted(compiled)

    assert programs(5) == programs(1) != []


@pytest.mark.slow
def test_a_checkpoints_layers_share_their_programs(without_the_host, compiled, tmp_path):
    (tmp_path / "text").write_text(TEXT * 4, "utf-8")

    def programs(layers):
        folder = write_checkpoint(tmp_path / str(layers), num_hidden_layers=layers)
        jax.clear_caches()
        compiled.clear()
        models.quantize(folder, "int4/rotated", method="gptq", calibration=tmp_path / "text")
        return sorted(compiled)

    assert programs(4) == programs(2) != []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_default_recipe_is_as_good_as_the_hosts(request, monkeypatch, tmp_path, family):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    folder = write_checkpoint(tmp_path, family, "bfloat16", **settings if "moe" in family else {})
    original = models.load(folder)

    def of_seed(seed, sampled):
        monkeypatch.setattr(corpus, "sampled", functools.partial(sampled, seed=seed))
        return models.evaluate(models.quantize(folder), TEXT, original, chunks=4, context=256).kl

    def divergence(sampled=corpus.sampled):  # One rounding is up to 10% from the mean.
        return np.mean([of_seed(seed, sampled) for seed in range(3)])

    expected = divergence()
    request.getfixturevalue("without_the_host")
    assert divergence() < 1.15 * expected
