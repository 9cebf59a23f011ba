import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import attention
from bitfold._compat.tracers import rounding


def operands(batch=2, queries=9, keys=9, heads=6, key_heads=2, size=16, dtype=np.float32):
    rng = np.random.default_rng(0)
    q = rng.normal(size=(batch, queries, heads, size)).astype(np.float32)
    k, v = rng.normal(size=(2, batch, keys, key_heads, size)).astype(dtype)
    return q, k, v


@pytest.fixture(params=[False, True], ids=["exact", "rounded"])
def exact_or_rounded(request):
    with rounding(request.param):
        yield


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 if rounding.value else 1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_it_agrees_with_jax(path, causal):
    q, k, v = operands(queries=70, keys=75)
    expected = jax.nn.dot_product_attention(q, k, v, is_causal=causal, scale=0.3)
    assert_close(attention(q, k, v, causal=causal, scale=0.3), expected)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "key_heads", "size", "dtype"),
    [
        (1, 700, 9, 3, 64, jnp.float16),
        (1, 37, 7, 1, 80, jnp.bfloat16),
        (1, 5, 4, 2, 7, jnp.float32),
        (2, 33, 2, 2, 512, jnp.float32),
        (20, 35, 2, 1, 512, jnp.float16),
        (1, 90, 4, 2, 32, jnp.int8),
        (45, 100, 9, 3, 64, jnp.float16),
        (33, 41, 2, 2, 21, jnp.bfloat16),
        (30, 50, 4, 1, 40, jnp.int8),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.usefixtures("exact_or_rounded")
def test_kernels_compute_the_definition(
    against_definition, queries, keys, heads, key_heads, size, dtype, masked
):
    q, k, v = operands(3, queries, keys, heads, key_heads, size)
    rng = np.random.default_rng(1)
    options = {"key_range": np.sort(rng.integers(-9, keys + 9, (3, queries, 2)))}
    options["key_range"][0] = -(2**31), 2**31 - 1
    if masked:
        options["mask"] = rng.random((3, heads, queries, keys)) < 0.7
        options["sinks"] = np.append(-np.inf, rng.normal(2, 2, heads - 1))
    if dtype == jnp.int8:
        k, v, scales = k * 20, v * 20, rng.uniform(-0.05, 0.05, (2, *k.shape[:3]))
        options["key_scale"], options["value_scale"] = np.float32(scales)
    k, v = k.astype(dtype), v.astype(dtype)
    assert_close(*against_definition(lambda: attention(q, k, v, **options)))


@pytest.mark.parametrize("shape", [(9,), (9, 9), (2, 1, 1, 9), (6, 1, 9), (2, 1, 9, 1)])
def test_masks_broadcast(shape):
    q, k, v = operands()
    mask = np.random.default_rng(2).random(shape) < 0.6
    whole = np.broadcast_to(mask, (2, 6, 9, 9))
    assert_close(attention(q, k, v, mask), attention(q, k, v, whole))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_query_that_sees_nothing_gives_zero(path, dtype):
    q, k, v = (x.astype(dtype) for x in operands())
    real = np.arange(9) >= 3
    out = attention(q, k, v, real, causal=True)
    assert out.dtype == dtype
    assert not out[:, :3].any()
    unpadded = attention(q[:, 3:], k[:, 3:], v[:, 3:], causal=True)
    np.testing.assert_allclose(out[:, 3:].astype("f"), unpadded.astype("f"), rtol=0.01, atol=1e-5)
    gradients = jax.grad(lambda x: attention(*x, real, causal=True).astype("f").sum())((q, k, v))
    assert all(jnp.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.usefixtures("exact_or_rounded")
def test_keys_outside_the_range_are_not_read(queries):
    q, k, v = operands(queries=queries, keys=60)
    expected = attention(q, k[:, 5:42], v[:, 5:42])
    for x in (k, v):
        x[:, :5] = x[:, 42:] = np.nan
    assert_close(attention(q, k, v, key_range=np.array([5, 42])), expected)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.usefixtures("exact_or_rounded")
def test_keys_that_the_mask_hides_may_hold_nan(path, queries):
    q, k, v = operands(queries=queries, keys=70)
    real = np.arange(70) % 3 > 0
    expected = attention(q, k, v, real)
    k[:, ~real] = v[:, ~real] = np.nan
    assert_close(attention(q, k, v, real), expected)


def test_the_scale_may_be_traced_and_differentiated():
    q, k, v = operands()

    def run(f):
        return jax.jit(jax.value_and_grad(lambda s: f(q, k, v, scale=s).mean()))(0.3)

    assert_close(run(attention), run(jax.nn.dot_product_attention))


def test_the_batch_axis_may_be_left_out():
    q, k, v = (x[0] for x in operands())
    mask = np.random.default_rng(2).random((6, 9, 9)) < 0.8
    assert_close(attention(q, k, v, mask), jax.nn.dot_product_attention(q, k, v, mask=mask))


@pytest.mark.parametrize("queries", [1, 40])
def test_large_scores_do_not_overflow(path, queries):
    q, k, v = operands(queries=queries, keys=70)
    assert_close(attention(q * 1e6, k, v), jax.nn.dot_product_attention(q * 1e6, k, v))


@pytest.mark.usefixtures("exact_or_rounded")
def test_several_blocks_of_queries_pass_over_many_keys(against_definition):
    q, k, v = operands(1, 300, 300, 2, 1, 128)
    window = np.arange(300)[:, None] + [-150, 1]
    assert_close(*against_definition(lambda: attention(q, k, v, key_range=window)))


@pytest.mark.parametrize("size", [1, 2, 64, 512])
@pytest.mark.parametrize("factor", [1e-25, 1, 1e25])
def test_rounded_sums_do_not_overflow(path, size, factor):
    """Numbers of one size and sign make the largest sums of codes."""
    q = np.ones((1, 40, 1, size), np.float32)
    k = np.repeat(np.float32([1, -1]), 64)[None, :, None, None] * q[:, :1]
    with rounding(True):
        y = attention(q / factor, k * factor, k * factor, scale=1 / size)
    np.testing.assert_allclose(y, q * np.tanh(1) * factor, rtol=2e-3)


@pytest.mark.parametrize("length", [1, 4, 16, 70])
def test_rounding_does_not_depend_on_a_texts_padding(path, length):
    padded = operands(1, 128, 128, 2, 2, size=32)
    with rounding(True):
        alone = attention(*(x[:, :length] for x in padded))
        among = attention(*padded, np.arange(128) < length)
    np.testing.assert_allclose(alone, among[:, :length], rtol=0, atol=2e-6)


def test_rounding_bears_outliers_about_as_well_as_float16(path):
    q, k, v = operands(queries=64, keys=200, size=64)
    q[..., 3], k[..., 3], v[:, 0] = q[..., 3] + 4, k[..., 3] + 400, v[:, 0] * 100
    exact, in_half = attention(q, k, v), attention(q, k.astype("f2"), v.astype("f2"))
    with rounding(True):
        rounded = attention(q, k, v)
    assert np.linalg.norm(rounded - exact) < np.linalg.norm(in_half - exact)


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.usefixtures("exact_or_rounded")
def test_what_is_not_finite_reaches_the_result_of_its_own_head(path, operand, value):
    qkv = [abs(x) for x in operands(1, 40, 70, 2, 2)]
    qkv[operand][0, 5, 0, 3] = value
    is_finite = np.isfinite(attention(*qkv))
    assert not is_finite[0, 5, 0, 3] and is_finite[0, :, 1].all()


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_operands_work(path, empty):
    q, k, v = operands(**{empty: 0})
    np.testing.assert_array_equal(attention(q, k, v), np.zeros_like(q))


def test_gradients_agree_with_jax():
    x = operands()
    ours = jax.grad(lambda x: jnp.sin(attention(*x, causal=True)).sum())(x)
    theirs = jax.grad(lambda x: jnp.sin(jax.nn.dot_product_attention(*x, is_causal=True)).sum())(x)
    jax.tree.map(assert_close, ours, theirs)


def test_a_sink_is_a_key_whose_value_is_zero():
    def with_extra_key(q, k, v, sinks):
        k, v = (jnp.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)]) for x in (k, v))
        bias = jnp.pad(sinks.reshape(1, -1, 1, 1), [(0, 0)] * 3 + [(0, 9)])
        return jax.nn.dot_product_attention(q, k, v, bias, np.tri(9, 10, 1, bool))

    def run(f):
        x = *operands(), np.float32([-3, 0, 1, 2, 4, 200])
        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(f(*x)).sum() / 9))(x)

    ours = run(lambda q, k, v, sinks: attention(q, k, v, causal=True, sinks=sinks))
    jax.tree.map(assert_close, ours, run(with_extra_key))


