"""Loops that belong to a model or its library, and that run in Python or under their own jit."""

import dataclasses
import functools
import gc
import weakref

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from flax import nnx

import bitfold

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = np.random.default_rng(0).normal(size=(6, 32)).astype(np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def pack(model, *args, **kwargs):
    return bitfold.quantize(model, "int8", *args, activations="float", **kwargs)


class Base(nnx.Module):
    def __init__(self):
        self.blocks = nnx.List([nnx.Linear(32, 32, rngs=nnx.Rngs(i)) for i in range(2)])
        self.steps = nnx.BatchStat(jnp.int32(0))

    def __call__(self, x):
        self.steps[...] += 1
        return self.blocks[1](self.blocks[0](x))

    def settle(self, x, limit=3):
        history = []
        while len(history) < limit and abs(x).max() > 0:
            history.append(float((x := self(x)).sum()))
        return history


class Derived(Base):
    def settle(self, x):
        for block in self.blocks:
            x = block(x) if x.sum() < 1e9 else x
        return super().settle(x, limit=2)

    def peek(self, x):
        return x @ self.blocks[0].kernel[...] if x.sum() < 1e9 else x


def test_a_method_that_branches_runs_its_calls_on_packed_weights(bench):
    qmodel = pack(Derived(), 0 * X)
    twin = bitfold.dequantize(qmodel)
    close(bench.counted(qmodel.settle, X, matmul=6), twin.settle(X))
    assert qmodel.steps[...] == twin.steps[...] == 2
    close(Base.settle(qmodel, X), Base.settle(twin, X))


def test_a_weight_that_such_a_method_reads_itself_is_dequantized_with_a_warning():
    qmodel = pack(Derived(), 0 * X)
    with pytest.warns(UserWarning, match="method that branches in Python dequantizes"):
        close(qmodel.peek(X), bitfold.dequantize(qmodel).peek(X))


def test_a_model_whose_call_branches_is_quantized_through_its_parts(bench):
    entries = []

    class Router(eqx.Module):
        experts: dict

        def __call__(self, x):
            entries.append(None)
            return [f(x) for name, f in self.experts.items() if (x[0] > 0) == (name == "a")]

    model = Router({name: eqx.nn.Linear(32, 32, key=jax.random.key(ord(name))) for name in "ab"})
    with pytest.raises(TypeError, match="`call=`"):
        pack(model, X[0])
    qmodel = pack(model, 0 * X[0], call=lambda model, x: [f(x) for f in model.experts.values()])
    for x in X[0], -X[0]:
        close(bench.counted(qmodel, x, matmul=1), bitfold.dequantize(qmodel)(x))
    entries.clear()
    qmodel(X[0])
    assert len(entries) == 1  # It is not traced again.


class Inspector(Base):
    def sort(self, x):
        return (
            sort_layers(self.blocks, nnx.Linear, x),
            isinstance(self, Base),
            nnx.jit(run)(self, x),
        )

    def stream(self, x):
        yield from sort_layers(self.blocks, nnx.Linear, x)

    def score(self, batches):
        return [float(self(x).sum()) for x in batches]

    def jitter(self, x, rng):
        return self(x + rng.normal())

    def show(self, x, look):
        look(y := self(x).sum())
        return y


def run(model, x):
    return model(x)


def sort_layers(layers, kind, x):
    return [(isinstance(each, kind), each is layers[-1]) for each in layers if each(x).any()]


def test_such_a_method_sees_the_types_and_identities_of_its_parts():
    class Stack(keras.Sequential):
        def sort(self, x):
            return sort_layers(self.layers, keras.layers.Dense, x)

        def stream(self, x):
            yield from self.sort(x)

    expected, qmodel = [(True, False), (True, True)], pack(Inspector(), 0 * X)
    *found, y = qmodel.sort(X)
    assert found == [expected, True] and list(qmodel.stream(X)) == expected
    close(y, qmodel(X))
    stack = Stack([keras.Input((32,)), keras.layers.Dense(32), keras.layers.Dense(32)])
    assert pack(stack).sort(X) == list(pack(stack).stream(X)) == expected


@pytest.mark.filterwarnings("ignore:Python iterable type:DeprecationWarning")
def test_tracing_takes_nothing_from_an_iterator_or_a_random_generator():
    qmodel = pack(Inspector(), 0 * X)
    twin = bitfold.dequantize(qmodel)
    close(qmodel.score(iter([X, 2 * X])), twin.score([X, 2 * X]))
    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    for _ in range(2):
        close(qmodel.jitter(X, ours), twin.jitter(X, theirs))
    with pytest.raises(TypeError, match="Draw them first"):
        bitfold.intercept(lambda w, xs: next(xs) @ w)(bitfold.pack(X.T @ X, "int8"), iter([X]))


@pytest.mark.parametrize("look", ["{:.2f}".format, lambda y: y.block_until_ready()])
def test_a_method_may_format_an_array_or_wait_for_it(look):
    qmodel = pack(Inspector(), 0 * X)
    close(qmodel.show(X, look), qmodel(X).sum())


def test_an_equinox_modules_method_may_branch(bench):
    class Repeater(eqx.nn.Sequential):
        def repeat(self, x):
            while abs(x).max() > 0.5:
                x = self.layers[0](x) / 100
            return super().__call__(self.once(x))

        def once(self, x):
            return self(x)

    qmodel = pack(Repeater([eqx.nn.Linear(32, 32, key=jax.random.key(0))]), 0 * X[0])
    close(bench.counted(qmodel.repeat, X[0], matmul=3), bitfold.dequantize(qmodel).repeat(X[0]))


def test_a_students_method_may_branch():
    student = bitfold.trainable(Base(), "int4", X, activations="float")
    close(student.settle(X), bitfold.quantize(student).settle(X))


def test_a_function_that_branches_is_refused():
    qmodel = pack(functools.partial(lambda w, x, n: x @ w * range(9)[n], X.T @ X), X, 1)
    with pytest.raises(TypeError, match="needs an array's value in Python"):
        qmodel(X, jnp.int32(1))


class Decoder(nn.Module):
    size: int = 32

    @nn.compact
    def __call__(self, ids):
        table = nn.Embed(40, self.size, name="a", param_dtype=jnp.bfloat16, dtype=jnp.float32)
        return table.attend(nn.Dense(self.size)(table(ids)))


@dataclasses.dataclass(frozen=True)
class Sampler:
    model: nn.Module

    @functools.partial(jax.jit, static_argnums=0)
    def sample(self, params, ids):
        def step(_, ids):
            return self.model.apply({"params": params}, ids=ids).argmax(-1)

        return jax.lax.fori_loop(0, 3, step, ids)


def test_a_linen_pair_is_inspected_jitted_and_looped_by_a_library(bench):
    model, ids = Decoder(), jnp.arange(5)
    variables = model.init(jax.random.key(0), ids)
    variables["params"] = {"a": variables["params"].pop("a"), **variables["params"]}
    module, params = bitfold.quantize_linen(model, variables["params"], "int8", ids)
    assert isinstance(module, Decoder) and module.size == 32 and type(model) is Decoder
    assert jax.tree.leaves(params["a"])[0].dtype == params["a"]["embedding"].dtype == jnp.bfloat16
    assert params["a"]["embedding"].shape == (40, 32) and len(bitfold.report(module).errors) == 2
    tokens = bench.counted(Sampler(module).sample, params, ids, matmul=6, lookup=3)
    np.testing.assert_array_equal(tokens, Sampler(model).sample(variables["params"], ids))

    module, whole = bitfold.quantize_linen(model, variables, "int8", ids)
    bench.close(module.clone().apply(whole, ids), model.apply(variables, ids), 0.03)
    bench.close(model.apply(bitfold.dequantize(whole), ids), model.apply(variables, ids), 0.03)
    with pytest.raises(TypeError, match="quantize_linen"):
        model.apply(whole, ids)
    with pytest.raises(TypeError, match="method="):
        module.bind(whole)
    with pytest.raises(TypeError, match="Expected a Linen module"):
        bitfold.quantize_linen(model.apply, variables, "int8", ids)


def test_a_linen_pair_is_saved_and_loaded_as_a_pair_or_as_one_model(tmp_path):
    model, ids, path = Decoder(), jnp.arange(5), tmp_path / "pair"
    variables = model.init(jax.random.key(0), ids)
    shapes = jax.eval_shape(lambda: variables["params"])
    pair = bitfold.quantize_linen(model, variables["params"], "int8", ids)
    expected = pair[0].apply({"params": pair[1]}, ids)
    bitfold.save(path, pair)
    for like in (model, shapes), pair:
        module, params = bitfold.load(path, like)
        np.testing.assert_array_equal(module.apply({"params": params}, ids), expected)
    whole = bitfold.load(path, functools.partial(model.apply, variables))
    np.testing.assert_array_equal(whole(ids), expected)
    with pytest.raises(ValueError, match="shape"):
        bitfold.load(path, (model, jax.eval_shape(Decoder(64).init, jax.random.key(0), ids)))
    bitfold.save(path, pack((model, variables), ids, call=lambda m, x: m[0].apply(m[1], x)))
    assert isinstance(bitfold.load(path, (model, variables)), bitfold.Quantized)


def classifier():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((32,)), keras.layers.Dropout(0.5), keras.layers.Dense(32)])


