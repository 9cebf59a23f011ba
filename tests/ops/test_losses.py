import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from bitfold import cross_entropy, pack
from bitfold.ops.losses import Logits, summarize


def operands(positions, vocabulary, width=32):
    rng = np.random.default_rng(0)
    x, table = (rng.normal(size=(n, width)).astype("f") / 2 for n in (positions, vocabulary))
    return x, table, rng.integers(vocabulary, size=positions)


def plain(x, table, ids, soft_cap=None, smoothing=0.0):
    logits = x @ table.T if soft_cap is None else soft_cap * jnp.tanh(x @ table.T / soft_cap)
    targets = optax.smooth_labels(jax.nn.one_hot(ids, len(table)), smoothing)
    return optax.softmax_cross_entropy(logits, targets)


def with_gradients(loss, x, table, ids, wrt=(0, 1), **options):
    def weighted(x, table):
        losses = loss(x, table, ids, **options)
        return (losses * jnp.cos(jnp.arange(len(x)))).sum(), losses

    return jax.jit(jax.grad(weighted, wrt, has_aux=True))(x, table)


assert_close = functools.partial(
    jax.tree.map, functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)
)


@pytest.mark.parametrize("vocabulary", [7, 1001, 1030])
@pytest.mark.parametrize("options", [{}, {"soft_cap": 3.0, "smoothing": 0.1}])
def test_it_agrees_with_optax(vocabulary, options):
    x, table, ids = operands(9, vocabulary)
    ids[:3] = -1, vocabulary, vocabulary - 1
    found = (with_gradients(loss, x, table, ids, **options) for loss in (cross_entropy, plain))
    assert_close(*found)


@pytest.mark.parametrize(
    ("positions", "vocabulary", "format", "reduction", "options"),
    [
        (9, 7, None, "sum", {}),
        (263, 2063, None, "mean", {"soft_cap": 3.0, "smoothing": 0.1}),  # Primes: blocks overlap.
        (256, 2048, None, "mean", {}),
        (9, 37, "int8", "mean", {"smoothing": 0.1}),
    ],
)
def test_a_reduced_loss_agrees_with_optax(positions, vocabulary, format, reduction, options):
    x, table, ids = operands(positions, vocabulary)
    ids[:3] = -100, vocabulary, vocabulary - 1
    packed = format and pack(table, format, axis=1, activations="float")

    def ours(x, table):
        return 3 * cross_entropy(x, packed or table, ids, reduction=reduction, **options)

    def theirs(x, table):
        losses = plain(x, packed.dequantize() if format else table, ids, **options)
        return 3 * getattr(losses[2:], reduction)()

    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(x, table) for f in (ours, theirs)))
    assert_close(ours(x, table), theirs(x, table))


@pytest.mark.skipif(jax.device_count() > 1, reason="several devices take four")
def test_a_reduced_loss_takes_three_matmuls_and_any_type():
    x, table, ids = operands(1024, 8192)
    loss = functools.partial(cross_entropy, reduction="mean")
    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(x, table, ids).as_text()
    assert text.count("stablehlo.dot_general") == 3
    assert "1024x8192" not in text and "8192x1024" not in text
    halves = x[:5].astype(jnp.bfloat16), table[:9].astype(jnp.bfloat16)
    value, gradients = jax.value_and_grad(loss, (0, 1))(*halves, np.full(5, -1))
    assert value == 0 and all(g.dtype == jnp.bfloat16 and not g.any() for g in gradients)
    assert loss(x[:0], table, ids[:0]) == 0
    with pytest.raises(ValueError, match="reduction is 'max'"):
        cross_entropy(x, table, ids, reduction="max")


def test_a_loss_scale_saves_the_float16_gradients_of_a_mean():
    x, table, ids = operands(256, 2048)
    x, table = (x / 64).astype(np.float16), table.astype(np.float16)
    ours = jax.grad(lambda table: 2**15 * cross_entropy(x, table, ids, reduction="mean"))(table)
    theirs = jax.grad(lambda table: 2**15 * plain(x.astype("f"), table, ids).mean())(
        table.astype("f")
    )
    np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=1e-6)


def test_a_reduced_loss_is_mapped_and_sharded():
    x, table, ids = operands(12, 40)
    loss = functools.partial(cross_entropy, reduction="sum")
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")
    parts = jax.shard_map(
        lambda *args: jax.lax.psum(loss(*args), "data"),
        mesh=mesh,
        in_specs=(P("data"), P(), P("data")),
        out_specs=P(),
    )

    def mapped(x, table, ids):
        return jax.vmap(loss, (0, None, 0))(x.reshape(3, 4, -1), table, ids.reshape(3, 4)).sum()

    found = [jax.jit(jax.value_and_grad(f, (0, 1)))(x, table, ids) for f in (loss, parts, mapped)]
    assert_close(found[:2], found[1:])


def test_a_packed_table_agrees_with_its_values(monkeypatch):
    monkeypatch.setattr("bitfold.ops.losses._LOGITS_AT_ONCE", 1)
    x, table, ids = operands(302, 37)
    table = pack(table, "int4/rotated", axis=1, activations="float")
    expected = with_gradients(plain, x, table.dequantize(), ids, 0)
    assert_close(with_gradients(cross_entropy, x, table, ids, 0), expected)


def test_the_divergence_of_two_models_is_their_kl():
    x, table, _ = operands(9, 1001)

    def fused(x):
        ours, theirs = summarize([Logits(x, table), Logits(-x[::-1], table.T, axis=1)])
        return theirs.divergence(ours).sum(), ours.argmax

    def whole(x):
        ours, theirs = (jax.nn.log_softmax(each @ table.T) for each in (x, -x[::-1]))
        return (jnp.exp(theirs) * (theirs - ours)).sum(), ours.argmax(-1)

    assert_close(*(jax.jit(jax.value_and_grad(f, has_aux=True))(x) for f in (fused, whole)))


def test_large_logits_any_shape_and_vmap_work():
    x, table, ids = operands(6, 600)
    np.testing.assert_allclose(cross_entropy(1e4 * x, table, ids), plain(1e4 * x, table, ids), 1e-5)
    mapped = jax.vmap(cross_entropy, (0, None, 0))(x, table, ids)
    assert_close(cross_entropy(x.reshape(2, 3, -1), table, ids.reshape(2, 3)).ravel(), mapped)
    assert cross_entropy(x[:0], table, ids[:0]).shape == (0,)


@pytest.mark.parametrize("format", [None, "int8"])
def test_no_pass_has_an_array_of_all_the_logits(format):
    x, table, ids = operands(1024, 8192)
    table = pack(table, format, axis=1) if format else table
    gradient = jax.grad(lambda *args: cross_entropy(*args, ids).sum(), 0 if format else (0, 1))
    text = jax.jit(gradient).lower(x, table).as_text()
    assert "1024x8192" not in text and "8192x1024" not in text
