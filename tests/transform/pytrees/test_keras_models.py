import copy
import functools
import gc
import weakref

import jax
import keras
import numpy as np
import optax
import pytest
from keras import layers

import bitfold

# Keras warns even of layers that do use their mask, such as an RNN.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*does not support masking")
IMAGES = np.random.default_rng(0).normal(size=(70, 8, 8, 3)).astype(np.float32)
ROWS = IMAGES.reshape(70, -1)
IDS = np.array([[3, 7, 0, 0, 0], [5, 2, 9, 0, 0]])


def convnet():
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((8, 8, 3))
    x = layers.Normalization(mean=1.0, variance=4.0)(x)
    x = layers.Conv2D(64, 3, name="stem")(x)
    x = layers.ReLU(6.0)(layers.BatchNormalization()(x))
    x = layers.DepthwiseConv2D(3, activation="swish")(layers.ZeroPadding2D()(x))
    x = layers.LayerNormalization()(layers.Reshape((36, 64))(x))
    x = layers.MultiHeadAttention(2, 32)(x, x, use_causal_mask=True)
    x = layers.Dropout(0.5)(layers.GlobalAveragePooling1D()(x))
    return keras.Model(inputs, layers.Dense(20)(x))


class Autoencoder(keras.Model):
    def __init__(self, sizes):  # No config can hold this.
        super().__init__()
        self.encoder, self.decoder = (layers.Dense(int(size)) for size in sizes)

    def encode(self, x):
        return self.encoder(x)

    def call(self, x):
        return self.decoder(self.encode(x))


def sequential(*parts, shape=(192,)):
    return keras.Sequential([keras.Input(shape), *parts])


def pack(model, *args, **kwargs):
    return bitfold.quantize(model, "int8", *args, activations="float", **kwargs)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def model():
    return convnet()


@pytest.fixture(scope="module")
def qmodel(model):
    return bitfold.quantize(model, "int8", IMAGES[:2])


@pytest.mark.slow
def test_it_is_called_and_predicts_as_the_original(model, qmodel):
    assert error(qmodel(IMAGES[:2]), model(IMAGES[:2])) < 0.03
    predicted = qmodel.predict(IMAGES[:5], batch_size=2, verbose=0)
    assert isinstance(predicted, np.ndarray) and predicted.shape == (5, 20)
    np.testing.assert_array_equal(predicted[:2], qmodel(IMAGES[:2]))
    assert qmodel.input_shape == model.input_shape


def test_it_outlives_the_arrays_that_keras_donates():
    model, x = keras.Sequential([keras.Input((192,)), layers.Dense(32)]), IMAGES.reshape(70, -1)
    qmodel = bitfold.quantize(model, "int8", x)
    expected = qmodel(x)
    for each in (model, bitfold.dequantize(qmodel)):
        each.predict(x, verbose=0)
    np.testing.assert_array_equal(copy.deepcopy(qmodel)(x), expected)


def test_weights_go_by_their_keras_names(model, qmodel):
    rows = {row.path: row for row in bitfold.report(qmodel).weights}
    assert rows.keys() == {w.path for w in model.weights}
    assert rows["stem/kernel"].format and not any("dequant" in row.note for row in rows.values())


def test_its_layers_are_fused(qmodel):
    if not bitfold.ops.fused.has_kernels():
        pytest.skip("expects the fusions of the CPU kernels")
    assert dict(bitfold.report(qmodel).fused).keys() >= {
        "convolution + scale + bias + relu6",
        "depthwise convolution + bias + swish",
        "layer norm + matmul + bias",
        "attention + mask",
    }


def test_it_loads_into_a_model_whose_layers_are_numbered_otherwise(qmodel, tmp_path):
    bitfold.save(tmp_path / "q", qmodel)
    loaded = bitfold.load(tmp_path / "q", like=convnet())
    np.testing.assert_array_equal(loaded(IMAGES[:2]), qmodel(IMAGES[:2]))
    assert bitfold.report(loaded) == bitfold.report(qmodel)


@pytest.mark.slow
def test_it_can_be_calibrated(model):
    plain = bitfold.quantize(model, "int4", IMAGES[:2] * 0)
    better = bitfold.quantize(model, "int4", IMAGES[:2] * 0, method=bitfold.gptq([IMAGES]))
    expected = model(IMAGES[:2])
    assert error(better(IMAGES[:2]), expected) < 0.7 * error(plain(IMAGES[:2]), expected)


def test_dequantize_gives_a_keras_model_that_saves(model, qmodel, tmp_path):
    twin = bitfold.dequantize(qmodel)
    assert type(twin) is type(model) and error(twin(IMAGES[:2]), qmodel(IMAGES[:2])) < 0.03
    twin.save(tmp_path / "twin.keras")
    again = keras.saving.load_model(tmp_path / "twin.keras")
    np.testing.assert_array_equal(again(IMAGES[:2]), twin(IMAGES[:2]))


