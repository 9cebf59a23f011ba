"""Attention reaches the kernel however it is spelled, and nothing else does."""

import functools
import random

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import bitfold
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.backends.native import kernel_calls

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def by_hand(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def by_reciprocal(s):
    e = jnp.exp(s - lax.stop_gradient(s.max(-1))[..., None])
    return e * (1 / e.sum(-1))[..., None]


def with_one_more(s):
    e = jnp.exp(s - s.max(-1, keepdims=True))
    return e / (1 + e.sum(-1, keepdims=True))


SOFTMAXES = [
    jax.nn.softmax,
    jax.jit(jax.nn.softmax),
    by_hand,
    by_reciprocal,
    lambda s: jnp.exp(jax.nn.log_softmax(s)),
    lambda s: jax.nn.softmax(s.swapaxes(-1, -2), axis=-2).swapaxes(-1, -2),
    lambda s: jax.nn.softmax(s.reshape(-1, s.shape[-1])).reshape(s.shape),
]
NEAR_MISSES = [
    with_one_more,
    jax.nn.sigmoid,
    lambda s: jax.nn.softmax(s, axis=-2),
    lambda s: jax.nn.softmax(s, axis=1),
    lambda s: jax.nn.softmax(s, axis=(-2, -1)),
    lambda s: jax.nn.softmax(s) ** 2,
    lambda s: jax.nn.softmax(s) * 0.5,
    lambda s: jax.nn.softmax(jnp.abs(s)),
    lambda s: jax.nn.softmax(s.clip(-500, 500)),
    lambda s: (
        (e := jnp.exp(s - s.max(-1, keepdims=True)) * np.tri(6, dtype=bool))
        / (e.sum(-1, keepdims=True) + 1e-20)
    ),
    lambda s: jax.nn.softmax(s)[..., ::-1],
    lambda s: jax.nn.softmax(s) * jax.random.bernoulli(KEY, 0.9, s.shape) / 0.9,
    lambda s: jnp.exp(s - s.max(-1, keepdims=True)) / jnp.exp(s).sum(-1, keepdims=True),
    # The sum has lost its axis, and so divides along the wrong one.
    lambda s: jnp.exp(jnp.tanh(s)) / jnp.exp(jnp.tanh(s)).sum(-1)[..., None, :],
]


def by_einsum(q, k, v, weigh):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    return jnp.einsum("bnts,bsnh->btnh", weigh(jnp.einsum("btnh,bsnh->bnts", q, k)), v)


def by_matmul(q, k, v, weigh):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return (weigh(q @ k.mT) @ v).swapaxes(1, 2)


def keys_first(q, k, v, weigh):
    k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], 2) for x in (k, v))
    return jnp.einsum("bsnh,bnts->btnh", v, weigh(jnp.einsum("bsnh,btnh->bnst", k, q).mT))


def heads_in_the_batch(q, k, v, weigh):
    (b, t, n, _), s = q.shape, k.shape[1]
    k, v = (jnp.repeat(x, n // k.shape[2], 2) for x in (k, v))
    q, k, v = (lax.collapse(x.swapaxes(1, 2), 0, 2) for x in (q, k, v))
    weights = weigh((q @ k.mT).reshape(b, n, t, s)).reshape(-1, t, s)
    return (weights @ v).reshape(b, n, t, -1).swapaxes(1, 2)


def grouped(q, k, v, weigh):
    (b, t, n, h), (_, s, g, _) = q.shape, k.shape
    scores = jnp.einsum("btkgh,bskh->bkgts", q.reshape(b, t, g, -1, h), k)
    weights = weigh(scores.reshape(b, n, t, s)).reshape(scores.shape)
    return jnp.einsum("bkgts,bskh->btkgh", weights, v).reshape(b, t, n, -1)


def positions(s):
    return jnp.arange(s.shape[-2])[:, None], jnp.arange(s.shape[-1])[None]


# Each takes scores [B, N, T, S], padding [B, S], a bias [N, T, S] and a score for masked keys.
EDITS = [
    lambda s, seen, bias, low: s * 0.3,
    lambda s, seen, bias, low: s / jnp.sqrt(7.0),
    lambda s, seen, bias, low: 3 * jnp.tanh(s / 3),
    lambda s, seen, bias, low: s + bias,
    lambda s, seen, bias, low: s - 0.1 * abs(jnp.subtract(*positions(s))),
    lambda s, seen, bias, low: jnp.where(seen[:, None, None], s, low),
    lambda s, seen, bias, low: jnp.where(~seen[:, None, None], low, s),
    lambda s, seen, bias, low: s + jnp.where(seen, 0, low)[:, None, None],
    lambda s, seen, bias, low: jnp.where(jnp.tril(jnp.ones(s.shape[-2:], bool)), s, low),
    lambda s, seen, bias, low: jnp.where((bias > -1) & seen[:, None, None], s, low),
]
AROUND = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda *args: lax.scan(lambda c, _: (c, f(*args)), 0, None, 1)[1][0],
]


def random_case(seed, is_near_miss):
    choose = random.Random(seed).choice
    batch, (heads, key_heads) = choose([1, 2, 3]), choose([(1, 1), (3, 3), (4, 2), (3, 1)])
    queries, size = choose([1, 5, 37, 300]), choose([5, 16, 24])
    keys = choose([queries + 1, 19, 70])
    if is_near_miss:  # With equal sizes, no shape gives the difference away.
        batch = heads = key_heads = queries = keys = 6
    edits = [choose(EDITS) for _ in range(choose([0, 1, 2, 2]))]
    low = choose([-1e9, -1e4, -np.inf, float(np.finfo(np.float32).min)])
    if -np.inf < low < -1e9:  # Scaled afterwards, that gives NaN wherever XLA contracts to an FMA.
        edits.sort(key=EDITS.index)
    products = choose([by_einsum, by_matmul, keys_first, heads_in_the_batch, grouped])
    softmax = NEAR_MISSES[seed % len(NEAR_MISSES)] if is_near_miss else choose(SOFTMAXES)

    def f(q, k, v, seen, bias):
        def weigh(s):
            for edit in edits:
                s = edit(s, seen, bias, low)
            return softmax(s)

        return products(q, k, v, weigh)

    seen = normal(batch, keys) > -0.5
    seen[1:2] = False  # All rows of this sequence are fully masked.
    q, k = normal(batch, queries, heads, size), normal(batch, keys, key_heads, size, seed=1) / 2
    v = normal(batch, keys, key_heads, choose([size, size, 9]), seed=2)
    return choose(AROUND)(f), (q, k, v, seen, normal(heads, queries, keys))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(36))
