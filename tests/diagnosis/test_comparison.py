import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bitfold
from bitfold.ops.backends.native import kernel_calls

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def mlp(p, x):
    return jnp.tanh(x @ p["first"]) @ p["second"]


def with_outlier(size):
    """One feature is large, and its weights are small to match."""
    p, x = {"first": normal(32, 64) / 6, "second": normal(64, 32) / 8}, normal(512, 32)
    x[:, 3], p["first"][3] = size + x[:, 3], p["first"][3] / size
    return functools.partial(mlp, p), x


def test_the_figures_are_those_of_the_outputs():
    model, x = with_outlier(1)
    qmodel = bitfold.quantize(model, "int4", x)
    found, ours, theirs = (
        bitfold.compare(qmodel, model, x),
        np.asarray(qmodel(x)),
        np.asarray(model(x)),
    )
    assert found.error == pytest.approx(
        np.linalg.norm(ours - theirs) / np.linalg.norm(theirs), 1e-4
    )
    kl = jax.nn.softmax(theirs) * (jax.nn.log_softmax(theirs) - jax.nn.log_softmax(ours))
    assert found.kl == pytest.approx(float(kl.sum(-1).mean()), 1e-3)
    assert found.top1 == pytest.approx(np.mean(ours.argmax(-1) == theirs.argmax(-1)))
    assert (found.bytes, found.float_bytes) == (bitfold.report(qmodel).weight_bytes, 4 * 4096)
    assert found.speedup > 0 and not found.causes and f"{found.error:.1%}" in repr(found)

    as_probabilities = bitfold.compare(qmodel, model, x, call=lambda m, x: jax.nn.softmax(m(x)))
    assert as_probabilities.kl == pytest.approx(found.kl, 1e-3)


def test_the_call_that_is_timed_is_the_users_own(monkeypatch):
    model, x = with_outlier(1)
    qmodel, calls, call = bitfold.quantize(model, "int8", x), [], bitfold.Quantized.__call__
    monkeypatch.setattr(bitfold.Quantized, "__call__", lambda *a: calls.append(a) or call(*a))
    bitfold.compare(qmodel, model, x)
    assert len(calls) >= 3 and not any(isinstance(x, jax.core.Tracer) for _, x in calls)


@pytest.mark.slow
@pytest.mark.parametrize("size", [100, 2000])
def test_an_outlying_feature_is_warned_of_traced_and_calibrated_away(size):
    model, x = with_outlier(size)
    with pytest.warns(UserWarning, match="% off.*outliers.*Calibrate"):
        qmodel = bitfold.quantize(model, "int8", x)
    (cause,) = bitfold.compare(qmodel, model, x, causes=1).causes
    assert (cause.path, cause.kind) == ("first", "activations") and "calibrate" in cause.remedy
    for method in (bitfold.gptq, bitfold.awq, bitfold.rtn):
        calibrated = bitfold.quantize(model, "int8", x, method=method([x]))
        assert bitfold.compare(calibrated, model, x).error < 0.03


def test_a_router_is_found_though_no_gradient_reaches_it():
    def experts(p, x):
        chosen = jnp.argmax(x @ p["router"], -1)
        return jnp.einsum("td,tdf->tf", x, p["experts"][chosen])

    model = functools.partial(experts, {"router": normal(64, 16), "experts": normal(16, 64, 32)})
    with pytest.warns(UserWarning, match="more bits"):
        qmodel = bitfold.quantize(model, "int4", x := normal(256, 64))
    worst, other = bitfold.compare(qmodel, model, x, causes=5).causes
    assert (worst.path, worst.kind) == ("router", "weight") and worst.error > 2 * other.error


def test_outputs_that_are_no_longer_finite_are_refused_but_a_moved_mask_is_not():
    w, x = np.abs(normal(64, 32)) ** 4 + 1e-6, np.eye(64, dtype=np.float32)
    with pytest.raises(ValueError, match="are finite and the quantized model's are not"):
        bitfold.quantize(functools.partial(lambda w, x: jnp.log(x @ w), w), "int4", x)
    masked = functools.partial(lambda w, x: jnp.where(x @ w > 1, x @ w, -jnp.inf), w)
    with pytest.warns(UserWarning, match="1000% off"):
        bitfold.quantize(masked, "int4", x)


def test_an_example_without_real_values_is_not_run():
    model, x = with_outlier(2000)
    with warnings.catch_warnings(action="error"):
        for example in (np.full_like(x, 7), jax.ShapeDtypeStruct(x.shape, x.dtype)):
            before = kernel_calls()["matmul"]
            bitfold.quantize(model, "int8", example)
            assert kernel_calls()["matmul"] == before


def test_neither_the_check_nor_a_comparison_changes_a_model_s_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs), nnx.BatchNorm(64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    qmodel = bitfold.quantize(model, "int8", x := normal(8, 64))
    assert bitfold.compare(qmodel, model, x).error < 0.03
    for each in (model, qmodel.model):
        assert not each.layers[1].mean[...].any() and each.layers[2].rngs.count[...] == 0


def test_a_weight_that_is_returned_is_no_output_and_references_keep_their_values():
    def counting(w, calls, x):
        calls[...] += 1
        return w, x @ w

    model = functools.partial(counting, normal(64, 32), calls := jax.new_ref(0))
    qmodel = bitfold.quantize(model, "int8", x := normal(4, 64))
    assert 0 < bitfold.compare(qmodel, model, x).error < 0.03 and calls[...] == 0


def test_mistakes_name_their_cause():
    model, x = with_outlier(1)
    qmodel = bitfold.quantize(model, "int8", x)
    with pytest.raises(TypeError, match="quantized model first"):
        bitfold.compare(model, qmodel, x)
    with pytest.raises(TypeError, match="tuple cannot be called"):
        bitfold.compare((qmodel,), (model,), x)
    with pytest.raises(TypeError, match="no floats"):
        bitfold.compare(qmodel, model, x, call=lambda m, x: m(x).argmax())
    with pytest.raises(ValueError, match="differ in shape"):
        bitfold.compare(qmodel, functools.partial(lambda w, x: x @ w, normal(32, 5)), x)


def test_dequantize_gives_the_original_s_type_and_keeps_ties():
    model = eqx.nn.MLP(64, 64, 64, 1, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.layers[1].weight, model, model.layers[0].weight)
    qmodel = bitfold.quantize(model, "int4", x := normal(64), activations="float")
    twin = bitfold.dequantize(qmodel)
    assert jax.tree.structure(twin) == jax.tree.structure(model)
    assert twin.layers[0].weight is twin.layers[1].weight
    np.testing.assert_allclose(twin(x), qmodel(x), atol=1e-5)