def test_keras_evaluates_as_it_was_compiled_before_or_after(bench):
    model, y = classifier(), np.arange(6, dtype=np.int32)
    with pytest.raises(ValueError, match="compile"):
        pack(model).evaluate(X, y)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    qmodel, options = pack(model), {"batch_size": 3, "verbose": 0, "sample_weight": y + 1.0}
    expected = model.evaluate(X, y, **options)
    close(bench.counted(qmodel.evaluate, X, y, matmul=2, **options), expected, rtol=0.01)
    qmodel.compile(loss="mse", metrics=["mae"])
    close(qmodel.test_on_batch(X, X)[0], np.mean((qmodel(X) - X) ** 2))
    close(model.evaluate(X, y, **options), expected)


class Noise:
    """As a library's sampler: Keras does not track it, and it has variables."""

    def __init__(self, size):
        self.size, self.seed = size, keras.random.SeedGenerator(0)
        self.variables = [self.seed.state]


class Writer(keras.Model):
    """Has a loop of its own, built as those of keras-hub are."""

    def __init__(self):
        inputs, dense = keras.Input((32,)), keras.layers.Dense(32)
        super().__init__(inputs, dense(inputs))
        self.dense, self.prefix = dense, "a"
        self.compile()

    def compile(self, noise=0.0):
        super().compile()
        self.sampler, self.generate_function = Noise(noise), None

    def generate_step(self, x):
        x = keras.ops.fori_loop(0, 3, lambda _, x: self.dense(x), x)
        return x + self.sampler.size * keras.random.normal(x.shape, seed=self.sampler.seed)

    def make_generate_function(self):
        self.generate_function = self.generate_function or self.generate_step
        return self.generate_function

    def generate(self, text):
        return self.prefix, np.array(self.make_generate_function()(X * len(text)))

    def retry(self, x):
        return self.dense(x) if self(x).sum() < 1e9 else x