def test_a_random_spelling_is_fused_and_agrees(replayed, seed):
    f, args = random_case(seed, is_near_miss=False)
    actual, calls = replayed("attention", f, *args)
    assert calls >= 1
    # Beside -1e4, float32 keeps three digits of a score.
    np.testing.assert_allclose(actual, jax.jit(f)(*args), rtol=0, atol=2e-3)
    np.testing.assert_allclose(actual[0, -1], jax.jit(f)(*args)[0, -1], rtol=0, atol=2e-5)


@pytest.mark.parametrize("seed", range(len(NEAR_MISSES)))
def test_a_near_miss_is_left_alone(replayed, seed):
    f, args = random_case(seed, is_near_miss=True)
    actual, calls = replayed("attention", f, *args)
    assert calls == 0
    np.testing.assert_allclose(actual, jax.jit(f)(*args), rtol=1e-4, atol=1e-5)


def transposed_softmax(s):
    """Its result is taken for weights whose queries are the scores' keys."""
    s += normal(40, 40)
    e = jnp.exp(s.swapaxes(2, 3) - s.max(2)[..., None])
    return e / e.sum(3, keepdims=True)


Q, K, V = (normal(2, 40, 4, 16, seed=seed) for seed in range(3))
SEEN = np.arange(40) < np.array([[33], [0]])
MASK = SEEN[:, None, None]
LIBRARY_CALLS = {
    "no mask": lambda: jax.nn.dot_product_attention(Q, K, V),
    "grouped with no mask": lambda: jax.nn.dot_product_attention(Q, K[:, :, :2], V[:, :, :2]),
    "transposed amid the softmax": lambda: by_einsum(Q, K, V, transposed_softmax),
    "causal": lambda: jax.nn.dot_product_attention(Q, K, V, is_causal=True),
    "grouped window": lambda: jax.nn.dot_product_attention(
        Q, K[:, :, :2], V[:, :, :2], local_window_size=(3, 2)
    ),
    "bias, mask and lengths": lambda: jax.nn.dot_product_attention(
        Q, K, V, normal(1, 4, 40, 40), MASK, key_value_seq_lengths=jnp.array([20, 5])
    ),
    "softmax with where": lambda: by_einsum(Q, K, V, lambda s: jax.nn.softmax(s, where=MASK)),
    "masked before and after": lambda: by_einsum(
        Q, K, V, lambda s: jnp.where(MASK, jax.nn.softmax(jnp.where(MASK, s, -1e9)), 0)
    ),
    "masked after": lambda: by_einsum(Q, K, V, lambda s: jax.nn.softmax(s) * MASK),
    "temperature by head": lambda: by_einsum(Q, K, V, lambda s: by_hand(s * normal(4, 1, 1))),
    "multiplied and added": lambda: by_einsum(
        Q, K, V, lambda s: by_hand(s * (m := MASK.astype("f")) + (1 - m) * -1e9)
    ),
    "mapped heads": lambda: jax.vmap(lambda q, k, v: by_hand(q @ k.T) @ v, 1, 1)(Q[0], K[0], V[0]),
}