@pytest.mark.slow
def test_the_float_weights_go_with_a_trained_original():
    model, x = Autoencoder(np.array([48, 192])), IMAGES.reshape(70, -1)
    model.compile("adam", "mse")
    model.fit(x, x, verbose=0)
    qmodel, expected = bitfold.quantize(model, "int8", x), np.asarray(model.encode(x))
    kernel = weakref.ref(model.encoder.kernel.value)
    del model
    jax.clear_caches()  # They hold the functions that `fit` compiled.
    gc.collect()
    assert kernel() is None
    assert error(qmodel.encode(x), expected) < 0.03 and error(qmodel.encoder(x), expected) < 0.03


def test_what_would_go_wrong_is_refused(qmodel):
    with pytest.raises(TypeError, match="training=False"):
        qmodel(IMAGES[:2], training=True)
    with pytest.raises(AttributeError, match=r"bitfold\.save"):
        qmodel.save("model.keras")
    with pytest.raises(AttributeError, match=r"bitfold\.dequantize"):
        qmodel.load_weights("model.weights.h5")
    with pytest.raises(TypeError, match="initial_state"):
        stateful = [keras.Input((8, 24), batch_size=2), layers.SimpleRNN(16, stateful=True)]
        bitfold.quantize(keras.Sequential(stateful), "int8", IMAGES[:2].reshape(2, 8, 24))
    with pytest.raises(TypeError, match="Build it"):
        bitfold.quantize(Autoencoder([4, 4]), "int4", IMAGES)


def test_an_rnn_with_dropout_runs_in_inference_mode_only():
    model, x = sequential(layers.GRU(16, dropout=0.5), shape=(8, 24)), ROWS[:2].reshape(2, 8, 24)
    qmodel = pack(model, x * 0)
    assert error(qmodel(x), model(x)) < 0.03
    with pytest.raises(TypeError, match="training=False"):
        qmodel(x, training=True)


def test_it_loads_into_a_model_whose_layers_were_built_in_another_parent(tmp_path):
    bitfold.save(tmp_path / "q", qmodel := pack(sequential(layers.Dense(32)), ROWS))
    (dense := layers.Dense(32)).build(ROWS.shape)
    loaded = bitfold.load(tmp_path / "q", like=sequential(dense))
    np.testing.assert_array_equal(loaded(ROWS), qmodel(ROWS))


def test_masks_pass_between_quantized_and_float_models():
    encoder = sequential(layers.Embedding(40, 32, mask_zero=True), shape=(5,))
    head = sequential(layers.SimpleRNN(32), shape=(5, 32))
    hidden = encoder(IDS)
    expected, qencoder, qhead = head(hidden), pack(encoder, IDS), pack(head, hidden)
    assert error(head(hidden + 0), expected) > 0.3  # Arithmetic drops the mask.
    outputs = [
        head(qencoder(IDS)),
        qhead(hidden),
        qhead(qencoder(IDS)),
        qhead(hidden + 0, mask=IDS > 0),
        jax.jit(lambda first, second: second(first(IDS)))(qencoder, qhead),
        bitfold.trainable(head, "int8", hidden)(hidden),
    ]
    assert max(error(y, expected) for y in outputs) < 0.03
    assert error(qhead(hidden + 0), head(hidden + 0)) < 0.03


def test_masks_pass_within_nested_inputs_and_outputs():
    ids, x = keras.Input((5,), dtype="int32", name="ids"), keras.Input((5, 32), name="x")
    outputs = {
        "plain": layers.Dense(32)(x),
        "masked": layers.Embedding(40, 32, mask_zero=True)(ids),
    }
    inputs = {"ids": IDS, "x": ROWS[:2, :160].reshape(2, 5, 32)}
    hidden = pack(keras.Model({"ids": ids, "x": x}, outputs), inputs)(inputs)
    both = {name: keras.Input((5, 32), name=name) for name in outputs}
    pooled = [layers.Dense(32)(layers.GlobalAveragePooling1D()(each)) for each in both.values()]
    head = keras.Model(both, pooled)
    assert error(np.array(pack(head, hidden)(hidden)), np.array(head(hidden))) < 0.03
    assert error(head(hidden)[1], head(jax.tree.map(np.array, hidden))[1]) > 0.3


def test_its_layers_run_alone_and_predict_is_in_inference_mode():
    model = sequential(layers.Dense(48, name="first"), layers.RandomFlip(), shape=(8, 8, 32))
    x = np.resize(IMAGES, (2, 8, 8, 32))
    qmodel, expected = pack(model, x, training=False), model.layers[0](x)
    for layer in qmodel.layers[0], qmodel.get_layer("first"), qmodel.get_layer(index=0):
        assert error(layer(x), expected) < 0.03
    assert isinstance(bitfold.dequantize(qmodel.layers[0]), layers.Dense)
    assert error(qmodel.predict(x, verbose=0), expected) < 0.03


