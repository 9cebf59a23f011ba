"""The public face: arguments, errors, the report and the wrapper."""

import copy
import dataclasses
import pickle
import subprocess
import sys
import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import (
    Format,
    QArray,
    attention,
    intercept,
    lookup,
    matmul,
    pack,
    quantize,
    report,
)
from bitfold.ops.matmul import kernel_for


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Autoencoder:
    encoder: jax.Array
    decoder: jax.Array
    bias: jax.Array
    name: str = dataclasses.field(default="tiny", metadata={"static": True})

    def __call__(self, x, scale=1):
        return scale * (x @ self.encoder + self.bias)

    def decode(self, z):
        return z @ self.decoder

    def penalty(self):
        return jnp.sum(self.encoder**2)

    @property
    def gram(self):
        return self.encoder.T @ jnp.ones(64)

    def stream(self, x):
        for scale in (1, 2):
            yield self(x, scale)


@pytest.fixture
def model(bench):
    return Autoencoder(bench.normal(64, 32), bench.normal(32, 64), bench.normal(32))


@pytest.fixture
def x(bench):
    return bench.normal(3, 64)


def both(model, x):
    return model.decode(model(x))


@pytest.mark.parametrize(("format", "tolerance"), [("int8", 0.02), ("int4", 0.2), ("nf4", 0.2)])
def test_the_quantized_model_is_close_to_the_original_which_is_left_alone(
    bench, model, x, format, tolerance
):
    q = quantize(model, format, jax.ShapeDtypeStruct(x.shape, x.dtype))
    bench.close(bench.counted(q, x, matmul=1), model(x), tolerance)
    assert isinstance(q.model.encoder, QArray)
    assert isinstance(model.encoder, jax.Array)


def test_the_report_names_every_weight_and_adds_up(model, x):
    q = quantize(model, "int4", x)
    summary = report(q)
    assert [(w.path, w.shape, w.format, w.bytes, w.uses, w.note) for w in summary.weights] == [
        ("encoder", (64, 32), Format.parse("int4"), 64 * 32 * 18 // 32, ("matmul",), ""),
        ("decoder", (32, 64), None, 32 * 64 * 4, (), "not used by the example call"),
        ("bias", (32,), None, 32 * 4, (), "not a matrix"),
    ]
    assert summary.weight_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(q))
    assert summary.bits_per_weight == 8 * summary.weight_bytes / (2 * 64 * 32 + 32)
    for text in (
        "encoder",
        "1,152",
        "float32",
        "not a matrix",
        kernel_for(Format.parse("int4")),
    ):
        assert text in str(summary)


def test_call_finds_weights_that_calling_the_model_misses(bench, model, x):
    q = quantize(model, "int8", x, call=both)
    bench.close(bench.counted(both, q, x, matmul=2), both(model, x), 0.03)


def test_a_function_chooses_each_format(model, x):
    q = quantize(model, lambda path, w: "int3/asym" if path == "decoder" else None, x, call=both)
    encoder, decoder, _ = report(q).weights
    assert (encoder.format, encoder.note) == (None, "left in float by the format function")
    assert str(decoder.format) == "int3/asym"


def test_a_weight_that_packing_would_grow_stays_float(bench):
    p = [bench.normal(64, 32), bench.normal(32, 1)]
    q = quantize(partial(lambda p, x: x @ p[0] @ p[1], p), "int8", bench.normal(64))
    assert [weight.note for weight in report(q).weights] == ["", "no smaller as int8"]


def test_mapped_numpy_weights_are_packed_and_the_rest_become_jax_arrays(bench, tmp_path, x):
    mapped = np.memmap(tmp_path / "w", jnp.bfloat16, "w+", shape=(32, 64))
    mapped[:] = bench.normal(32, 64)
    p = {"w": mapped.T, "b": np.ones(32), "wide": np.eye(32), "order": np.arange(32)[::-1]}
    f = lambda p, x: (x @ p["w"].astype(x.dtype) @ p["wide"] + p["b"])[:, p["order"]]  # noqa: E731
    q = quantize(partial(f, p), "int8", x)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(q))
    bench.close(bench.counted(q, x, matmul=2), f(p, x), 0.02)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(model, x, bad):
    model.encoder = model.encoder.at[3, 3].set(bad)
    with pytest.raises(ValueError, match="Cannot quantize encoder"):
        quantize(model, "int4", x)


def test_what_cannot_be_quantized_is_refused_with_a_way_out(model, x):
    with pytest.raises(ValueError, match="int9"):
        quantize(model, "int9", x)
    with pytest.raises(ValueError, match="int7"):
        quantize(model, "int4", x, activations="int7")
    with pytest.raises(TypeError, match=r"no arrays.*partial\(f, params\)"):
        quantize(lambda x: model(x), "int4", x)
    with pytest.raises(TypeError, match="dict cannot be called"):
        quantize({"w": model.encoder}, "int4", x)
    with pytest.raises(TypeError, match="quantized already"):
        quantize(quantize(model, "int4", x), "int4", x)
    with pytest.raises(TypeError, match="values"):
        quantize(jax.eval_shape(lambda: model), "int4", x)
    with pytest.raises(TypeError, match="from quantize"):
        report(model)


