import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bitfold
from bitfold import layers, nn
from bitfold.ops.backends.native import kernel_calls


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.float32)


@pytest.mark.parametrize("kind", ["index", "matmul", "packed"])
@pytest.mark.parametrize("axis", [0, 1])
def test_ids_out_of_range_give_zeros_and_no_gradient(kind, axis):
    table, ids = jnp.moveaxis(normal(4, 32), 0, axis), np.array([4, -1, 2])
    options = {"vocabulary_axis": axis, "style": "matmul" if kind == "matmul" else "index"}
    if kind == "packed":
        table = bitfold.pack(table, "int8", axis=1 - axis)
    else:
        gradient = jax.grad(lambda table: layers.embed(table, ids, **options).sum())(table)
        assert gradient.any(1 - axis).tolist() == [False, False, True, False]
    rows = layers.embed(table, ids, **options)
    np.testing.assert_allclose(rows, [[0] * 32] * 2 + [normal(4, 32)[2]], atol=0.02)


def test_a_padding_row_stays_zero_though_the_table_is_tied():
    layer = nn.TiedSoftmax(12, 8, padding_id=-1, rngs=nnx.Rngs(0))
    optimizer, ids = nnx.Optimizer(layer, optax.adamw(0.1), wrt=nnx.Param), np.arange(12)
    before = layer.table[...]
    assert 0.8 < float(abs(before).max()) / (6 / 20) ** 0.5 <= 1
    optimizer.update(layer, nnx.grad(lambda own: own.loss(own(ids) + 1, ids).mean)(layer))
    assert (layer.table[...] != before).any(1).tolist() == [True] * 11 + [False]
    assert not layer.table[-1].any()


def test_a_frozen_table_gets_no_gradient():
    layer, ids = nn.TiedSoftmax(12, 8, frozen=True, rngs=nnx.Rngs(0)), np.arange(12)
    assert layer.table[...].all() and list(nnx.state(layer, nnx.Param)) == ["bias"]
    assert not jax.grad(lambda own: own.loss(own(ids), ids).mean)(layer).table[...].any()


def test_a_packed_table_serves_both_ends():
    table, ids = bitfold.pack(normal(40, 32), "int4", 1, activations="float"), np.arange(5)
    packed, dense = (nn.TiedSoftmax(40, 32, table=t) for t in (table, table.dequantize()))
    for run in (lambda own: own.logits(own(ids)), lambda own: own.loss(own(ids), ids + 1).mean):
        np.testing.assert_allclose(nnx.jit(run)(packed), run(dense), rtol=1e-5, atol=1e-5)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.ends = nn.TiedSoftmax(600, 32, scale=True, padding_id=0, rngs=rngs)
        self.attention = nn.SelfAttention(32, 2, causal=True, rngs=rngs)
        self.out = nn.Projection(32, 32, sharding={2: [None, None], 3: None}, rngs=rngs)

    def __call__(self, ids):
        x = self.ends(ids)
        return self.ends.loss(self.out(self.attention(x).reshape(x.shape)), ids).per_example


@pytest.mark.filterwarnings("error::UserWarning")
def test_quantize_sends_every_use_of_their_weights_to_a_kernel():
    model, ids = Model(nnx.Rngs(0)), np.arange(12).reshape(2, 6)
    qmodel = bitfold.quantize(model, "int8", ids)
    assert [w.note for w in bitfold.report(qmodel).weights if w.format] == [""] * 5
    before = kernel_calls()
    np.testing.assert_allclose(qmodel(ids), model(ids), atol=0.02)
    assert (kernel_calls() - before).keys() == {"matmul", "lookup", "attention"}


def test_bf16_keeps_large_ids_and_float32_losses():
    table = normal(700, 64).astype(jnp.bfloat16)
    loss = layers.Head().loss(table[501:504], table, np.arange(501, 504), with_logits=True)
    assert loss.argmax.tolist() == [501, 502, 503]
    assert (loss.mean.dtype, loss.log_probs.dtype) == (jnp.float32, jnp.bfloat16)
    assert layers.embed(table, 3, scale=True).dtype == jnp.bfloat16
    assert layers.project(table[0], normal(64, 3)).dtype == jnp.bfloat16


