"""What a GPU or TPU runs without kernels, here on any device. tests/h100 compiles it for one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import models
from bitfold.formats.qarray import arrays_of
from bitfold.formats.tiles import decode_tiles
from bitfold.ops.backends import cudnn, reference, xla_attention, xla_products
from bitfold.ops.spans import Span

from ...models.checkpoints import TEXT, write_checkpoint
from .. import test_attention as shared_attention
from .. import test_matmul as shared
from ..test_matmul import assert_close, normal, weight


@pytest.fixture(autouse=True)
def exact_references():
    with jax.default_matmul_precision("highest"):  # A GPU's default is TF32.
        yield


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.partial(jax.jit, static_argnums=0)
def both(mode, x, sizes, span):
    (y,) = xla_products.in_turn(mode, [x], sizes, (span,))
    return y, reference.matmul(mode, x, sizes, (span,))[0]


QUICK = ["int7/g64/asym", "int4/g6", "trellis5"]


@pytest.mark.parametrize(
    "format", [*QUICK, *(slow(f) for f in shared.FORMATS if f not in [*QUICK, "nvfp4"])]
)
def test_tiles_decode_as_columns_do(format):
    w = weight(format)

    @jax.jit
    def decoded(w):
        decode = functools.partial(decode_tiles, arrays_of(w), w.format, w.depth)
        by_byte = jnp.stack([decode(byte) for byte in range(4)], 2).reshape(3, -1, 16)[:, :165]
        return [jnp.hstack(tiles)[:, :37] for tiles in (decode(), by_byte)]

    np.testing.assert_array_equal(decoded(w), [w.dequantize()] * 2)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_span_may_start_anywhere_and_cross_matrices(rows):
    w = bitfold.pack(normal(3, 165, 37) * np.float32([1, 3, 9])[:, None, None], "nvfp4", 1)
    span = Span(w, np.array([31, 2 * w.pitch + 15, -5], np.int32), 33)
    assert_close(*both("float", normal(3, rows, 165), None, span))


@pytest.mark.parametrize(
    ("rows", "dtype"), [(5, jnp.bfloat16), slow(1, jnp.float16), slow(5, jnp.float16)]
)
def test_half_precision_costs_one_rounding_of_the_weights_and_the_result(rows, dtype):
    span = Span(weight(shape=(2100, 37)), np.zeros(1, np.int32), 37, True, dtype=np.dtype(dtype))
    y, expected = both("half", normal(1, rows, 2100).astype(dtype), None, span)
    assert y.dtype == dtype
    assert_close(np.float32(y), np.float32(expected), 2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    "format",
    [
        *("int4", "int3/asym", "nl4/g64", "trellis3/row", "trellis4/row/rotated"),
        *map(slow, ("int5/g64/affine", "int6/row", "int7", "bell4", "trellis2", "trellis5/g128")),
    ],
)
def test_a_cpu_sums_one_row_in_parts(monkeypatch, format):
    monkeypatch.setattr(xla_products, "_CACHED_WEIGHTS", 3 * 16 * 141)
    w, x = weight(format, (141, 100)), normal(1, 1, 141)
    y = xla_products.one_row_on_cpu(x, Span(w, np.zeros(1, np.int32), 100, whole=True))
    assert_close(y, x @ w.dequantize())


@pytest.mark.parametrize("sizes", [(3, 0, 5), slow((8, 2**31 - 1, 5)), slow((-4, 2) + (0,) * 9)])
def test_runs_meet_their_own_expert(sizes):
    w = weight("int3/rotated", (3, 165, 37), 1)
    span = Span(w, np.arange(len(sizes), dtype=np.int32) % 3 * w.pitch, 37, whole=True)
    assert_close(*both("float", normal(1, 9, 165), np.array(sizes, np.int32), span))


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [
        (1, 600, jnp.int8),
        (3, 1100, jnp.float32),
        slow(1, 37, jnp.bfloat16),
        slow(1, 5, jnp.float16),
        slow(3, 70, jnp.int8),
        slow(530, 600, jnp.bfloat16),
    ],
)
def test_attention_in_blocks_gives_the_definition(queries, keys, dtype):
    q, k, v = shared_attention.operands(2, queries, keys, 4, 2, 8)
    rng = np.random.default_rng(1)
    key_range = np.sort(rng.integers(-9, keys + 9, (2, queries, 2), np.int32))
    key_range[0], key_range[1, 0] = (-(2**31), 2**31 - 1), 3
    mask, scales = rng.random((2, 4, queries, keys)) < 0.7, [None, None]
    mask[..., 2] = False
    if dtype == jnp.int8:
        k, v, scales = k * 20, v * 20, rng.random((2, *k.shape[:3]), "f") / 20
    for hidden in scales if dtype == jnp.int8 else (k, v):
        hidden[:, 2] = np.nan
    sinks = np.tile(np.float32([-np.inf, 0, 2, 5]), (2, 1))
    operands = reference.AttentionOperands(
        q, k.astype(dtype), v.astype(dtype), key_range, mask, *scales, sinks
    )
    y, expected = (
        jax.jit(functools.partial(f, reference.AttentionOptions(0.3)))(operands)
        for f in (xla_attention.in_blocks, reference.attention)
    )
    assert np.isfinite(y).all()
    assert_close(
        y, expected, {jnp.bfloat16: 0.01, jnp.float32: 1e-5}.get(dtype, 1e-3)
    )  # Those are TF32.


@pytest.fixture
def path(as_on_a_gpu, monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "jax")


@pytest.mark.slow
def test_a_query_that_sees_nothing_gives_zero(path):
    shared_attention.test_a_query_that_sees_nothing_gives_zero(path, jnp.float32)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "tolerance"), [("float", 1e-5), ("half", 2**-7)])
def test_derivatives_are_those_of_the_dequantized_weights(path, mode, tolerance):
    w, x, cotangent = shared.with_activations(weight(), mode), normal(4, 165), normal(37)
    dense = np.asarray(w.dequantize())
    gradient = jax.vmap(jax.grad(lambda x: (bitfold.matmul(x, w) * cotangent).sum()))(x)
    assert_close(gradient, np.tile(dense @ cotangent, (4, 1)), tolerance)
    assert_close(jax.jvp(lambda x: bitfold.matmul(x, w), (x,), (x,))[1], x @ dense, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_bfloat16_attention_agrees_with_float32_on_this_device(causal):
    """On a GPU, this is the test that runs cuDNN."""
    halves = [x.astype(jnp.bfloat16) for x in shared_attention.operands(2, 70, 70, size=64)]
    expected = bitfold.attention(*map(np.float32, halves), causal=causal)
    assert_close(np.float32(bitfold.attention(*halves, causal=causal)), expected, 2**-6)


@pytest.mark.slow
@pytest.mark.devices
@pytest.mark.parametrize("rows", [0, 2, 4])
def test_it_runs_inside_shard_map(path, rows):
    w, x = shared.with_activations(weight("int4", (128, 64)), "float"), normal(rows, 128)
    q, k, v = shared_attention.operands(queries=rows, keys=600)
    mesh, split = jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P("d")

    @jax.shard_map(mesh=mesh, in_specs=(split, jax.P(), split), out_specs=split)
    def sharded(x, w, kv):
        return bitfold.matmul(x, w), bitfold.attention(q[:1], *kv)

    y, attended = jax.jit(sharded)(x, w, (k, v))
    np.testing.assert_allclose(y, x @ w.dequantize(), atol=1e-4)
    np.testing.assert_allclose(attended, bitfold.attention(q[[0, 0]], k, v), atol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() > 1, reason="cuDNN serves one device")
def test_cudnn_gets_the_attention_that_it_can_do(path, monkeypatch):
    calls, original = [], jax.nn.dot_product_attention

    def spy(*args, implementation, **options):
        calls.append((implementation, options["is_causal"], args[0].dtype, len(args[1])))
        return original(*args, **options)

    monkeypatch.setattr(cudnn, "has_fused_attention", lambda keys: True)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", spy)
    q, k, v = (x.astype(jnp.bfloat16) for x in shared_attention.operands())
    for causal in (False, True):
        y = bitfold.attention(q, k, v, causal=causal)
        ranged = bitfold.attention(q, k, v, causal=causal, key_range=np.array([0, 9]))
        assert_close(np.float32(y), np.float32(ranged), 0.02)
    bitfold.attention(q, k, v, np.ones(9, bool))
    bitfold.attention(q[:, :4], k, v, causal=True)
    bitfold.attention(np.float32(q), np.float16(k), np.float16(v))
    bitfold.attention(q[:, :1], k[:, :1], v[:, :1])
    assert calls == [("cudnn", False, jnp.bfloat16, 2), ("cudnn", True, jnp.bfloat16, 2)]
    bitfold.attention(np.float32(q), k, v, causal=True)  # As a decoder with no cache calls it.
    assert calls[2:] == [("cudnn", True, jnp.bfloat16, 2)]
    # JAX's own rule for cuDNN needs every operand mapped.
    jax.vmap(bitfold.attention, (0, None, None))(np.stack([q] * 3), k, v)
    assert calls[-1] == ("cudnn", False, jnp.bfloat16, 6)


@pytest.mark.slow
def test_the_audit_sees_a_product_of_one_row(path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    found = bitfold.audit(lambda w, x: bitfold.matmul(x, w), weight(), normal(1, 165))
    assert [each.operands for each in found.products] == [("bfloat16", "int4")]
    assert not found.findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("mixtral", {"num_local_experts": 4})]
)
def test_a_language_model_in_bfloat16_is_as_good(request, monkeypatch, tmp_path, family, settings):
    folder = write_checkpoint(tmp_path, family, **settings)
    lm, original = models.quantize(folder, "int8/rotated"), models.load(folder)
    expected = models.generate(original, "the cat", max_tokens=3, stop_ids=())
    request.getfixturevalue("path")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert bitfold.ops.backends.dispatch.activation_mode(lm.params[lm.config.head].format) == "half"
    assert models.evaluate(lm, TEXT, original, chunks=1, context=32).kl < 0.003
    assert models.generate(lm, "the cat", max_tokens=3, stop_ids=()).ids == expected.ids
