"""A static object that is edited between two calls is seen to have changed."""

import dataclasses
import types

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import nnx

from bitfold import intercept, pack, quantize

W, X = np.ones((32, 16), np.float32), np.ones(32, np.float32)


class Plain:
    def __init__(self, inner):
        self.inner, self.itself = inner, self

    def scale(self):
        return self.inner


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


@dataclasses.dataclass
class Mutable:
    inner: object


@dataclasses.dataclass
class Derived:
    given: dataclasses.InitVar[object]

    def __post_init__(self, given):
        self.inner = given


@dataclasses.dataclass(frozen=True)
class Frozen:
    inner: object


@pytest.mark.parametrize(
    "inner", [Plain, Slotted, Mutable, Derived, lambda x: types.SimpleNamespace(inner=x)]
)
@pytest.mark.parametrize("outer", [Plain, Mutable, Frozen])
def test_an_edit_at_any_depth_is_seen_and_only_an_edit_traces_again(outer, inner):
    traces = []

    @intercept
    def run(w, config):
        traces.append(None)
        return X @ w * config.inner.inner[0]

    w, config = pack(W, "int8"), outer(inner([1]))
    first = run(w, config)
    config.inner.inner = [10]
    np.testing.assert_allclose(run(w, config), 10 * first)
    config.inner.inner[0] = 3
    np.testing.assert_allclose(run(w, config), 3 * first)
    run(w, config)
    assert len(traces) == 3


@pytest.mark.parametrize("values", [[1.0] * 5000, np.ones(5000), dict.fromkeys(range(5000), 1.0)])
def test_an_edit_at_the_end_of_a_large_object_is_seen(values):
    run = intercept(lambda w, config: X @ w * config.inner[4999])
    w, config = pack(W, "int8"), Plain(values)
    first = run(w, config)
    values[4999] = 10.0
    np.testing.assert_allclose(run(w, config), 10 * first)


def test_a_deep_object_with_shared_parts_is_read_once():
    chain = leaf = Plain(1)
    for _ in range(2000):
        chain = Plain([chain, chain])
    run = intercept(lambda w, _: X @ w * leaf.inner)
    first = run(w := pack(W, "int8"), chain)
    leaf.inner = 10
    np.testing.assert_allclose(run(w, chain), 10 * first)


def test_an_edit_to_a_modules_static_list_is_seen():
    class Scaled(Flax):
        def __call__(self, x):
            return x @ self.w[...] * self.config[0]

    qmodel = quantize(Scaled([1]), "int8", X)
    first = qmodel(X)
    qmodel.config[0] = 10
    np.testing.assert_allclose(qmodel(X), 10 * first)


def test_an_object_that_counts_its_own_calls_is_traced_once():
    @intercept
    def run(w, config):
        config.calls += 1
        return X @ w * config.inner

    w, config = pack(W, "int8"), Plain(1)
    config.calls = 0
    first = [run(w, config) for _ in range(3)][-1]
    assert config.calls == 1
    config.inner = 10
    np.testing.assert_allclose(run(w, config), 10 * first)


class Flax(nnx.Module):
    def __init__(self, config):
        self.w, self.config = nnx.Param(jax.numpy.array(W)), config

    def __call__(self, x):
        return x @ self.w[...] * self.config.inner


class Equinox(eqx.Module):
    w: jax.Array
    config: Plain = eqx.field(static=True)

    def __call__(self, x):
        return x @ self.w * self.config.inner


@pytest.mark.parametrize(
    "make",
    [
        Flax,
        lambda config: Equinox(W, config),
        lambda config: jax.tree_util.Partial(lambda w, f, x: x @ w * f(), W, config.scale),
    ],
)
def test_an_object_that_the_model_holds_counts_too(make):
    qmodel = quantize(make(config := Plain(1)), "int8", X)
    first = qmodel(X)
    config.inner = 10
    np.testing.assert_allclose(qmodel(X), 10 * first)