@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_each_kind_of_mask_keeps_its_own_result_for_an_empty_row(replayed, name):
    expected = jax.jit(LIBRARY_CALLS[name])()
    for activations, tolerance in ("float", 2e-5), ("int8", 3e-3):
        actual, calls = replayed("attention", LIBRARY_CALLS[name], activations=activations)
        assert calls == 1
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("attend", [jax.nn.dot_product_attention, bitfold.attention])
def test_products_are_rounded_only_where_activations_are(replayed, attend):
    f = functools.partial(attend, mask=SEEN[0][None, None, None])
    exact, rounded = (
        replayed("attention", f, Q, K, V, activations=mode)[0] for mode in ("float", "int8")
    )
    np.testing.assert_allclose(exact, f(Q, K, V), rtol=0, atol=1e-5)
    np.testing.assert_allclose(rounded, exact, rtol=0, atol=1e-3)
    assert (rounded != exact).any() == kernels().startswith(("avx", "amx"))


def test_an_empty_row_in_bfloat16_is_the_mean_of_the_values(replayed):
    def f(*qkv):
        bias = jnp.where(MASK, 0, -1e4).astype(jnp.bfloat16)
        return by_einsum(*(x.astype(jnp.bfloat16) for x in qkv), lambda s: by_hand(s / 4 + bias))

    actual, calls = replayed("attention", f, Q, K, V)
    assert calls == 1
    np.testing.assert_allclose(np.float32(actual[1, 0]), V[1].mean(0), atol=0.01)


def test_weights_that_are_returned_are_left_alone(replayed):
    def f(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
        return jnp.einsum("bnts,bsnh->btnh", weights, v), weights

    assert replayed("attention", f, Q, K, V)[1] == 0
    assert replayed("attention", lambda *qkv: jax.jit(f)(*qkv)[0], Q, K, V)[1] == 1


X, MEMORY = normal(2, 9, 64), normal(2, 40, 64)


def framework_model(name):
    if name == "linen":
        net = nn.MultiHeadDotProductAttention(4)
        return functools.partial(net.apply, net.init(KEY, X, MEMORY)), (X, MEMORY), {"mask": MASK}
    if name == "nnx":
        model = nnx.MultiHeadAttention(4, 64, decode=False, rngs=nnx.Rngs(0))
        return model, (X, MEMORY), {"mask": MASK}
    if name == "haiku":
        net = hk.transform(lambda *x: hk.MultiHeadAttention(4, 16, 1.0)(*x, mask=MASK))
        return (
            functools.partial(net.apply, net.init(KEY, X, MEMORY, MEMORY), None),
            (X, MEMORY, MEMORY),
            {},
        )
    mask = np.broadcast_to(SEEN[0], (9, 40))
    return eqx.nn.MultiheadAttention(4, 64, key=KEY), (X[0], MEMORY[0], MEMORY[0]), {"mask": mask}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linen", "nnx", "haiku", "equinox"])
def test_the_frameworks_are_fused_and_reported_unless_that_is_turned_off(bench, name):
    model, args, kwargs = framework_model(name)
    on, off = (
        bitfold.quantize(model, "int8", *args, activations="float", fuse=fuse, **kwargs)
        for fuse in (True, False)
    )
    assert "fused: 1 x attention + mask" in repr(bitfold.report(on))
    assert not bitfold.report(off).fused and "fuse=False" in repr(bitfold.report(off))
    before = kernel_calls()["attention"]
    bench.close(on(*args, **kwargs), off(*args, **kwargs), 1e-5)
    jax.block_until_ready(bitfold.intercept(lambda m: m(*args, **kwargs))(off))
    assert kernel_calls()["attention"] == before + 1


@pytest.mark.slow
def test_dropout_is_left_alone():
    net = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=False)
    model = functools.partial(net.apply, net.init(KEY, X), rngs={"dropout": KEY})
    assert "attention" not in dict(bitfold.report(bitfold.quantize(model, "int8", X)).fused)


def test_fused_attention_can_be_mapped_and_differentiated(bench):
    model, _, _ = framework_model("equinox")
    q = bitfold.quantize(model, "int8", X[0], X[0], X[0], activations="float")
    masks = normal(2, 9, 9) > -1

    def results(model):
        f = jax.vmap(lambda x, mask: model(x, x, x, mask))
        return f(X, masks), jax.grad(lambda x: jnp.sum(f(x, masks) ** 2))(X)

    bench.close(results(q), results(bitfold.dequantize(q)))


@pytest.mark.slow
def test_scratch_grows_linearly_with_the_length():
    class Masked(nn.Module):
        @nn.compact
        def __call__(self, x, seen):
            mask = nn.combine_masks(nn.make_attention_mask(seen, seen), nn.make_causal_mask(seen))
            return nn.MultiHeadDotProductAttention(2)(x, mask=mask)

    q = bitfold.quantize(
        functools.partial(Masked().apply, Masked().init(KEY, X, SEEN[:, :9])),
        "int8",
        X,
        SEEN[:, :9],
    )

    def scratch(length):
        inputs = jnp.zeros((1, length, 64)), jnp.ones((1, length), bool)
        compiled = jax.jit(lambda q, *x: q(*x)).lower(q, *inputs).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert scratch(8192) < 4.5 * scratch(2048)
