from functools import partial
from types import SimpleNamespace as Config

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from bitfold import load, quantize, report, save
from bitfold.io.tensors import read_tensors, write_tensors

KEY = jax.random.key(0)
X = jax.random.normal(KEY, (40,))
W = jnp.ones((40, 16))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def mlp(width=64, dtype=None):
    return eqx.nn.MLP(40, 21, width, 1, key=KEY, dtype=dtype)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_model_loads_into_an_abstract_one_with_the_same_results_and_report(path, dtype):
    x = X.astype(dtype)
    q = quantize(
        mlp(dtype=dtype),
        lambda path, _: "nf4" if "0" in path else "int3/asym",
        x,
        activations="float",
    )
    save(path, q)
    for like in (eqx.filter_eval_shape(mlp), q):
        loaded = load(path, like=like)
        np.testing.assert_array_equal(loaded(x), q(x), strict=True)
        assert report(loaded) == report(q)


def test_nnx_sharing_and_random_state_survive(path):
    def build():
        rngs = nnx.Rngs(0)
        linear = nnx.Linear(40, 40, rngs=rngs)
        return nnx.Sequential(linear, nnx.Dropout(0.5, rngs=rngs), linear)

    q = quantize(build(), "int4", X)
    q(X)
    save(path, q)
    loaded = load(path, like=nnx.eval_shape(build))
    assert loaded.model.layers[0] is loaded.model.layers[2]
    np.testing.assert_array_equal(loaded(X), q(X))


def test_bare_arrays_load_into_an_abstract_nnx_module(path):
    class Net(nnx.Module):
        def __init__(self):
            self.w, self.offset = nnx.Param(W + 0), jnp.arange(16.0)

        def __call__(self, x):
            return x @ self.w[...] + self.offset

    save(path, q := quantize(Net(), "int8", X))
    np.testing.assert_array_equal(load(path, like=nnx.eval_shape(Net))(X), q(X))


def test_tied_arrays_are_stored_once_and_are_still_shared(path):
    def f(p, ids):
        return p["embed"][ids] @ p["head"].T

    table = jax.random.normal(KEY, (50, 40))
    save(path, quantize(partial(f, {"embed": table, "head": table}), "int8", jnp.arange(3)))
    assert list(read_tensors(path)[0]) == ["embed"]
    (params,) = load(path, like=partial(f, {"embed": table + 0, "head": table + 0})).model.args
    assert params["embed"] is params["head"]


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (partial(mlp, width=32), r"layers.0.weight has shape \(64, 40\) .* not \(32, 40\)"),
        (lambda: {"other": X}, "has no array other"),
        (lambda: {"layers": mlp().layers[:1]}, "layers.1.bias that the model lacks"),
    ],
)
def test_another_model_is_refused_by_the_name_of_the_difference(path, like, message):
    save(path, quantize(mlp(), "int4", X))
    with pytest.raises(ValueError, match=message):
        load(path, like=like())


@pytest.mark.parametrize(
    ("metadata", "message"), [({}, "no model"), ({"model": "[]"}, "damaged header")]
)
def test_a_file_without_a_model_is_refused(path, metadata, message):
    write_tensors(path, {"x": X}, metadata)
    with pytest.raises(ValueError, match=message):
        load(path, like=mlp())


def test_float_models_and_clashing_paths_are_refused_before_writing(path):
    with pytest.raises(TypeError, match="from quantize"):
        save(path, mlp())
    params = {"a.b": jnp.eye(40), "a": {"b": jnp.eye(40)}}
    with pytest.raises(ValueError, match=r"path a\.b"):
        save(path, quantize(partial(lambda p, x: x @ p["a.b"], params), "int4", X))
    assert not path.exists()


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_saved_mode_is_restored_and_like_keeps_its_own(path):
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(nnx.Linear(40, 8, rngs=rngs), *layers)

    (model := make()).eval()
    save(path, qmodel := quantize(model, "int8", X[None]))
    loaded = load(path, like=(like := nnx.eval_shape(make)))
    np.testing.assert_array_equal(loaded(X[None]), qmodel(X[None]))
    assert not like.layers[2].deterministic

    model = eqx.nn.Sequential([eqx.nn.Linear(40, 8, key=KEY), eqx.nn.Dropout()])
    save(path, qmodel := quantize(eqx.nn.inference_mode(model), "int8", X))
    np.testing.assert_array_equal(load(path, like=model)(X), qmodel(X))
    assert not model.layers[1].inference


class Configured(eqx.Module):
    w: jax.Array
    setting: object = eqx.field(static=True)

    def __call__(self, x):
        return x @ self.w


def test_a_static_flag_is_restored_even_if_it_is_unset(path):
    save(path, quantize(Configured(W, False), "int8", X))
    assert load(path, like=Configured(W, None)).setting is False


@pytest.mark.parametrize(
    ("saved", "other", "message"),
    [
        (1e-5, 1e-3, "setting = 1e-05, not 0.001"),
        (jax.nn.relu, jax.nn.gelu, "setting = relu, not gelu"),
        (partial(jax.nn.gelu, approximate=False), jax.nn.gelu, r"False\]\], not gelu"),
        (jnp.bfloat16, jnp.float32, "setting = bfloat16, not float32"),
        ((1, 1), (2, 2), r"setting = \[1, 1\], not \[2, 2\]"),
        (Config(inner=Config(causal=True)), Config(inner=Config(causal=False)), "inner.causal"),
    ],
)
def test_a_setting_that_cannot_be_restored_is_refused(path, saved, other, message):
    save(path, quantize(Configured(W, saved), "int8", X))
    with pytest.raises(ValueError, match=message):
        load(path, like=Configured(W, other))
    assert load(path, like=Configured(W, saved)).setting is saved


def test_another_spelling_of_a_setting_is_accepted(path):
    save(path, quantize(Configured(W, (2.0, jnp.float32, (1, 1))), "int8", X))
    assert load(path, like=Configured(W, setting := (2, "float32", [1, 1]))).setting is setting


def test_the_fields_of_a_linen_module_and_bound_keywords_are_settings(path):
    class Net(linen.Module):
        causal: bool

        @linen.compact
        def __call__(self, x, scale):
            return linen.Dense(16)(x) * scale

    def make(causal=True, scale=1):
        return partial(Net(causal).apply, Net(causal).init(KEY, X, 1), scale=scale)

    save(path, qmodel := quantize(make(), "int8", X))
    np.testing.assert_array_equal(load(path, like=make())(X), qmodel(X))
    for like, message in [(make(causal=False), "causal = True"), (make(scale=2), "scale = 1")]:
        with pytest.raises(ValueError, match=message):
            load(path, like=like)


def test_a_bound_keyword_that_like_lacks_is_restored(path):
    def f(w, x, train=True, scale=1.0):
        return x @ w * (0 if train else scale)

    save(path, qmodel := quantize(partial(f, W, train=False, scale=2.5), "int8", X))
    loaded = load(path, like=partial(f, W))
    np.testing.assert_array_equal(loaded(X), qmodel(X))
    assert qmodel(X).any() and not loaded(X, train=True).any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("format", ["int4", "int4/rotated"])
def test_a_cast_of_packed_parts_is_named_and_not_saved(path, dtype, format):
    qmodel = quantize(eqx.nn.Linear(40, 8, key=KEY), format, X)
    cast = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, qmodel)
    for use in (lambda: cast(X), lambda: save(path, cast)):
        with pytest.raises(TypeError, match="scales that were cast from float16"):
            use()
    assert not path.exists()
