"""Attention that the replay finds goes to cuDNN. Without a GPU, JAX's own XLA code stands in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold._compat.tracers import exporting
from bitfold.ops.backends import cudnn

from ..transform.fusion import test_attention_pattern as shared
from ..transform.fusion.test_attention_pattern import MASK, by_einsum, normal
from .conftest import HAS_GPU

BIAS, CAUSAL = normal(1, 4, 40, 40), np.tri(40, dtype=bool)


@pytest.fixture
def calls(path, monkeypatch):
    """The shapes of the queries in each call of cuDNN that is traced."""
    shapes, original = [], jax.nn.dot_product_attention

    def spy(q, k, v, bias=None, *others, implementation=None, **options):
        if implementation == "cudnn":
            shapes.append(q.shape)
            assert bias is None or (bias.dtype, bias.shape[2:]) == (
                q.dtype,
                (q.shape[1], k.shape[1]),
            )
        if HAS_GPU or not implementation:
            return original(q, k, v, bias, *others, implementation=implementation, **options)
        return original(*(x.astype(jnp.float32) for x in (q, k, v)), bias, **options).astype(
            q.dtype
        )

    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    if not HAS_GPU:
        monkeypatch.setattr(cudnn, "has_fused_attention", lambda k: k.dtype.itemsize == 2)
    jax.clear_caches()
    return shapes


def replayed(f, *args):
    w = bitfold.pack(np.ones((32, 16), np.float32), "int8")
    return bitfold.intercept(lambda w, *args: f(*args))(w, *args)


def halves(dtype=jnp.bfloat16, queries=40):
    return [x.astype(dtype) for x in (shared.Q[:, :queries] / 2, shared.K / 2, shared.V)]


def with_scores(edit):
    def weigh(s):
        return jax.nn.softmax(edit(s).astype(jnp.float32)).astype(s.dtype)

    return functools.partial(by_einsum, weigh=weigh)


def assert_close(found, expected):
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(np.float32(found), np.float32(expected), atol=0.04)


# `MASK` hides every key of the second sequence.
SERVED = {
    "lowest fill": lambda s: jnp.where(MASK, s, jnp.finfo(s.dtype).min),
    "nothing": lambda s: s,
    "scale": lambda s: s / 3,
    "bias, then scale": lambda s: (s + BIAS.astype(s.dtype)) * 0.5,
    "bias far from 0": lambda s: s.astype(jnp.float32) + (BIAS + 900),
    "infinite fill": lambda s: jnp.where(MASK, s, -jnp.inf),
    "modest fill": lambda s: jnp.where(MASK & CAUSAL, s, -1e4),
    "mask as a bias that keeps the scores": lambda s: s + jnp.where(MASK, 0, np.float32(-1e4)),
    "mask as a bias that drowns them": lambda s: s + jnp.where(MASK, 0, np.float32(-1e9)),
    "two fills": lambda s: jnp.where(
        CAUSAL, s + jnp.where(MASK, BIAS, -1e9), np.finfo(np.float32).min
    ),
}
NOT_SERVED = {
    "soft cap": lambda s: 3 * jnp.tanh(s / 3),
    "temperature by head": lambda s: s * normal(4, 1, 1).astype(s.dtype),
    "negative scale": lambda s: s * -0.5,
    "fill among the scores": lambda s: jnp.where(MASK, s, -2),
    "fill among the biases": lambda s: jnp.where(CAUSAL, s + jnp.where(MASK, BIAS, -1e4), -1e4),
}


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", SERVED | NOT_SERVED)
def test_each_edit_keeps_its_result_even_for_an_empty_row(calls, name, dtype):
    f = with_scores((SERVED | NOT_SERVED)[name])
    assert_close(replayed(f, *halves(dtype)), jax.jit(f)(*halves(dtype)))
    assert len(calls) == (name in SERVED)


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 6e4])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("by_head", [False, True])
def test_a_key_that_no_query_sees_may_hold_anything(calls, garbage, dtype, by_head):
    """The queries of a key head see different keys, if `by_head`."""
    lengths = np.array([33, 20, 9, 5] if by_head else [33])[:, None, None]
    seen = MASK & (np.arange(40) < lengths) & CAUSAL

    def f(q, k, v):
        def weigh(s):
            return jax.nn.softmax(jnp.where(seen.reshape(2, -1, 1 + by_head, 40, 40), s, -1e4))

        scores = jnp.einsum("btkgh,bskh->bkgts", q.reshape(2, 40, 2, 2, 16), k)
        return jnp.einsum("bkgts,bskh->btkgh", weigh(scores), v)

    q, k, v = halves(dtype)
    k, v = np.array(k[:, :, :2]), v[:, :, :2]
    k[0, 33:, 0] = k[0, 9 if by_head else 33 :, 1] = k[1] = garbage
    expected = jax.jit(f)(q, k, v)
    assert np.isfinite(expected).all()
    assert_close(replayed(f, q, k, v), expected)
    assert calls


def test_a_large_key_does_not_outweigh_a_modest_fill(calls):
    """Only the padding after a text sees its own keys."""
    f, (q, k, v) = with_scores(lambda s: jnp.where(CAUSAL, s, -1e4)), halves()
    k = np.array(k)
    k[:, 33:] = 1e6
    assert_close(replayed(f, q, k, v)[:, :33], jax.jit(f)(q, k, v)[:, :33])
    assert calls


@pytest.mark.parametrize("mask", [CAUSAL, np.arange(40) < np.arange(1, 8)[:, None, None, None]])
def test_more_sequences_than_cudnn_takes_are_several_calls(calls, monkeypatch, mask):
    monkeypatch.setattr(cudnn, "_MAX_BATCH", 4)
    f = with_scores(lambda s: jnp.where(mask, s, -1e9))
    qkv = [(normal(7, 40, 4, 16, seed=i) / 2).astype(jnp.bfloat16) for i in range(3)]
    assert_close(replayed(f, *qkv), jax.jit(f)(*qkv))
    assert [shape[0] for shape in calls] == [4, 3]


@pytest.mark.slow
def test_a_bias_in_bfloat16_drowns_the_scores_sooner(calls):
    f = with_scores(lambda s: s + jnp.where(MASK, 0, -1e4).astype(s.dtype))
    y = replayed(f, *halves())
    np.testing.assert_allclose(np.float32(y[1, 0]), shared.V[1].mean(0), atol=0.01)
    assert calls


@pytest.mark.parametrize(
    "products", [shared.by_matmul, shared.keys_first, shared.heads_in_the_batch, shared.grouped]
)
@pytest.mark.slow
def test_long_grouped_queries_are_one_call(calls, products):
    def f(q, k, v):
        seen = np.tri(300, 70, dtype=bool)
        return products(q, k, v, lambda s: jax.nn.softmax(jnp.where(seen, s / 4, -1e9)))

    shapes = (2, 300, 4, 16), (2, 70, 2, 16), (2, 70, 2, 8)
    qkv = [normal(*shape).astype(jnp.bfloat16) for shape in shapes]
    assert_close(replayed(f, *qkv), jax.jit(f)(*qkv))
    assert [shape[1] for shape in calls] == [300]


@pytest.mark.slow
def test_jax_s_own_attention_is_found(calls):
    def f(*qkv):
        return jax.nn.dot_product_attention(*qkv, BIAS, MASK, is_causal=True)

    assert_close(replayed(f, *halves()), jax.jit(f)(*halves()))
    assert calls


def test_float32_and_a_single_query_stay_as_they_are(calls):
    f = with_scores(SERVED["scale"])
    replayed(f, *halves(jnp.float32))
    replayed(f, *halves(queries=1))
    replayed(lambda q, k, v: by_einsum(q, k, v.astype(jnp.float32), jax.nn.softmax), *halves())
    assert not calls


@pytest.mark.slow
def test_it_can_be_mapped_and_differentiated(calls):
    def f(q, k, v, seen):
        return with_scores(lambda s: jnp.where(seen, s, -1e9))(q, k, v)

    def results(f):
        over_masks = jax.vmap(functools.partial(f, *halves()))(np.stack([MASK, ~MASK, MASK]))
        return over_masks, jax.grad(lambda *qkv: f(*qkv, MASK).astype("f4").sum())(*halves())

    jax.tree.map(assert_close, results(functools.partial(replayed, f)), results(f))
    assert (6, 40, 4, 16) in calls


@pytest.mark.slow
def test_an_export_keeps_the_model_s_own_steps(calls):
    f = functools.partial(replayed, with_scores(SERVED["scale"]))
    with exporting(True):
        exported = jax.export.export(jax.jit(f))(*halves())
    assert not calls
    assert_close(exported.call(*halves()), f(*halves()))
    assert calls