def test_vmap_makes_one_call(count_calls):
    q, k, v = operands()
    mask, sinks = np.arange(9) > 2, np.arange(12.0, dtype="f").reshape(2, 6) / 4
    each = jax.vmap(lambda q, sinks: attention(q, k, v, mask, sinks=sinks))
    out, calls = count_calls(each, np.stack([q, -q]), sinks)
    assert calls == 1
    assert_close(out[1], attention(-q, k, v, mask, sinks=sinks[1]))


def test_very_wide_heads_work_with_a_warning():
    q, k, v = operands(size=520)
    with pytest.warns(UserWarning, match="plain JAX"):
        assert_close(attention(q, k, v), jax.nn.dot_product_attention(q, k, v))


def test_bad_operands_are_refused():
    q, k, v = operands()
    with pytest.raises(ValueError, match="K dividing N"):
        attention(q[:, :, :5], k, v)
    with pytest.raises(ValueError, match="does not broadcast"):
        attention(q, k, v, np.ones((3, 9), bool))
    with pytest.raises(TypeError, match="boolean"):
        attention(q, k, v, np.ones(9))
    with pytest.raises(ValueError, match="each of 6 heads"):
        attention(q, k, v, sinks=np.zeros(2))
    with pytest.raises(ValueError, match="key_scale"):
        attention(q, k.astype(np.int8), v.astype(np.int8))