def test_a_predict_step_of_the_users_is_run():
    class Custom(keras.Sequential):
        def predict_step(self, state, data):
            y, state = super().predict_step(state, data)
            return -y, state

    qmodel = pack(Custom([keras.Input((192,)), layers.Dense(32)]), ROWS)
    np.testing.assert_array_equal(qmodel.predict_on_batch(ROWS), -qmodel(ROWS))


class Cached(layers.Layer):
    def build(self, shape):
        self.gain, self._gain = self.add_weight((), "ones"), 1.0

    def load_own_variables(self, store):
        super().load_own_variables(store)
        self._gain = float(self.gain)

    def call(self, x):
        return x * self._gain


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: functools.partial(m, training=False)])
def test_state_outside_variables_is_loaded_and_like_keeps_its_own(wrap, tmp_path):
    def adapt(layer, data):  # Discretization.adapt does the same, but imports TensorFlow.
        layer.reset_state()
        layer.update_state(data)
        layer.finalize_state()

    def build():
        steps = layers.Normalization(), layers.Discretization(num_bins=8), Cached()
        model = sequential(*steps, layers.Dense(32))
        adapt(model.layers[1], np.arange(9.0))
        return model

    model, like, x = build(), build(), 10 * ROWS + 5
    model.layers[0].adapt(x)
    adapt(model.layers[1], ROWS)
    model.layers[2].load_own_variables({"0": np.float32(3)})
    bitfold.save(tmp_path / "q", qmodel := pack(wrap(model), x))
    before = like(x)
    np.testing.assert_array_equal(bitfold.load(tmp_path / "q", like=wrap(like))(x), qmodel(x))
    np.testing.assert_array_equal(like(x), before)


def test_statistics_follow_the_arrays_that_a_checkpointer_restores():
    model, blank = (sequential(layers.Normalization(), layers.Dense(32)) for _ in range(2))
    model.layers[0].adapt(x := 10 * ROWS + 5)
    restored = jax.tree.structure(pack(blank, x)).unflatten(jax.tree.leaves(pack(model, x)))
    assert error(restored(x), model(x)) < 0.03
    assert error(bitfold.dequantize(restored)(x), model(x)) < 0.03
    blank.set_weights(model.get_weights())  # Keras goes on using the old statistics.
    assert error(pack(blank, x)(x), blank(x)) < 0.03


def test_a_subclass_with_containers_metrics_and_constants_loads(tmp_path):
    class Net(keras.Model):
        def __init__(self, offset):
            super().__init__()
            self.blocks, self.heads = [layers.Dense(32)], {"only": layers.Dense(32)}
            self.offset, self.mean = np.float32([offset]), keras.metrics.Mean()
            self(ROWS)

        def call(self, x):
            self.mean.update_state(x)
            return self.heads["only"](self.blocks[0](x)) + self.offset

    bitfold.save(tmp_path / "q", pack(model := Net(5), ROWS))
    loaded = bitfold.load(tmp_path / "q", like=Net(0))
    assert error(loaded(ROWS), model(ROWS)) < 0.03
    assert error(loaded.heads["only"](loaded.blocks[0](ROWS)) + 5, model(ROWS)) < 0.03


def test_a_model_with_other_settings_is_refused(tmp_path):
    bitfold.save(tmp_path / "q", pack(sequential(layers.Dense(32, "relu")), ROWS))
    with pytest.raises(ValueError, match="activation = relu, not tanh"):
        bitfold.load(tmp_path / "q", like=sequential(layers.Dense(32, "tanh")))


@pytest.mark.parametrize(
    "format", ["int4", pytest.param(bitfold.Budget(4.5), marks=pytest.mark.slow)]
)
def test_training_changes_only_trainable_variables(format):
    frozen = layers.Dense(128, bias_initializer="ones", trainable=False)
    model = sequential(frozen, layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(32))
    student, optimizer = bitfold.trainable(model, format, ROWS), optax.adamw(0.1, weight_decay=1)

    @jax.jit
    def step(student):
        gradients = jax.grad(lambda student: (student(ROWS) ** 2).mean())(student)
        updates, _ = optimizer.update(gradients, optimizer.init(student), student)
        return optax.apply_updates(student, updates)

    before, after = (bitfold.dequantize(bitfold.quantize(s)) for s in (student, step(student)))
    for old, new in zip(before.variables, after.variables, strict=True):
        assert np.array_equal(old.value, new.value) != old.trainable, old.path
    assert error(before(ROWS), student(ROWS)) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "ConvNeXtTiny"]
)
def test_keras_applications_agree_with_their_dequantized_selves(name):
    model = getattr(keras.applications, name)(
        weights=None, input_shape=(64, 64, 3), include_top=False
    )
    x = np.random.default_rng(0).uniform(0, 255, (2, 64, 64, 3)).astype(np.float32)
    qmodel = bitfold.quantize(model, "int4", x * 0, activations="float")
    assert not any("dequantized" in row.note for row in bitfold.report(qmodel).weights)
    actual, expected = np.float64(qmodel(x)), np.float64(bitfold.dequantize(qmodel)(x))
    assert error(actual, expected) < 1e-3
