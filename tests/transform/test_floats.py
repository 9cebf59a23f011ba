"""Python floats among a call's arguments, and the warning of a call that keeps compiling."""

import dataclasses
import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import dequantize, intercept, pack, quantize

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
W = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32) / 6
X = jnp.asarray(W[:2])


def packed(function, *args, **kwargs):
    """Returns the quantized function, its dequantized twin, and a list that counts traces."""
    traces = []

    def counted(w, *args, **kwargs):
        traces.append(None)
        return function(w, *args, **kwargs)

    example = jax.ShapeDtypeStruct(X.shape, X.dtype), *args
    qmodel = quantize(partial(counted, W), "int8", *example, activations="float", **kwargs)
    return qmodel, partial(function, *dequantize(qmodel).args), traces


def assert_same(actual, expected):
    assert type(actual) is type(expected) and actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def in_a_loop(w, x, t):
    return jax.lax.scan(lambda h, _: (t * h @ w + (1 - t), None), x, length=2)[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x, t: (x + jnp.sin(jnp.array([t * 10])[:, None] * jnp.arange(32))) @ w,
        lambda w, x, t: jnp.where(x > t, x @ w, t).astype(jnp.bfloat16).astype(float) * 0 + t,
        lambda w, x, t: x @ w * (1 - t) ** 0.5,
        in_a_loop,
    ],
)
def test_a_float_that_changes_is_traced(function):
    qmodel, twin, traces = packed(function, 1.0)
    qmodel(X, 1.0)
    traces.clear()
    for t in np.linspace(0, 1, 9).tolist():
        assert_same(qmodel(X, t), twin(X, t))
    assert not traces


def test_floats_are_traced_in_keywords_and_containers_and_under_vmap():
    def f(w, x, state, *, rate):
        return x @ w * state["t"][0] if rate > 0 else x

    qmodel, twin, traces = packed(f, {"t": [1.0]}, rate=0.1)
    counts = []
    for t in (0.5, 1.5, 2.5):
        actual = jax.vmap(lambda x, t=t: qmodel(x, {"t": [t]}, rate=0.1))(X)
        assert_same(actual, twin(X, {"t": [t]}, rate=0.1))
        counts.append(len(traces))
    assert len(set(counts)) == 1
    assert_same(qmodel(X, {"t": [1.0]}, rate=0.0), X)


def test_a_models_own_floats_do_not_stop_the_others_from_being_traced():
    traces = []

    def f(model, x, t):
        traces.append(None)
        w, dropouts = model
        return t * dropouts[0](x @ w)

    model = pack(W, "int8"), [eqx.nn.Dropout(0.0) for _ in range(9)]
    first = intercept(f)(model, X, 1.0)
    traces.clear()
    assert_same(intercept(f)(model, X, 2.0), 2 * first)
    assert not traces


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda w, x, t: x @ w if t > 1 else -x @ w, (0.5, 1.5)),
        (lambda w, x, t: x @ w * math.sqrt(t), (2.0, 3.0)),
        (lambda w, x, t: x @ w * {0.5: 1, 1.5: 2}[t], (0.5, 1.5)),
        (lambda w, x, t: x @ w * (2 * t if isinstance(t, float) else t), (0.0, 1.5)),
        (lambda w, x, t: x @ w * (t if isinstance(t, jax.Array) else jnp.int32(t)), (2.0, 1.5)),
        (lambda w, x, t: jnp.tanh(x @ w) if np.isscalar(t) and type(t) is float else x @ w, (1.0,)),
        (lambda w, x, t: x @ w * (t if isinstance(t, float) else 1.0), (0.5, 1.5)),
        (lambda w, x, t: x @ w * ((1 - t) * 1e7), (1 - 1e-7, 1 - 2e-7)),
        (lambda w, x, t: x @ w * (1e-30 / t * 1e-20 if t else 1), (1.0, 1e-50)),
        (lambda w, x, t: x @ w * (t * 1e25 * 1e25), (1e-50,)),
    ],
)
def test_a_float_stays_static_if_tracing_would_change_the_result(function, values):
    qmodel, twin, _ = packed(function, values[0])
    for t in values:
        assert_same(qmodel(X, t), twin(X, t))


def test_python_values_made_from_a_float_are_returned_as_they_are():
    qmodel, _, _ = packed(lambda w, x, a, b: (x @ w, a - 0.1, f"b={b}"), 1.0, 1.0)
    assert [qmodel(X, t, t)[1:] for t in (1.0, 0.3)] == [(0.9, "b=1.0"), (0.3 - 0.1, "b=0.3")]


def test_a_float_may_be_needed_only_for_some_shapes_and_an_error_decides_nothing():
    qmodel, twin, traces = packed(lambda w, x, t: x @ w * (t if x.ndim == 2 else int(t)), 1.0)
    with pytest.raises(TypeError, match="contracting"):
        qmodel(X[:, :5], 1.5)
    qmodel(X, 1.5)
    traces.clear()
    assert_same(qmodel(X, 2.5), twin(X, 2.5))
    assert not traces
    assert_same(qmodel(X[0], 2.5), twin(X[0], 2.5))


@dataclasses.dataclass
class Options:
    step: int


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda i: (X, i), "argument 1 keeps changing, last from 5 to 6. .*Pass an array"),
        (lambda i: (X, {"t": i + 0.5}), r"argument 1\.t .* 5\.5 to 6\.5. The model needs"),
        (lambda i: (X, Options(i)), "argument 1 keeps changing"),
        (lambda i: (np.ones((i + 1, 32), np.float32), 0), r"argument 0 .*float32\[7, 32\]. Pad"),
        (lambda i: (X, [0] * i), "the structure of argument 1"),
    ],
)
def test_a_call_that_keeps_compiling_says_why_once(arguments, cause):
    qmodel, _, _ = packed(lambda w, x, a: x @ w * (int(a["t"]) if type(a) is dict else 1), 0)
    for i in (0, 1, 2, 0, 1, 2, 0, 1, 2, 3):
        qmodel(*arguments(i))
    with pytest.warns(UserWarning, match=f"keeps compiling, because {cause}") as caught:
        for i in range(4, 9):
            qmodel(*arguments(i))
    assert [warning.filename for warning in caught] == [__file__]


def test_the_methods_of_an_equinox_module_are_counted_apart():
    class Codec(eqx.Module):
        w: jax.Array

        def encode(self, x):
            return x @ self.w

        def decode(self, x):
            return -x @ self.w

    qmodel = quantize(Codec(W), "int8", 0 * X, call=Codec.encode)
    for rows in range(1, 5):
        qmodel.decode(qmodel.encode(W[:rows]))


def test_a_function_that_is_made_anew_for_each_call_is_named():
    w = pack(W, "int8")
    with pytest.warns(UserWarning, match="because the model keeps changing"):
        for _ in range(7):
            intercept(lambda w, x: x @ w)(w, X)
