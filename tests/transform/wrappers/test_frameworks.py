"""Unedited models from Equinox, Flax Linen and Haiku."""

from functools import partial

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
from flax import linen

from bitfold import quantize, report

KEY = jax.random.key(0)


def packed(qmodel):
    return {weight.path: weight.axes for weight in report(qmodel).weights if weight.format}


def test_equinox_mlp(bench):
    q = bench.model(eqx.nn.MLP(40, 21, 64, 2, key=KEY), bench.normal(40), matmul=3)
    assert packed(q) == {f"layers.{i}.weight": (1,) for i in range(3)}
    assert isinstance(q.model, eqx.nn.MLP)
    bench.counted(eqx.filter_jit(eqx.filter_vmap(q)), bench.normal(5, 40), matmul=3)
    bench.counted(q.layers[1], bench.normal(64), matmul=1)


def test_equinox_attention_convolution_embedding_and_recurrence(bench):
    class Net(eqx.Module):
        embed: eqx.nn.Embedding
        conv: eqx.nn.Conv1d
        attention: eqx.nn.MultiheadAttention
        cell: eqx.nn.GRUCell

        def encode(self, ids):
            x = self.conv(jax.vmap(self.embed)(ids).T).T
            return self.attention(x, x, x)

        def __call__(self, ids):
            return jax.lax.scan(
                lambda h, x: (self.cell(x, h), None), jnp.zeros(32), self.encode(ids)
            )[0]

    net = Net(
        eqx.nn.Embedding(50, 32, key=KEY),
        eqx.nn.Conv1d(32, 32, 3, key=KEY),
        eqx.nn.MultiheadAttention(4, 32, key=KEY),
        eqx.nn.GRUCell(32, 32, key=KEY),
    )
    ids = jnp.arange(5)
    q = bench.model(net, ids, lookup=1, matmul=1 + 2 + 3 * 2)
    assert len(packed(q)) == 8
    bench.close(bench.counted(q.encode, ids, lookup=1, matmul=3), bench.dequantized(q).encode(ids))


def test_equinox_state_is_passed_through(bench):
    def build():
        return eqx.nn.Sequential(
            [eqx.nn.Linear(40, 8, key=KEY), eqx.nn.BatchNorm(8, "b", mode="ema")]
        )

    def run(model, x, state):
        return jax.vmap(model, (0, None), (0, None), axis_name="b")(x, state)

    (model, state), x = eqx.nn.make_with_state(build)(), bench.normal(6, 40)
    q = quantize(model, "int4", x, state, call=run, activations="float")
    bench.close(bench.counted(run, q, x, state, matmul=1), run(bench.dequantized(q), x, state))


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        x = x + linen.MultiHeadDotProductAttention(4)(linen.LayerNorm()(x))
        return x + linen.Dense(32)(linen.gelu(linen.Dense(48)(x))), None


class LinenTransformer(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(50, 32)
        blocks = linen.scan(
            linen.remat(LinenBlock),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=3,
        )
        return embed.attend(blocks(name="blocks")(embed(ids), None)[0])


def test_linen_transformer_with_scanned_layers_and_a_tied_head(bench):
    net, ids = LinenTransformer(), jnp.arange(10).reshape(2, 5)
    q = bench.model(
        partial(net.apply, jax.jit(net.init)(KEY, ids)), ids, lookup=1, matmul=3 * 4 + 1
    )
    attention = "params.blocks.MultiHeadDotProductAttention_0"
    assert packed(q) == {
        "params.Embed_0.embedding": (1,),
        "params.blocks.Dense_0.kernel": (1,),
        "params.blocks.Dense_1.kernel": (1,),
        f"{attention}.out.kernel": (1, 2),
        **{f"{attention}.{name}.kernel": (1,) for name in ("query", "key", "value")},
    }


def test_linen_keyword_arguments_and_mutable_collections(bench):
    net = linen.Sequential(
        [linen.Conv(24, (3, 3)), linen.BatchNorm(False), linen.ConvTranspose(8, (2, 2), (2, 2))]
    )
    x = bench.normal(2, 5, 5, 8)
    q = bench.model(partial(net.apply, net.init(KEY, x), mutable=["batch_stats"]), x, matmul=2)
    assert set(q(x)[1]) == {"batch_stats"}


def test_linen_lstm_that_concatenates_its_gates(bench):
    net, x = linen.RNN(linen.OptimizedLSTMCell(32)), bench.normal(2, 5, 40)
    q = bench.model(partial(net.apply, jax.jit(net.init)(KEY, x)), x, matmul=2 * 5)
    assert len(packed(q)) == 8


def test_equinox_custom_derivative(bench):
    @eqx.filter_custom_vjp
    def tripled(x, layer):
        return layer(x)

    tripled.def_fwd(lambda perturbed, x, layer: (layer(x), None))
    tripled.def_bwd(lambda _, g, perturbed, x, layer: 3 * g @ layer.weight)
    x = bench.normal(40)
    q = bench.function(
        lambda layer, x: tripled(x, layer), eqx.nn.Linear(40, 21, key=KEY), x, matmul=1
    )
    expected = 3 * q.model.args[0].weight.dequantize().sum(0)
    bench.close(jax.grad(lambda x: q(x).sum())(x), expected)


def test_haiku_mobilenet(bench):
    def forward(x):
        channels = (32, 64)
        return hk.nets.MobileNetV1((1, 2), channels, num_classes=21)(x, is_training=False)

    def initial(x):
        return hk.nets.MobileNetV1((1, 2), (32, 64), num_classes=21)(x, is_training=True)

    x = bench.normal(2, 16, 16, 3)
    params, state = jax.jit(hk.transform_with_state(initial).init)(KEY, x)
    net = hk.without_apply_rng(hk.transform_with_state(forward))
    q = bench.model(partial(net.apply, params, state), x, matmul=4)
    assert not any("dequantized" in weight.note for weight in report(q).weights)


def test_haiku_attention_and_lstm(bench):
    def forward(ids):
        x = hk.Embed(50, 32)(ids)
        x = hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())(x, x, x)
        core = hk.LSTM(24)
        return hk.dynamic_unroll(core, x, core.initial_state(2), time_major=False)[0]

    net, ids = hk.without_apply_rng(hk.transform(forward)), jnp.arange(10).reshape(2, 5)
    bench.model(partial(net.apply, jax.jit(net.init)(KEY, ids)), ids, lookup=1, matmul=2 + 5)