def test_an_unreported_fallback_warns_once(bench, model, x):
    q = quantize(model, "int4", x)
    with pytest.warns(
        UserWarning, match=r"dequantizes weight encoder .*used by (integer_pow|square)"
    ):
        value = q.penalty()
    bench.close(q.penalty(), value)
    bench.close(value, bench.dequantized(q).penalty())


def test_attributes_properties_and_generators_are_forwarded(bench, model, x):
    q = quantize(model, "int4", x, activations="float")
    assert (q.name, q.bias is q.model.bias, q.encoder is q.model.encoder) == ("tiny", True, True)
    assert "decode" in dir(q)
    assert not hasattr(q, "missing")
    bench.close(q.gram, bench.dequantized(q).gram)
    bench.close(list(q.stream(x)), [q(x), q(x, scale=2)])


def test_the_wrapper_survives_pickling_copying_and_tree_functions(bench, model, x):
    q = quantize(model, "int4", x)
    for other in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), jax.device_put(q)):
        assert report(other) == report(q)
        bench.close(other(x), q(x), 0)


def test_a_call_is_traced_once_for_each_shape_and_static_value(bench):
    @dataclasses.dataclass
    class Config:
        scale: float

    traces = []

    def f(w, x, config):
        traces.append(config)
        return {"y": config.scale * x @ w, "label": "done"}

    w, x, config = pack(bench.normal(64, 32), "int8"), bench.normal(64), Config(1.0)
    first = intercept(f)(w, x, config)
    assert intercept(f)(w, -x, Config(1.0))["label"] == "done"
    assert len(traces) == 1
    config.scale = 2.0
    bench.close(intercept(f)(w, x, config)["y"], 2 * first["y"])


def test_equal_static_values_of_different_types_are_told_apart():
    f = intercept(lambda value: jnp.asarray(value))
    assert [f(value).dtype for value in (1, 1.0, True)] == [jnp.int32, jnp.float32, jnp.bool_]


def test_a_weight_that_is_returned_untouched_stays_packed(bench):
    w = pack(bench.normal(64, 32), "int4")
    assert intercept(lambda p: p)({"w": w})["w"] is w


def test_arrays_returned_inside_an_ordinary_object_are_refused(x):
    with pytest.raises(TypeError, match="SimpleNamespace, which is not a pytree"):
        intercept(lambda x: types.SimpleNamespace(y=x + 1))(x)


def test_arguments_that_hide_arrays_or_are_changed_do_not_pass_in_silence(bench):
    w, x = bench.normal(64, 64), bench.normal(64)
    with pytest.raises(TypeError, match="is passed arrays inside a SimpleNamespace"):
        quantize(partial(lambda w, b: b.x @ w, w), "int4", types.SimpleNamespace(x=x))
    with pytest.raises(TypeError, match="changes a list or dict"):
        quantize(partial(lambda w, c: c.update(h=c["h"] @ w), w), "int4", {"h": x})


def test_the_librarys_own_ops_work_inside_a_model(bench):
    def f(p, ids):
        x = matmul(lookup(p["table"], ids), p["w"]).reshape(1, 3, 2, 16)
        return attention(x, x, x, causal=True)

    p = {"table": bench.normal(50, 40), "w": bench.normal(40, 32)}
    bench.function(f, p, jnp.array([3, 50, -1]), matmul=1, lookup=1)


def test_strict_promotion_is_no_obstacle(bench):
    def f(p, ids):
        x = jnp.take(p["table"], ids, axis=0)
        return jnp.einsum("td,tdf->tf", x, jnp.take(p["w"], ids % 3, axis=0)[:, 4:])

    p = {"table": bench.normal(50, 40), "w": bench.normal(3, 44, 32)}
    ids = jnp.array([3, 49, 7])
    q = quantize(partial(f, p), "int8", ids)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        bench.close(bench.counted(q, ids, matmul=1, lookup=1), f(p, ids), 0.03)


def test_an_empty_batch_gives_an_empty_result(bench, model, x):
    assert bench.counted(quantize(model, "int4", x), x[:0]).shape == (0, 32)


def test_float64_models_keep_their_dtype(bench):
    with jax.enable_x64():
        w, ids = bench.normal(3, 50, 40, dtype=jnp.float64), jnp.array([3, 49, 7])
        f = lambda w, ids: jax.lax.map(lambda w: w[ids] @ w.T, w)  # noqa: E731
        bench.function(f, w, ids, matmul=3, lookup=3)


@pytest.mark.slow
def test_the_transformation_does_not_import_flax():
    code = "import sys, bitfold.io; assert not {'flax', 'equinox'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("torch.nn.modules.module", "PyTorch.*bitfold.models.quantize.*torchax"),
        ("tensorflow.python.module.module", "TensorFlow.*tf2jax"),
        ("onnx.onnx_ml_pb2", "ONNX.*jaxonnxruntime"),
    ],
)
def test_another_librarys_model_is_named_with_a_way_to_convert_it(module, message):
    base = type("Module", (), {"__module__": module})  # The libraries take seconds to import.
    net = type("Net", (base,), {"__call__": lambda self, x: x})()
    for model in (net, net.__call__, partial(net)):
        with pytest.raises(TypeError, match=message):
            quantize(model, "int4", jnp.ones(4))