@pytest.mark.parametrize("shape", [(2, 1, 1, 40), (6, 530, 40)])
def test_long_sequences_have_the_same_gradients_in_blocks(shape):
    x = operands(queries=530, keys=40, size=4)
    mask = (np.random.default_rng(2).random(shape) < 0.6) | (np.arange(40) == 0)

    def gradient(f):
        return jax.jit(jax.grad(lambda x: jnp.sin(f(*x)).sum() / 20))

    ours = gradient(lambda *x: attention(*x, mask, causal=True))
    theirs = gradient(lambda *x: jax.nn.dot_product_attention(*x, mask=mask, is_causal=True))
    jax.tree.map(assert_close, ours(x), theirs(x))
    assert "x530x40xf32" not in ours.lower(x).as_text()


def test_dropout_keeps_its_rate_and_its_mask_in_both_passes():
    q, k, _ = operands(queries=600, keys=600, heads=2, size=1, dtype=jnp.bfloat16)
    options = {"scale": 0, "dropout_rate": 0.001, "dropout_key": jax.random.key(0)}
    y, backward = jax.vjp(lambda v: attention(q, k, v, **options), jnp.ones(k.shape))
    dropped = 600 * (1 - 0.999 * np.asarray(y))
    np.testing.assert_allclose(dropped.mean(), 0.6, rtol=0.1)
    np.testing.assert_allclose(backward(y)[0].sum(), (y * y).sum(), rtol=1e-5)


@pytest.mark.parametrize("keys", [200, 150, 230])
def test_the_gradient_of_a_long_causal_attention_is_that_of_a_mask(keys):
    rng = np.random.default_rng(0)
    x = [rng.standard_normal((1, n, 2, 8), np.float32) for n in (200, keys, keys)]
    mask = np.tri(200, keys, dtype=bool)
    ours = jax.grad(lambda x: jnp.sin(attention(*x, causal=True)).sum())(x)
    masked = jax.grad(lambda x: jnp.sin(attention(*x, mask)).sum())(x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, masked)
