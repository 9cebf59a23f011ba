"""Packed weights on a mesh give one device's results, and stay where they are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import bitfold
from bitfold import meshes, pack, shard
from bitfold.formats.tiers import Tiered

pytestmark = [pytest.mark.devices, pytest.mark.filterwarnings("error::UserWarning")]


def with_gradient(f):
    def run(w, x):
        y, backward = jax.vjp(functools.partial(f, w), x)
        return y, backward(jnp.sin(y))

    return run


@pytest.mark.parametrize(
    ("format", "spec"),
    [
        ("int4", P(None, "model")),
        pytest.param("int3/g64/asym", P("model", "data"), marks=pytest.mark.slow),
        ("nl4/g128/rotated", P("model")),
        ("trellis3/row", P("data", "model")),
        pytest.param("int8/row", P("model"), marks=pytest.mark.slow),
    ],
)
def test_a_matrix_splits_by_rows_or_columns(cluster, format, spec):
    w, x = pack(cluster.normal(512, 128), format), cluster.normal(4, 3, 512)
    split, rows = shard(w, spec, cluster.mesh), None if "data" in spec else "data"
    assert split.shape == w.shape and split.sharding.is_equivalent_to(
        split.sharding.update(spec=spec), 2
    )
    assert cluster.share(split.codes) <= 1 / cluster.shards
    run = with_gradient(lambda w, x: bitfold.matmul(x, w))
    found = cluster.run(run, split, cluster.put(x, rows, None, spec[0]))
    cluster.close(found, jax.jit(run)(w, x), 1e-3 if "rotated" in format else 1e-5)
    cluster.close(split.dequantize(), w.dequantize())


def test_the_plain_definition_splits_too(cluster, monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "jax")
    w, x = pack(cluster.normal(128, 64), "int4"), cluster.normal(3, 128)
    found = cluster.run(bitfold.matmul, x, shard(w, P(None, "model"), cluster.mesh))
    cluster.close(found, bitfold.matmul(x, w))


def test_a_weight_that_does_not_divide_is_split_all_the_same(cluster):
    w, x = pack(cluster.normal(33, 200), "int4"), cluster.normal(3, 33)
    split = shard(w, P("model"), cluster.mesh)
    assert split.shape == w.shape and cluster.share(split) == 1 / cluster.shards
    cluster.close(cluster.run(bitfold.matmul, x, split, most=3 * 256), bitfold.matmul(x, w))


@pytest.mark.parametrize("spec", [P("model"), P(None, "model")])
def test_a_table_is_packed_and_read_where_it_lies(cluster, spec):
    table, ids = cluster.normal(64, 256), np.array([[0, 63, 17], [64, -1, 40]])
    split = pack(cluster.put(table, *spec), "int4/rotated", axis=1)
    assert cluster.share(split.codes) == 1 / cluster.shards
    found = cluster.run(bitfold.lookup, split, cluster.put(ids, "data"))
    cluster.close(found, bitfold.lookup(pack(table, "int4/rotated", axis=1), ids))


STACKED = {
    "scan": lambda w, x: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0],
    "experts": lambda w, x: jnp.einsum("emk,ekn->emn", x.reshape(4, 2, -1), w),
    "vmap": lambda w, x: jax.vmap(bitfold.matmul)(x.reshape(4, 2, -1), w),
    "all": lambda w, x: jnp.einsum("mk,ekn->men", x, w),
    "slices": lambda w, x: x @ w[1, :, 20:90] + x @ w[3, :, 50:120],
    "ragged": lambda w, x: lax.ragged_dot(x, w, jnp.array([3, 0, 1, 3])),
}


@pytest.mark.parametrize("cluster", [jax.sharding.AxisType.Auto], indirect=True)
@pytest.mark.parametrize("spec", [P("model"), P(None, "data", "model")], ids=["stack", "matrix"])
@pytest.mark.parametrize("use", STACKED)
def test_a_stack_splits_however_it_is_used(cluster, use, spec):
    format = "int4" if use == "all" else "int4/rotated"
    w, x = pack(cluster.normal(4, 128, 128), format, 1, activations="float"), cluster.normal(8, 128)
    run = with_gradient(STACKED[use] if use == "vmap" else bitfold.intercept(STACKED[use]))
    found = cluster.run(run, shard(w, spec, cluster.mesh), x, most=4 * x.size)
    cluster.close(found, jax.jit(with_gradient(STACKED[use]))(w.dequantize(), x), 1e-4)


def mlp(p, x):
    hidden = jax.nn.silu(x @ p["gate"]) * (x @ p["up"])
    is_typed = any(jax.typeof(p["down"]).sharding.spec)
    return jnp.matmul(hidden, p["down"], out_sharding=jax.typeof(x).sharding if is_typed else None)


def both_mlps(cluster, function=mlp):
    shapes = {"gate": (64, 256), "up": (64, 256), "down": (256, 64)}
    model = functools.partial(function, {n: cluster.normal(*shape) for n, shape in shapes.items()})
    specs = {"gate": P(None, "model"), "up": P(None, "model"), "down": P("model")}
    return model, shard(model, specs, cluster.mesh), cluster.normal(8, 64)


def test_a_sharded_model_is_quantized_saved_and_loaded_as_it_lies(cluster, common_path):
    model, split, x = both_mlps(cluster)
    whole, rows = bitfold.quantize(model, "int4", x), cluster.put(x, "data")
    with cluster.active():
        bitfold.save(common_path / "mlp", bitfold.quantize(split, "int4", rows))
        loaded = bitfold.load(common_path / "mlp", split)
        found = cluster.run(lambda q, x: q(x), loaded, rows)
    assert cluster.share(loaded) == 1 / cluster.shards
    cluster.close(found, whole(x))
    cluster.close(bitfold.load(common_path / "mlp", model), whole, 0)


def test_an_abstract_model_of_any_size_says_where_to_load(cluster, common_path):
    model = functools.partial(lambda w, x: x @ w, cluster.normal(32, 101))
    split = shard(bitfold.quantize(model, "int4", np.ones(32)), P(None, "model"), cluster.mesh)
    bitfold.save(common_path / "odd", split)
    with cluster.active():
        like = jax.eval_shape(lambda q: q, split) if cluster.mesh.explicit_axes else split
        assert cluster.share(bitfold.load(common_path / "odd", like)) == 1 / cluster.shards


def test_a_models_own_shard_map_gets_each_devices_part(cluster):
    def manual(p, x):
        def block(x, up, down):
            return lax.psum(jnp.tanh(x @ up) @ down.T, "model")

        specs = P(), P(None, "model"), P(None, "model")
        mapped = jax.shard_map(block, mesh=cluster.mesh, in_specs=specs, out_specs=P())
        return mapped(x, p["up"], p["down"].T)

    model, split, x = both_mlps(cluster, manual)
    found = cluster.run(lambda q, x: q(x), bitfold.quantize(split, "int4", x), x)
    up, down = (pack(model.args[0][name], "int4") for name in ("up", "down"))
    cluster.close(found, bitfold.matmul(jnp.tanh(bitfold.matmul(x, up)), down))


@pytest.mark.parametrize("weights", ["whole", pytest.param("split", marks=pytest.mark.slow)])
def test_calibration_on_sharded_batches_finds_the_same(cluster, weights):
    model, split, x = both_mlps(cluster)
    batches = [cluster.normal(256, 64) * np.geomspace(0.1, 9, 64, dtype="f")[None] for _ in "ab"]
    axes = "data" if weights == "split" else ("data", "model")
    rows = [cluster.put(batch, axes) for batch in batches]
    x = np.zeros(x.shape, x.dtype)  # Real values would be run, and show three bits to be far off.
    whole = bitfold.quantize(model, "int3", x, method=bitfold.gptq(batches))
    start = split if weights == "split" else model
    found = bitfold.quantize(start, "int3", cluster.put(x, axes), method=bitfold.gptq(rows))
    errors = [list(bitfold.report(each).errors.values()) for each in (found, whole)]
    np.testing.assert_allclose(*errors, rtol=0.02)
    codes = [meshes.to_host(jax.tree.leaves(each)[0]) for each in (found, whole)]
    assert np.mean(np.equal(*codes)) > 0.8


@pytest.mark.parametrize("activations", ["float", pytest.param("int4", marks=pytest.mark.slow)])
def test_a_student_trains_and_graduates_on_a_mesh(cluster, activations):
    model, split, x = both_mlps(cluster)
    rows, gradient = cluster.put(x, "data"), jax.jit(jax.grad(lambda s, x: jnp.sin(s(x)).sum()))
    whole = bitfold.trainable(model, "int4", x, activations=activations)
    with cluster.active():
        student = bitfold.trainable(split, "int4", rows, activations=activations)
        found, qmodel = gradient(student, rows), bitfold.quantize(student)
        cluster.close(qmodel(rows), student(rows))
    cluster.close(found.model, gradient(whole, x).model, 1e-4)
    assert cluster.share(qmodel) < 1.01 / cluster.shards


def test_a_split_that_no_kernel_can_follow_is_said_aloud(cluster):
    w, x = pack(cluster.normal(32, 16), "int4"), cluster.normal(3, 32)
    broken = jax.tree.map(lambda leaf: cluster.put(leaf, None, None, "model"), w)
    with pytest.warns(UserWarning, match="every call gathers it"):
        cluster.close(bitfold.matmul(x, broken), bitfold.matmul(x, w))
        with pytest.raises(AssertionError, match="all-gather"):
            cluster.run(bitfold.matmul, x, broken)


def test_mistakes_name_the_weight(cluster):
    model = {"w": pack(cluster.normal(3, 32, 16), "int4", axis=1)}
    with pytest.raises(ValueError, match="Cannot shard w"):
        shard(model, P("model"), cluster.mesh)
    with pytest.raises(ValueError, match="specs has 'v'"):
        shard(model, {"v": P()}, cluster.mesh)
    with pytest.raises(ValueError, match="no mesh"):
        shard(model, P())


@pytest.mark.parametrize(
    "spec", [P(None, "model"), pytest.param(P("model"), marks=pytest.mark.slow)]
)
def test_a_tiered_table_splits_tier_by_tier(cluster, spec):
    formats = {48: "int6/g64/rotated", 208: "trellis3/row/rotated"}
    tiers = [pack(cluster.normal(512, columns), format) for columns, format in formats.items()]
    w, ids = Tiered(tiers, jnp.asarray(cluster.normal(2, 512))), np.array([3, 47, 48, 255])

    @jax.jit
    def tied(w):
        rows = bitfold.lookup(w, ids, vocabulary_axis=1)
        return rows, bitfold.matmul(np.ones((2, 512), np.float32), w), w.dequantize()

    split = shard(w, spec, cluster.mesh)
    assert cluster.share(split) < 0.75
    with cluster.active():
        found = tied(split)
    cluster.close(found, tied(w), 2e-2)
