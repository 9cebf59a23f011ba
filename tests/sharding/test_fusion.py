"""Fusion survives a second device: a whole model keeps its calls, and a split one its weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import bitfold
from bitfold import intercept, meshes, models, pack, shard
from bitfold._compat import partitioning
from bitfold.ops.backends.native import kernel_calls

pytestmark = [pytest.mark.devices, pytest.mark.filterwarnings("error::UserWarning")]
only_automatic = pytest.mark.parametrize("cluster", [jax.sharding.AxisType.Auto], indirect=True)
COLUMNS, DEPTH = P(None, "model"), P("model")


def counted(f, *args):
    before = kernel_calls()
    return jax.block_until_ready(f(*args)), kernel_calls() - before


def dot(x, w, like):
    is_typed = any(jax.typeof(w).sharding.spec)
    return jnp.matmul(x, w, out_sharding=jax.typeof(like).sharding if is_typed else None)


def norm(x):
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


def layer(p, x):
    h = norm(x)
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], 4, -1) for name in "qkv")
    weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k) / 6)
    x = x + dot(lax.collapse(jnp.einsum("bnts,bsnh->btnh", weights, v), 2), p["o"], x)
    h = norm(x)
    return x + dot(jax.nn.silu(h @ p["gate"]) * (h @ p["up"]), p["down"], x)


def layer_weights(cluster):
    specs = dict.fromkeys(["q", "k", "v", "gate", "up"], COLUMNS) | {"o": DEPTH, "down": DEPTH}
    return {n: pack(cluster.normal(128, 128), "int4", activations="float") for n in specs}, specs


def convnet(p, x):
    convolve = functools.partial(
        lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    x = jax.nn.relu(convolve(x, p["full"], (1, 1)) + p["bias"][None, None, None])
    x = x + convolve(x, p["depthwise"], (1, 1), feature_group_count=x.shape[-1])
    return lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def convnet_weights(cluster, channels):
    shapes = {"full": (3, 3, 64, channels), "depthwise": (3, 3, 1, channels)}
    packed = {
        name: pack(cluster.normal(*shape), "int8", (0, 1, 2), activations="float")
        for name, shape in shapes.items()
    }
    return packed | {"bias": cluster.normal(channels)}


@only_automatic
@pytest.mark.parametrize("model", [layer, convnet])
def test_a_model_on_one_of_two_devices_makes_the_calls_of_one(cluster, model, monkeypatch):
    p = layer_weights(cluster)[0] if model is layer else convnet_weights(cluster, 24)
    x = cluster.normal(*((2, 9, 128) if model is layer else (2, 6, 6, 64)))
    y, calls = counted(intercept(model), p, x)
    with partitioning.on_one_device(True):
        expected, expected_calls = counted(intercept(model), p, x)
    assert calls == expected_calls and calls["attention" if model is layer else "depthwise"]
    np.testing.assert_array_equal(y, expected)


@only_automatic
def test_the_parts_of_a_joined_product_read_their_bias_in_place(cluster):
    run = intercept(lambda w, b, x: jnp.split(x @ w + b[None], [32, 48], -1))
    operands = pack(cluster.normal(64, 96), "int8"), cluster.normal(96), cluster.normal(3, 64)
    assert " slice(" not in jax.jit(run).lower(*operands).compile().as_text()


def test_a_split_layer_is_fused_where_it_lies(cluster):
    (p, specs), x = layer_weights(cluster), cluster.normal(4, 9, 128)
    expected, whole = counted(intercept(layer), p, x)
    split, rows = shard(p, specs, cluster.mesh), cluster.put(x, "data")
    with cluster.active():
        y, calls = counted(cluster.run, intercept(layer), split, rows)
    cluster.close(y, expected)
    assert calls == {op: count * jax.local_device_count() for op, count in whole.items()}


def test_a_split_layer_keeps_its_derivative(cluster):
    (p, specs), x = layer_weights(cluster), cluster.normal(4, 9, 128)
    slope = jax.jit(jax.grad(lambda p, x: jnp.sin(intercept(layer)(p, x)).sum(), 1))
    with cluster.active():
        found = slope(shard(p, specs, cluster.mesh), cluster.put(x, "data"))
    cluster.close(found, slope(p, x), 1e-4)


@only_automatic
@pytest.mark.parametrize("width", [128, 40])
@pytest.mark.parametrize(
    "specs", [(COLUMNS, DEPTH), (DEPTH, COLUMNS), (P(), COLUMNS), (COLUMNS, COLUMNS)], ids=str
)
def test_the_two_weights_of_a_gate_may_be_split_in_any_way(cluster, specs, width):
    @intercept
    def gated(w, bias, x):
        return jax.nn.silu(x @ w[0] + bias[None]) * (x @ w[1])

    w = tuple(pack(cluster.normal(128, width), "int4") for _ in specs)
    split = [shard(*pair, cluster.mesh) for pair in zip(w, specs, strict=True)]
    bias, x = cluster.normal(width), cluster.normal(3, 128)
    y = cluster.run(gated, split, bias, x, most=3 * 128)
    cluster.close(y, gated(w, bias, x))


@only_automatic
@pytest.mark.parametrize("spec", [P(), COLUMNS, DEPTH], ids=str)
def test_a_norm_and_the_parts_of_a_joined_product_follow_any_split(cluster, spec):
    @intercept
    def joined(w, vectors, x):
        gate, up = jnp.split((norm(x) * vectors[0][None]) @ w + vectors[1][None], 2, -1)
        return jax.nn.silu(gate) * up

    w = pack(cluster.normal(128, 192), "int4", activations="float")
    args = (cluster.normal(128), cluster.normal(192)), cluster.normal(3, 128)
    expected, calls = counted(joined, w, *args)
    assert calls == {"matmul": 1}
    cluster.close(cluster.run(joined, shard(w, spec, cluster.mesh), *args, most=3 * 192), expected)


@only_automatic
@pytest.mark.parametrize("spec", [DEPTH, COLUMNS, P(None, None, "model")], ids=str)
def test_stacked_layers_and_their_slices_are_fused_on_any_split(cluster, spec):
    @intercept
    def stacked(w, x):
        x, _ = lax.scan(lambda x, w: (jax.nn.relu(x + x @ w), None), x, w)
        return jax.nn.relu(x @ w[3, :, 50:120])

    w, x = pack(cluster.normal(4, 128, 128), "int4", 1, activations="float"), cluster.normal(3, 128)
    cluster.close(cluster.run(stacked, shard(w, spec, cluster.mesh), x, most=x.size), stacked(w, x))


@only_automatic
@pytest.mark.parametrize(("channels", "by"), [(64, "channel"), (24, "channel"), (24, "image")])
def test_a_convnet_splits_by_channel_or_by_image(cluster, channels, by):
    p, x = convnet_weights(cluster, channels), cluster.normal(4, 6, 6, 64)
    spec = P(None, None, None, "model") if by == "channel" else P()
    split = shard(p, {"full": spec, "depthwise": spec, "bias": P()}, cluster.mesh)
    images = cluster.put(x, "model" if by == "image" else None)
    y = cluster.run(intercept(convnet), split, images, most=x.size * (by == "channel"))
    cluster.close(y, intercept(convnet)(p, x))


def test_the_report_names_the_fusions(cluster):
    p, specs = layer_weights(cluster)
    model = functools.partial(layer, {name: w.dequantize() for name, w in p.items()})
    x = cluster.normal(4, 9, 128)
    whole = bitfold.report(bitfold.quantize(model, "int4", x))
    with cluster.active():
        split = bitfold.quantize(shard(model, specs, cluster.mesh), "int4", cluster.put(x, "data"))
    assert bitfold.report(split).fused == whole.fused and "fused: 1 x attention" in str(whole)


def test_a_split_llama_gives_a_sequence_the_same_bits_in_any_batch(cluster, int4_folder):
    lm, ids = models.load(int4_folder), cluster.rng.integers(300, size=(5, 7))
    split = models.shard(lm, cluster.mesh)
    with cluster.active():
        alone, together = (meshes.to_host(split(rows)) for rows in (ids[:1], ids))
        assert "rsqrt" not in jax.jit(lambda lm: lm(ids)).lower(split).compile().as_text()
    np.testing.assert_array_equal(alone, together[:1])


def test_a_batch_may_be_left_open():
    w = pack(np.ones((64, 32), np.float32), "int4")
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 64"), jnp.float32)
    assert jax.eval_shape(bitfold.matmul, x, w).shape == (x.shape[0], 32)
