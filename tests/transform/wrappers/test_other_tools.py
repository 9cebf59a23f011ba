"""Packed weights in the hands of Orbax, Linen and Haiku, and of a model's own methods."""

import functools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import bitfold

KEY, X = jax.random.key(0), np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)


class Writer(nn.Module):
    def setup(self):
        self.step = nn.Dense(64)

    def __call__(self, x):
        return self.step(x)

    def generate(self, x, steps):
        return functools.reduce(lambda x, _: self(x), range(steps), x)


HAIKU = hk.transform(lambda x: hk.Linear(32)(x))
MODELS = {
    "linen": lambda: functools.partial(Writer().apply, Writer().init(KEY, X)),
    "keywords": lambda: functools.partial(lambda x, w: x @ w, w=np.tile(X.T, 16)),
    "haiku": lambda: functools.partial(HAIKU.apply, HAIKU.init(KEY, X), None),
    "nnx": lambda: nnx.Linear(64, 32, rngs=nnx.Rngs(0)),
    "equinox": lambda: eqx.filter_vmap(eqx.nn.MLP(64, 32, 64, 1, key=KEY)),
    "keras": lambda: keras.Sequential([keras.Input((64,)), keras.layers.Dense(32)]),
}
FORMATS = "int4", "mxfp4", "nvfp4", "int3/asym/rotated", "fp8", "int8/row/scaled"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), list(zip(MODELS, FORMATS, strict=True)))
def test_orbax_round_trips(tmp_path, name, format):
    qmodel = bitfold.quantize(MODELS[name](), format, X * 0)
    # Orbax holds no functions, such as the activation of an Equinox module.
    saved, rest = eqx.partition(qmodel, eqx.is_array) if name == "equinox" else (qmodel, None)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "q", saved)
        checkpointer.wait_until_finished()
        abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, saved)
        restored = checkpointer.restore(tmp_path / "q", abstract)
    restored = restored if rest is None else eqx.combine(restored, rest)
    np.testing.assert_array_equal(restored(X), qmodel(X))


def test_packed_parameters_run_any_method_of_linen_or_haiku():
    qmodel = bitfold.quantize(MODELS["linen"](), "int4", X)
    (variables,) = qmodel.model.args
    written = bitfold.intercept(Writer().apply)(variables, X, 2, method="generate")
    np.testing.assert_array_equal(written, qmodel(qmodel(X)))
    np.testing.assert_array_equal(written, qmodel(X, 2, method="generate"))

    qmodel = bitfold.quantize(MODELS["haiku"](), "int4", X)
    np.testing.assert_array_equal(bitfold.intercept(HAIKU.apply)(*qmodel.model.args, X), qmodel(X))


@pytest.mark.parametrize("name", ["linen", "haiku", "nnx", "equinox"])
def test_packed_weights_in_float_code_say_what_to_call(name):
    qmodel = bitfold.quantize(MODELS[name](), "int4", X)
    with pytest.raises(TypeError, match=r"bitfold\.intercept"):
        qmodel.model(X)


def test_a_linen_parameter_may_be_packed_from_the_start():
    class Packed(nn.Module):
        @nn.compact
        def __call__(self, x):
            return bitfold.matmul(
                x, self.param("w", lambda _: bitfold.pack(np.ones((64, 16), "f"), "int8"))
            )

    assert Packed().apply(Packed().init(KEY, X), X).shape == (2, 16)


def test_bare_variables_load_and_say_how_to_run_them(tmp_path):
    qmodel = bitfold.quantize(model := MODELS["linen"](), "int4", X)
    bitfold.save(tmp_path / "q", qmodel)
    loaded = bitfold.load(tmp_path / "q", like=model.args[0])
    with pytest.raises(TypeError, match=r"intercept\(apply\)\(qmodel.model"):
        loaded(X)
    np.testing.assert_array_equal(bitfold.intercept(Writer().apply)(loaded.model, X), qmodel(X))


class Lm(nnx.Module):
    def __init__(self):
        self.model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.tanh(self.model(x))

    def generate(self, x):
        return [self.model(row) for row in x if row.sum() < 1e9]


def test_a_child_named_model_is_found_by_the_model_s_own_methods():
    qmodel = bitfold.quantize(Lm(), "int4", X)
    assert isinstance(qmodel.model, Lm)
    np.testing.assert_allclose(np.tanh(Lm.generate(qmodel, X)), qmodel(X), atol=1e-6)
