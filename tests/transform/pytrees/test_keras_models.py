import copy
import gc
import weakref

import jax
import keras
import numpy as np
import pytest
from keras import layers

import bitfold

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IMAGES = np.random.default_rng(0).normal(size=(70, 8, 8, 3)).astype(np.float32)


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
    if bitfold.ops.fused.obstacle():
        pytest.skip("only the CPU kernels fuse")
    assert dict(bitfold.report(qmodel).fused).keys() >= {
        "convolution + scale + bias + relu6",
        "depthwise convolution + bias + swish",
        "layer norm",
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
    with pytest.raises(TypeError, match="packed"):
        qmodel.get_layer("stem")(IMAGES)
    with pytest.raises(TypeError, match="Build it"):
        bitfold.quantize(Autoencoder([4, 4]), "int4", IMAGES)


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
