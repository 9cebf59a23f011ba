"""What converters from PyTorch and ONNX write is fused as a model by hand is. None is imported."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bitfold

matmul, add, mul, div, erf = (
    jax.jit(lambda *args, f=f: f(*args))
    for f in (jnp.matmul, jnp.add, jnp.multiply, jnp.divide, lax.erf)
)
transpose, reshape = (jax.jit(f, static_argnums=1) for f in (jnp.transpose, jnp.reshape))
gemm = jax.jit(lambda x, w, b: 1.0 * jnp.dot(x, w.T) + 1.0 * b)


def test_operations_that_are_jitted_one_by_one_fuse(bench, fusions):
    def f(p, x):
        h = add(matmul(x, transpose(p[0], (1, 0))), p[1])
        h = mul(mul(h, add(erf(div(h, np.float32(2**0.5))), np.float32(1))), np.float32(0.5))
        return add(reshape(gemm(reshape(h, (6, 48)), p[2], p[3]), x.shape), x)

    p = bench.normal(48, 40), bench.normal(48), bench.normal(40, 48), bench.normal(40)
    found = fusions(f, p, bench.normal(2, 3, 40))
    assert found == {"matmul + bias + gelu": 1, "matmul + bias + residual": 1}


def test_a_jitted_convolution_and_pooling_fuse_with_what_follows(bench, fusions):
    convolve = jax.jit(lambda x, w, b: lax.conv(x, w, (1, 1), "SAME") + b.reshape(-1, 1, 1))
    sizes = (1, 1, 2, 2)
    pool = jax.jit(lambda x: lax.reduce_window(x, -np.inf, lax.max, sizes, sizes, "VALID"))
    p, x = (bench.normal(24, 8, 3, 3), bench.normal(24)), bench.normal(1, 8, 6, 6)
    found = fusions(lambda p, x: pool(jax.nn.relu(convolve(x, *p))), p, x)
    assert found == {"convolution + bias + relu": 1, "max pooling": 1}


def test_each_call_of_one_jitted_operation_keeps_its_constants_scopes_and_gradients(bench):
    offset = bench.normal(40)
    shifted = jax.jit(lambda x, w: x @ w + offset)

    def f(w, x):
        with jax.named_scope("second_layer"):
            return shifted(jnp.sin(shifted(x, w)), w)

    q = bench.function(f, bench.normal(40, 40), x := bench.normal(3, 40), matmul=2)
    assert "second_layer" in jax.jit(lambda q: q(x)).lower(q).as_text(debug_info=True)
    bench.close(*(jax.grad(lambda x, m=m: m(x).sum())(x) for m in (q, bitfold.dequantize(q))))


def test_a_clamp_may_be_two_selects_in_a_row(bench, fusions):
    def f(w, x):
        raised = jnp.where((y := x @ w) < 0, 0, y)
        return jnp.where(raised > 6, 6, raised)

    assert fusions(f, bench.normal(40, 21) * 40, bench.normal(7, 40)) == {"matmul + relu6": 1}


@pytest.mark.parametrize("splits_weight", [False, True])
def test_a_split_may_have_an_empty_part(bench, splits_weight):
    def f(w, x):
        _, a, b = jnp.split(w if splits_weight else x @ w, [0, 32], axis=1)
        return (x @ a, jax.nn.relu(x @ b)) if splits_weight else (a, jax.nn.relu(b))

    q = bench.function(f, bench.normal(40, 48), bench.normal(3, 40), matmul=1)
    assert any(name.endswith("relu") for name in dict(bitfold.report(q).fused))


def safe_softmax(s, is_empty=lambda s: (s == -np.inf).all(-1, keepdims=True)):
    return jnp.where(is_empty(s), 0, jax.nn.softmax(s))


def by_bmm(q, k, v, bias, softmax):
    """Takes `[tokens, batch, heads, size]`, scales late and merges the heads, as PyTorch does."""
    t, b, n, _ = q.shape
    q, k, v = (x.transpose(1, 2, 0, 3) for x in (q, k, v))
    q, k, v = (lax.collapse(x, 0, 2) for x in (q * 0.5, k.mT * 0.5, v))
    weights = softmax((q @ k).reshape(b, n, t, t) + bias).reshape(-1, t, t)
    return (weights @ v).reshape(b, n, t, -1).transpose(2, 0, 1, 3)


SOFTMAXES = {
    "all": (1, safe_softmax),
    "not any": (1, lambda s: safe_softmax(s, lambda s: ~(~(s == -np.inf)).any(-1, keepdims=True))),
    "any": (0, lambda s: safe_softmax(s, lambda s: (s == -np.inf).any(-1, keepdims=True))),
    "by column": (0, lambda s: safe_softmax(s, lambda s: (s == -np.inf).all(-2, keepdims=True))),
    "threshold": (0, lambda s: safe_softmax(s, lambda s: (s < -9).all(-1, keepdims=True))),
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_safe_softmax_gives_zeros_for_a_hidden_row_and_keeps_other_nans(bench, replayed, name):
    expected_calls, softmax = SOFTMAXES[name]
    q, k, v = (bench.normal(6, 2, 3, 8) * 4 for _ in range(3))
    bias = np.where(np.tri(6, k=-1), 0, -np.inf).astype(np.float32)
    args = q.at[5, 0, 0, 0].set(np.nan), k, v, bias
    f = functools.partial(by_bmm, softmax=softmax)
    actual, calls = replayed("attention", f, *args)
    assert calls == expected_calls
    np.testing.assert_allclose(actual, jax.jit(f)(*args), rtol=0, atol=1e-5)
    if expected_calls:
        assert not actual[0].any() and np.isnan(actual).sum() == 8


def test_a_safe_softmax_can_be_mapped_and_differentiated(bench):
    def f(x):
        return by_bmm(x, x, x, np.float32([0] * 5 + [-np.inf]), safe_softmax)

    w = bitfold.pack(np.ones((32, 16), np.float32), "int8", activations="float")
    fused = functools.partial(bitfold.intercept(lambda w, x: f(x)), w)
    x = bench.normal(2, 6, 2, 3, 8)

    def results(g):
        return jax.jit(lambda x: (jax.vmap(g)(x), jax.grad(lambda y: g(y).var())(x[0])))(x)

    bench.close(results(fused), results(f))


@pytest.mark.slow
def test_queries_keys_and_values_are_not_copied_to_merge_their_heads(bench):
    def f(w, x):
        q, k, v = ((x @ each).reshape(*x.shape[:2], 4, 16) for each in w)
        return by_bmm(q, k, v, np.float32(0), jax.nn.softmax).reshape(x.shape) @ w[0]

    x = bench.normal(40, 2, 64)
    q = bitfold.quantize(functools.partial(f, [bench.normal(64, 64) for _ in range(3)]), "int8", x)
    text = jax.jit(lambda q, x: q(x)).lower(q, x).compile().as_text()
    assert "bitfold_attention" in text and " transpose(" not in text
