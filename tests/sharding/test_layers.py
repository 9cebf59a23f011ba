"""The layers and the language models on a mesh give one device's results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import bitfold
from bitfold import layers, models

from ..models.checkpoints import write_checkpoint
from ..models.families.test_decoders import VARIANTS

pytestmark = [pytest.mark.devices, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.mark.parametrize("kind", ["index", "matmul", "packed"])
def test_a_tied_table_split_by_vocabulary_gathers_nothing(cluster, kind):
    table, ids = cluster.normal(1280, 32), cluster.rng.integers(1280, size=(4, 5))
    table = bitfold.pack(table, "int8", axis=1) if kind == "packed" else table
    head = layers.Head(soft_cap=5, smoothing=0.1, z_weight=0.01)

    def objective(shift, table, ids):
        x = layers.embed(table, ids, style=kind.replace("packed", "index"), padding_id=0) + shift
        loss = head.loss(x, table, ids[:, ::-1])
        return loss.mean + loss.z_loss, loss

    run = jax.grad(objective, 0 if kind == "packed" else (0, 1), has_aux=True)
    split = bitfold.shard(table, P("model"), cluster.mesh)
    found = cluster.run(run, 0.5, split, cluster.put(ids, "data"))
    cluster.close(found, jax.jit(run)(0.5, table, ids), 1e-4)


@pytest.mark.parametrize("rate", [0.0, pytest.param(0.2, marks=pytest.mark.slow)])
def test_attention_splits_by_sequence_and_head(cluster, rate):
    x, kernels = cluster.normal(2, 520, 8), [cluster.normal(8, 4, 4) for _ in "qkv"]
    out, mask = cluster.normal(16, 8), cluster.rng.random((2, 520)) < 0.8

    def objective(kernels, out, x, mask):
        options = {"dropout_rate": rate, "dropout_key": jax.random.key(0)}
        y = layers.self_attention(x, kernels, None, mask, causal=True, **options)
        return jnp.sin(layers.project(y.reshape(2, 520, 16), out, ["data", None, None])).sum()

    run = jax.value_and_grad(objective, (0, 1))
    weights = [cluster.put(w, None, "model") for w in kernels], cluster.put(out, "model")
    with cluster.active():
        found = cluster.run(run, *weights, cluster.put(x, "data"), cluster.put(mask, "data"))
    cluster.close(found, jax.jit(run)(kernels, out, x, mask), 1e-4)


def test_operands_may_be_sharded_in_ways_that_clash(cluster):
    def run(table, ids, weights):
        x = layers.embed(table, ids, padding_id=0)
        return layers.Head().loss(x, table, ids, weights=weights).mean

    args = cluster.normal(16, 8), np.arange(16).reshape(4, 4), cluster.normal(4, 4) + 2
    specs = ("data", "model"), ("model",), (None, "model")
    split = (cluster.put(x, *spec) for x, spec in zip(args, specs, strict=True))
    cluster.close(jax.jit(run)(*split), run(*args))


def test_videos_and_masks_do_not_depend_on_the_mesh(cluster):
    def run(x):
        keep = bitfold.bernoulli(jax.random.key(0), 0.7, (24, 8))
        return layers.over_frames(lambda rows, shift: shift(rows).sum((1, 2)) * keep, x)

    x = cluster.normal(8, 3, 2, 2, 8)
    cluster.close(cluster.run(run, cluster.put(x, ("data", "model"))), run(x))


@pytest.mark.parametrize(
    "name", ["int4_folder", pytest.param("gpt2_folder", marks=pytest.mark.slow)]
)
def test_language_models_run_tensor_parallel(cluster, request, common_path, name):
    lm, ids = models.load(request.getfixturevalue(name)), cluster.rng.integers(300, size=(2, 8))
    split = models.shard(lm, cluster.mesh)
    # The vocabulary of 333 does not divide, so here the logits have to be put together.
    found = cluster.run(lambda lm, ids: lm(ids), split, cluster.put(ids, "data"), most=16 * 384)
    cluster.close(found, lm(ids), 0.01)
    assert cluster.share(split) < 1 / cluster.shards + 0.05
    options = {"max_tokens": 4, "temperature": 0, "stop_ids": ()}
    texts = [models.generate_batch(each, ids.tolist(), **options) for each in (split, lm)]
    assert texts[0] == texts[1]
    assert models.evaluate(split, ids.ravel(), lm, context=16).kl < 1e-3
    if name == "int4_folder":
        models.save(common_path / "saved", split)
        cluster.close(models.load(common_path / "saved"), lm, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant", ["granitemoe", "qwen3_5_text", "gpt_oss", "gemma4_text-experts"]
)
def test_experts_and_unusual_layers_are_split(cluster, tmp_path, variant):
    folder = write_checkpoint(tmp_path, variant.split("-")[0], **VARIANTS[variant])
    lm = models.quantize(folder, "int8", activations="float")
    split, ids = models.shard(lm, cluster.mesh), cluster.rng.integers(300, size=(1, 8))
    cluster.close(split(ids), lm(ids), 0.01)
    assert cluster.share(split) < 1 / cluster.shards + 0.15
    texts = [
        models.generate(each, ids[0].tolist(), max_tokens=4, stop_ids=()) for each in (split, lm)
    ]
    assert texts[0].ids == texts[1].ids


@pytest.mark.slow
def test_a_language_model_keeps_its_logits_apart(cluster, tmp_path):
    lm = models.quantize(write_checkpoint(tmp_path, vocab_size=2048), "int4/row")
    ids = cluster.rng.integers(2048, size=(1, 4))
    found = cluster.run(lambda lm: lm(ids), models.shard(lm, cluster.mesh), most=4 * 256)
    assert cluster.share(found) == 1 / cluster.shards
    cluster.close(found, lm(ids), 0.01)
