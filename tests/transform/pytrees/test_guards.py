"""A model that has been called often is no longer flattened, yet every edit to it is seen."""

import copy
import functools
import gc
import operator
import pickle
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import bitfold
from bitfold.transform import interception

W, X = jnp.ones((32, 16)), jnp.ones(32)


def apply(p, x, times=1):
    return (x @ p["w"] + p["b"]) * times


def plain():
    return functools.partial(apply, {"w": W, "b": jnp.ones(16)})


def stock_linen():
    return functools.partial(linen.Dense(16).apply, linen.Dense(16).init(jax.random.key(0), X))


class Net(nnx.Module):
    def __init__(self):
        self.w, self.b, self.shift = nnx.Param(W), nnx.Param(jnp.ones(16)), 0
        self.config = types.SimpleNamespace(scale=1, plus=[1], minus=[2], options={"on": 1})

    def __call__(self, x):
        config = self.config
        shift = self.shift + sum(config.plus) - sum(config.minus) + config.options.get("on", 5)
        return (x @ self.w[...] + self.b[...] + shift) * (config.scale + (config.scale is True))

    def act(self, x):
        return self(x) + 1


class Other(Net):
    def __call__(self, x):
        return -super().__call__(x)


def settled(function, *args, **kwargs):
    return [function(*args, **kwargs) for _ in range(4)][-1]


def afresh(qmodel, *args):
    return bitfold.intercept(operator.call)(qmodel.model, *args)


@pytest.mark.parametrize(
    "make", [plain, stock_linen, Net, lambda: eqx.nn.MLP(32, 16, 32, 1, key=jax.random.key(0))]
)
def test_an_unchanged_model_is_not_flattened_again(make, monkeypatch):
    qmodel = bitfold.quantize(make(), "int8", X)
    first, _ = qmodel(X), settled(qmodel, X)
    monkeypatch.setattr(interception, "flatten", None)
    np.testing.assert_array_equal(qmodel(X), first)


EDITS = {
    "variable": lambda net: net.b.set_value(jnp.zeros(16)),
    "packed weight": lambda net: net.w.set_value(bitfold.pack(2 * W, "int8")),
    "attribute": lambda net: setattr(net, "shift", 3),
    "static to data": lambda net: setattr(net, "shift", nnx.data(jnp.ones(16))),
    "equal value": lambda net: setattr(net.config, "scale", True),
    "moved item": lambda net: net.config.minus.append(net.config.plus.pop()),
    "key": lambda net: net.config.options.update(off=net.config.options.pop("on")),
    "class": lambda net: object.__setattr__(net, "__class__", Other),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_by_the_model_and_its_methods(edit):
    qmodel = bitfold.quantize(Net(), "int8", X)
    before, _ = settled(qmodel, X), settled(lambda: qmodel.act(X))
    EDITS[edit](qmodel.model)
    expected = afresh(qmodel, X)
    assert not np.allclose(expected, before)
    np.testing.assert_array_equal(qmodel(X), expected)
    np.testing.assert_allclose(qmodel.act(X), expected + 1)


def test_a_replaced_model_is_freed_and_the_new_one_runs():
    qmodel, other = (bitfold.quantize(kind(), "int8", X) for kind in (Net, Other))
    settled(qmodel, X), settled(lambda: qmodel.act(X))
    codes, qmodel.model = weakref.ref(qmodel.model.w.get_value().codes), other.model
    gc.collect()
    assert codes() is None
    np.testing.assert_array_equal([qmodel(X), qmodel.act(X)], [other(X), other.act(X)])


@pytest.mark.parametrize(
    ("held", "read"),
    [
        ([bytearray([1])], operator.itemgetter(0)),
        (types.SimpleNamespace(inner=np.ones(1)), operator.attrgetter("inner")),
    ],
)
def test_an_edit_inside_a_buffer_is_seen(held, read):
    model = functools.partial(lambda w, held, x: x @ w * read(held)[0], W, held)
    before = settled(qmodel := bitfold.quantize(model, "int8", X), X)
    read(qmodel.model.args[1])[0] = 10
    np.testing.assert_allclose(qmodel(X), 10 * before)


def test_whatever_a_users_flatten_reads_is_seen():
    @jax.tree_util.register_pytree_node_class
    class Own:
        default = 1

        def __init__(self, w, scale):
            self.w, self.scale = w, scale

        def __call__(self, x):
            return x @ self.w * self.scale

        def tree_flatten(self):
            return [self.w], self.default

        @classmethod
        def tree_unflatten(cls, scale, children):
            return cls(*children, scale)

    before = settled(qmodel := bitfold.quantize(Own(W, 1), "int8", X), X)
    Own.default = 10
    np.testing.assert_allclose(qmodel(X), 10 * before)


def test_arguments_and_settings_of_jax_still_count():
    before = settled(qmodel := bitfold.quantize(plain(), "int8", X), X)
    for times in (2, 3, 2, jnp.float32(4)):
        np.testing.assert_allclose([qmodel(X, times=times), qmodel(X, times)], [times * before] * 2)
    rows = jnp.stack([X, X])
    assert qmodel(rows).shape == (2, 16)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        qmodel(rows)


def test_state_is_updated_at_every_call():
    class Counting(Net):
        def __call__(self, x, counts=False):
            if counts:
                self.b[...] += 1
            return super().__call__(x)

    before = settled(qmodel := bitfold.quantize(Counting(), "int8", X), X)
    results = [qmodel(X, counts=True) for _ in range(6)]
    np.testing.assert_allclose(results, [before + n for n in range(1, 7)], rtol=1e-6)


def test_a_copy_is_independent_and_nothing_outlives_a_model():
    before = settled(qmodel := bitfold.quantize(plain(), "int8", X), X)
    for other in (copy.deepcopy(qmodel), pickle.loads(pickle.dumps(qmodel))):
        other.model.args[0]["b"] = jnp.zeros(16)
        np.testing.assert_allclose(other(X), before - 1, rtol=1e-6)
        np.testing.assert_array_equal(qmodel(X), before)
    codes = weakref.ref(qmodel.model.args[0]["w"].codes)
    del qmodel
    gc.collect()
    assert codes() is None


@pytest.mark.slow  # Later tests would compile again.
def test_clearing_the_caches_of_jax_frees_static_arguments():
    class Setting:
        times = 2

    model = functools.partial(lambda w, x, s: x @ w * s.times, W)
    settled(qmodel := bitfold.quantize(model, "int8", X, Setting()), X, setting := Setting())
    reference = weakref.ref(setting)
    del setting
    jax.clear_caches()
    gc.collect()
    assert reference() is None and qmodel(X, Setting()).shape == (16,)