def test_a_keras_librarys_loop_runs_with_the_sampler_that_is_compiled(bench):
    model = Writer()
    model.generate("used")
    qmodel, kernel = pack(model), weakref.ref(model.dense.kernel.value)
    twin = bitfold.dequantize(qmodel)
    del model
    gc.collect()
    assert kernel() is None
    close(bench.counted(qmodel.generate, "hi", matmul=3)[1], twin.generate("hi")[1])
    qmodel.prefix = "b"
    for each in qmodel, twin:
        each.compile(noise=1.0)
    (prefix, first), (_, second) = qmodel.generate("hi"), qmodel.generate("hi")
    close([first, second], [twin.generate("hi")[1] for _ in range(2)])
    assert prefix == "b" and abs(first - second).max() > 1
    close(bench.counted(qmodel.retry, X, matmul=2), twin(X))
    with pytest.raises(TypeError, match="would change the weights"):
        qmodel.extra = classifier()
    with pytest.raises(TypeError, match="before quantizing"):
        qmodel.dense.use_bias = False


def test_a_functional_model_needs_no_example_though_its_length_is_open():
    class Positions(keras.Layer):
        def call(self, x):
            return x + jnp.arange(12.0)[: x.shape[1], None]

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((None, 32)), keras.layers.Dense(32), Positions()])
    assert len(bitfold.report(pack(model)).errors) == 1
    with pytest.raises(TypeError, match="Pass an example"):
        pack(model.layers[0])


def test_a_functional_model_is_calibrated_on_dicts_with_no_example():
    x = keras.Input((32,), name="x")
    model = keras.Model({"x": x}, keras.layers.Dense(32)(x))
    batch = {"x": np.random.default_rng(0).normal(size=(256, 32)).astype(np.float32)}
    qmodel = bitfold.quantize(model, "int8", method=bitfold.rtn([batch]))
    np.testing.assert_allclose(qmodel({"x": X}), model({"x": X}), atol=0.1)
