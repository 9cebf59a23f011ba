"""Unedited models from Equinox, Flax Linen, Haiku and Flax NNX."""

from functools import partial

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from bitfold import QArray
from bitfold.transform import quantize, report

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
    assert sum("narrow groups" in weight.note for weight in report(q).weights) == 2


def test_haiku_attention_and_lstm(bench):
    def forward(ids):
        x = hk.Embed(50, 32)(ids)
        x = hk.MultiHeadAttention(4, 8, w_init=hk.initializers.VarianceScaling())(x, x, x)
        core = hk.LSTM(24)
        return hk.dynamic_unroll(core, x, core.initial_state(2), time_major=False)[0]

    net, ids = hk.without_apply_rng(hk.transform(forward)), jnp.arange(10).reshape(2, 5)
    bench.model(partial(net.apply, jax.jit(net.init)(KEY, ids)), ids, lookup=1, matmul=2 + 5)


class Stateful(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.again = nnx.Linear(40, 40, rngs=rngs)
        self.norm = self.same_norm = nnx.BatchNorm(40, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.same_norm(self.again(self.norm(self.first(x)))))


def float_twin(qmodel):
    twin = nnx.clone(qmodel.model)
    for _, node in nnx.iter_graph(twin):
        if isinstance(node, nnx.Param) and isinstance(node.get_raw_value(), QArray):
            node.set_raw_value(node.get_raw_value().dequantize())
    return twin


@pytest.mark.parametrize("outer", [lambda f: f, nnx.jit], ids=["plain", "nnx.jit"])
def test_nnx_state_updates_reach_shared_modules(bench, outer):
    model, x = Stateful(), bench.normal(6, 40)
    q = quantize(model, "int4", x, activations="float")
    twin, run = float_twin(q), outer(lambda model, x: model(x))
    assert packed(q) == {"again.kernel": (0,)}
    assert q.model.first is q.model.again
    for _ in range(2):
        bench.close(bench.counted(run, q, x, matmul=2), twin(x))
    bench.close(q.norm.mean[...], twin.norm.mean[...])

    q.eval()
    twin.eval()
    bench.close(run(q, x), twin(x))
    assert not model.norm.mean[...].any()
    assert not model.dropout.deterministic
    assert isinstance(model.first.kernel.get_raw_value(), jax.Array)


def test_nnx_attention_makes_and_fills_its_cache(bench):
    attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    x = bench.normal(1, 4, 32)
    q = bench.model(attention, x, matmul=2)
    q.init_cache(x.shape)
    steps = [bench.counted(q, x[:, t : t + 1], decode=True, matmul=2) for t in range(4)]
    bench.close(jnp.concatenate(steps, 1), q(x, mask=nnx.make_causal_mask(x[..., 0])))
    assert q.cache_index[...] == 4


def test_nnx_caches_are_not_weights_and_sown_values_appear(bench):
    class Reader(nnx.Module):
        def __init__(self):
            self.memory = nnx.Cache(bench.normal(40, 40))
            self.linear = nnx.Linear(40, 40, rngs=nnx.Rngs(0))

        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", x)
            return self.linear(x @ self.memory[...])

    x = bench.normal(2, 40)
    q = quantize(Reader(), "int4", x)
    assert [weight.path for weight in report(q).weights] == ["linear.bias", "linear.kernel"]
    q(x), q(2 * x)
    np.testing.assert_array_equal(q.seen.get_value(), [x, 2 * x])


class Looping(nnx.Module):
    def __init__(self, construct):
        self.construct = construct
        self.linear = nnx.Linear(40, 40, rngs=nnx.Rngs(0))
        self.stack = nnx.vmap(lambda key: nnx.Linear(40, 40, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY, 3)
        )

    def __call__(self, x):
        return self.construct(self, x)


NNX_CONSTRUCTS = {
    "scan": (lambda m, x: nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, m.stack), 3),
    "while": (
        lambda m, x: nnx.while_loop(
            lambda s: s[2] < 2, lambda s: (s[0], s[0].linear(s[1]), s[2] + 1), (m, x, 0)
        )[1],
        2,
    ),
    "cond": (
        lambda m, x: nnx.cond(x[0, 0] > 0, lambda m: m.linear(x), lambda m: -m.linear(x), m),
        1,
    ),
    "remat": (lambda m, x: nnx.remat(lambda m, x: m.linear(x))(m, x), 1),
    "jit": (lambda m, x: nnx.jit(lambda m, x: m.linear(x))(m, x), 1),
    "vmap": (lambda m, x: nnx.vmap(lambda layer: layer(x))(m.stack), 1),
}


@pytest.mark.parametrize("case", NNX_CONSTRUCTS)
def test_nnx_transforms_leave_weights_packed(bench, case):
    construct, calls = NNX_CONSTRUCTS[case]
    x = bench.normal(2, 40)
    q = quantize(Looping(construct), "int4", x, activations="float")
    expected = float_twin(q)(x)
    for _ in range(2):
        bench.close(bench.counted(q, x, matmul=calls), expected)
    assert [weight.note for weight in report(q).weights if weight.format] == [""]


def test_lora_factors_train_beside_packed_weights(bench):
    model, x = nnx.LoRALinear(40, 21, lora_rank=4, rngs=nnx.Rngs(0)), bench.normal(8, 40)
    q = quantize(model, lambda path, _: None if "lora" in path else "int4", x)
    optimizer = nnx.Optimizer(q, optax.adam(0.03), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(q, optimizer):
        argnums = nnx.DiffState(0, nnx.LoRAParam)
        loss, grads = nnx.value_and_grad(lambda q: jnp.mean(q(x) ** 2), argnums=argnums)(q)
        optimizer.update(q, grads)
        return loss

    losses = [step(q, optimizer) for _ in range(30)]
    assert packed(q) == {"kernel": (0,)}
    assert losses[-1] < 0.7 * losses[0]
