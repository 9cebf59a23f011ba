"""Unedited Flax NNX models, whose modules are shared and mutable."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from bitfold import QArray, quantize, report

KEY = jax.random.key(0)


def packed(qmodel):
    return {weight.path: weight.axes for weight in report(qmodel).weights if weight.format}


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
def test_state_updates_reach_shared_modules(bench, outer):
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


@pytest.mark.slow
def test_attention_makes_and_fills_its_cache(bench):
    attention = nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))
    x = bench.normal(1, 4, 32)
    q = bench.model(attention, x, matmul=2)
    q.init_cache(x.shape)
    steps = [bench.counted(q, x[:, t : t + 1], decode=True, matmul=2) for t in range(4)]
    bench.close(jnp.concatenate(steps, 1), q(x, mask=nnx.make_causal_mask(x[..., 0])))
    assert q.cache_index[...] == 4


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_caches_are_not_weights_and_sown_values_appear(bench):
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
def test_transforms_leave_weights_packed(bench, case):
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


def test_a_variable_that_the_call_overwrites_stays_float(bench):
    class Memory(nnx.Module):
        def __init__(self):
            self.w, self.state = nnx.Param(bench.normal(64, 64)), nnx.Variable(bench.normal(64, 64))
            self.rate = 1.0

        def __call__(self, x):
            self.state[...] += self.rate
            return x @ self.w[...] @ self.state[...]

    model, x = Memory(), bench.normal(64)
    qmodel = quantize(model, "int4", x)
    notes = {weight.path: weight.note for weight in report(qmodel).weights}
    assert notes == {"state": "overwritten by the call", "w": ""}
    qmodel.rate = 2.0
    qmodel(x)
    bench.close(qmodel.model.state[...], model.state[...] + 2)


def test_a_module_that_is_not_a_pytree_is_refused():
    class Hidden(nnx.Module, pytree=False):
        def __init__(self):
            self.layers = [nnx.Linear(40, 40, rngs=nnx.Rngs(0))]

    with pytest.raises(TypeError, match=r"Hidden hides.*pytree=False"):
        quantize(
            nnx.Sequential(nnx.Linear(40, 40, rngs=nnx.Rngs(0)), Hidden()), "int4", jnp.ones(40)
        )