@pytest.mark.parametrize("convention", ["full", "gshard"])
def test_weights_of_zero_give_a_loss_of_zero(convention):
    head = layers.Head(convention, z_weight=0.1, denominator="weights")

    def objective(x):
        loss = head.loss(x, normal(9, 4), np.arange(3), weights=np.zeros(3))
        return loss.mean + loss.z_loss

    value, gradient = jax.value_and_grad(objective)(normal(3, 4))
    assert value == 0 and not gradient.any()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_left_padding_gives_zeros_and_spoils_nothing(dtype):
    layer = nn.SelfAttention(8, 2, causal=True, dtype=dtype, rngs=nnx.Rngs(0))
    x, real = normal(2, 6, 8), np.tile(np.arange(6) >= 2, (2, 1))  # As many sequences as heads.
    y, backward = jax.vjp(lambda x: layer(x, real), x)
    assert y.dtype == dtype and not y[:, :2].any()
    np.testing.assert_allclose(y[:, 2:].astype("f"), layer(x[:, 2:]).astype("f"), 0.01, 1e-5)
    assert np.isfinite(backward(y)[0]).all()


def test_dropout_stops_in_evaluation():
    layer, x = nn.SelfAttention(8, 2, dropout_rate=0.5, rngs=nnx.Rngs(0)), normal(1, 5, 8)
    dropped = layer(x, dropout_key=jax.random.key(0))
    layer.eval()
    assert not np.allclose(dropped, layer(x))


def test_both_layouts_of_video_give_the_same_features():
    network = nn.OverFrames(lambda x, shift: jnp.tanh(shift(x)).mean((1, 2)), fraction=0.25)
    videos = normal(2, 3, 2, 2, 8)
    features = network(videos)
    np.testing.assert_allclose(network(videos.swapaxes(0, 1).reshape(6, 2, 2, 8), 3), features)
    np.testing.assert_allclose(network(videos[1:]), features[1:])


def test_a_shift_moves_values_without_multiplying_them():
    x = np.full((2, 8), np.inf, np.float32)
    assert np.isinf(bitfold.temporal_shift(x, 2)).sum(1).tolist() == [7, 7]
    np.testing.assert_array_equal(bitfold.temporal_shift(x, 2, 0.1), x)


def test_mistakes_name_the_argument():
    table, x, ids, rngs = normal(9, 4), normal(2, 3, 4), np.zeros((2, 3), int), nnx.Rngs(0)
    attention, head = nn.SelfAttention(4, 2, rngs=rngs), layers.Head()
    mistakes = {
        "Unknown style": lambda: layers.embed(table, ids, style="gather"),
        "ids must be integers": lambda: layers.embed(table, ids * 1.0),
        "padding_id is 9": lambda: layers.embed(table, ids, padding_id=9),
        "two axes": lambda: layers.embed(x, ids),
        "order is": lambda: layers.embed(table, ids, order=["time", 0, 1]),
        "Unknown convention": lambda: layers.Head("tied"),
        "Pass ids or distribution": lambda: head.loss(x, table),
        "weights must have": lambda: head.loss(x, table, ids, weights=np.ones(3)),
        "soft_cap is -1": lambda: bitfold.cross_entropy(x, table, ids, soft_cap=-1),
        r"needs x \[\.\.\., 9\]": lambda: bitfold.cross_entropy(x, table.T, ids),
        "heads is 3": lambda: nn.SelfAttention(4, 3, rngs=rngs),
        "dropout_rate is 1": lambda: nn.SelfAttention(4, 2, dropout_rate=1, rngs=rngs),
        "needs a dropout_key": lambda: nn.SelfAttention(4, 2, dropout_rate=0.1, rngs=rngs)(x),
        "mask must be boolean": lambda: attention(x, ids),
        "mask has the shape": lambda: attention(x, ids.T > 0),
        "not whole videos": lambda: bitfold.temporal_shift(x, 3),
        "fraction is 0.8": lambda: bitfold.temporal_shift(x, 2, 0.8),
        "with frames=T": lambda: layers.over_frames(lambda x, _: x, x[None]),
        "p is 2": lambda: bitfold.bernoulli(jax.random.key(0), 2),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
