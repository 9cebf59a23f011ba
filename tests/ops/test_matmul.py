import concurrent.futures
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from bitfold import Format, matmul, pack
from bitfold.ops.backends import cpu_products, native
from bitfold.ops.lookup import take_columns
from bitfold.ops.matmul import kernel_for, ragged_matmul, span_matmul
from bitfold.ops.spans import Span

WIDTHS = [f"int{bits}" for bits in range(2, 9)]
FORMATS = [*WIDTHS, *(f"{f}/g64/asym" for f in WIDTHS), "int4/row", "nl4", "nf4", "mxfp4"]
FORMATS += ["nvfp4", "fp8", "int4/affine", "int8/g64/affine", "int6/g16"]
FORMATS += [f"trellis{bits}" for bits in range(2, 6)]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


@functools.cache
def weight(format="int4", shape=(165, 37), axis=0):
    return pack(normal(*shape), format, axis)


def with_activations(w, mode):
    return dataclasses.replace(w, format=Format.parse(w.format, mode))


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize("mode", ["int8", "float"])
@pytest.mark.parametrize("format", FORMATS)
def test_kernels_compute_the_definition(against_definition, format, mode):
    # 23 rows and 37 columns take every inner kernel, whole and cropped.
    w, x = with_activations(weight(format), mode), normal(23, 165)
    assert_close(*against_definition(lambda: matmul(x, w)))


@pytest.mark.parametrize(
    "format",
    [
        "int3/row",
        "int5/g64",
        "int6/g128",
        "int7/g96",
        "int8/row",
        "nl4/g128",
        "bell4/g128",
        "int4/asym",
        "trellis3/row",
        "trellis5/g128",
        "nvfp4",
        "fp8",
    ],
)
def test_kernels_sum_whole_groups_under_one_scale_for_the_row(against_definition, format):
    # Deep enough to be unpacked in several parts, the last of them ending inside a group.
    w, x = with_activations(weight(format, (805, 37)), "int8/row"), normal(23, 805)
    assert_close(*against_definition(lambda: matmul(x, w)))


@pytest.mark.parametrize("bits", range(2, 6))
def test_kernels_know_the_rarest_levels_of_a_trellis(against_definition, bits):
    w = weight(f"trellis{bits}/row", (96, 32))
    codes = np.random.default_rng(0).integers(2**32, size=w.codes.shape, dtype=np.uint32)
    w, x = dataclasses.replace(w, codes=jnp.asarray(codes)), normal(7, 96)
    assert_close(*against_definition(lambda: matmul(x, w)))


@pytest.mark.parametrize(
    "format",
    [
        "int2",
        "int3/g64/asym",
        "int8",
        "nl4",
        "mxfp4",
        "nvfp4",
        "int6/g128",
        "nl4/row",
        "trellis4/row",
    ],
)
def test_a_single_row_gives_what_it_does_among_others(path, format):
    mode = "int8" if Format.parse(format).group == 32 else "int8/row"
    w, x = with_activations(weight(format), mode), normal(23, 165)
    assert_close(matmul(x[:1], w), matmul(x, w)[:1])


@pytest.mark.parametrize("mode", ["int8/row", "float"])
def test_weights_of_unlike_formats_share_a_call(against_definition, mode):
    sizes = np.float32([1, 3, 9])[:, None, None]
    stack = pack(normal(3, 165, 37) * sizes, "nvfp4", 1, activations=mode)
    others = [with_activations(weight(f), mode) for f in ("int6/g128", "int2", "fp8")]
    # The first span crosses from one matrix, and its scale, into the next.
    spans = [Span(stack, np.array([20, 2 * stack.pitch]), 37)]
    spans += [Span(w, np.zeros(2), 37) for w in others]
    x, ids = normal(2, 5, 165), np.array([2 * stack.pitch + 1, 4])
    kernel, definition = against_definition(
        lambda: (*span_matmul(x, *spans), take_columns(stack, ids))
    )
    jax.tree.map(assert_close, kernel, definition)
    assert_close(kernel[0][1], x[1] @ stack.dequantize()[2], 0.03)


@pytest.mark.parametrize("format", ["nvfp4/rotated", "fp8/scaled", "ternary/row/rotated"])
def test_any_grid_takes_gains(path, format):
    w, x = weight(format), normal(23, 165)
    assert_close(matmul(x, w), x @ w.dequantize(), 0.015)


@pytest.mark.parametrize(("format", "mode"), [("int2/row", "int2"), ("int8", "int8/fixed")])
def test_kernels_take_each_matrix_own_fixed_step(against_definition, format, mode):
    w, x = with_activations(weight(format, (2, 165, 37), 1), mode), normal(2, 7, 165)
    half = 2 ** (w.format.fixed_bits - 1)
    grid = np.float32([[[2 / half, -half]], [[0.5 / half, -half]]])
    span = Span(dataclasses.replace(w, input_grid=grid), np.array([0, w.pitch]), 37)
    kernel, definition = against_definition(lambda: span_matmul(x, span)[0])
    steps = grid[..., :1]
    assert_close(kernel, definition)
    assert_close(kernel, steps * np.clip(np.round(x / steps), -half, half - 1) @ w.dequantize())


def test_the_report_says_that_fp8_is_multiplied_in_float():
    assert "float arithmetic" in kernel_for(Format("fp8"))
    assert "float" not in kernel_for(Format("nvfp4"))


@pytest.mark.parametrize("mode", ["int8", "float", "half"])
@pytest.mark.parametrize("channels", ["scaled", "rotated"])
def test_kernels_apply_each_matrix_own_gains(against_definition, channels, mode):
    w = with_activations(weight(f"int4/{channels}", (3, 165, 37), 1), mode)
    # With few digits, sums are exact, and so both round the activations alike.
    x, gains = np.round(16 * normal(2, 5, 165)) / 16, np.round(4 * normal(3, 1, 165)) / 4
    w = dataclasses.replace(w, gains=jnp.asarray(gains, jnp.float16))
    spans = (
        Span(w, np.array([2, 0]) * w.pitch, 37),
        Span(with_activations(weight(), mode), np.zeros(2), 37),
    )
    experts, sizes = Span(w, np.arange(3) * w.pitch, 37), np.array([3, 0, 6])
    kernel, definition = against_definition(
        lambda: (
            *span_matmul(x, *spans),
            ragged_matmul(x.reshape(10, 165), experts, sizes),
            take_columns(w, np.array([2 * w.pitch + 1, 4, -1])),
        )
    )
    jax.tree.map(assert_close, kernel, definition)
    dense = np.asarray(w.dequantize())
    assert_close(kernel[0], x @ dense[[2, 0]], 0.03)
    assert_close(kernel[2], jax.lax.ragged_dot(x.reshape(10, 165), dense, sizes), 0.03)
    assert_close(kernel[3], [dense[2, :, 1], dense[0, :, 4], np.zeros(165)])


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 1, 1), (1, 576, 1000), (130, 4100, 70), (205, 805, 9)]
)
@pytest.mark.parametrize("mode", ["int8", "int8/row"])
def test_kernels_compute_the_definition_at_any_size(against_definition, rows, depth, columns, mode):
    w, x = with_activations(weight("int4", (depth, columns)), mode), normal(rows, depth)
    assert_close(*against_definition(lambda: matmul(x, w)))


@pytest.mark.parametrize(
    "format", ["int2", "int4", "int5/g64/asym", "int8", "nl4", "mxfp4", "trellis3"]
)
def test_error_is_that_of_rounding_the_activations(path, format):
    w, x = weight(format), normal(23, 165)
    dense = np.asarray(w.dequantize())
    half_step = np.abs(x).max(1, keepdims=True) / 254
    assert (np.abs(matmul(x, w) - x @ dense) <= half_step * np.abs(dense).sum(0)).all()
    assert_close(matmul(x, w), x @ dense, 0.015)
    assert_close(matmul(x, with_activations(w, "float")), x @ dense)


@pytest.mark.parametrize(
    ("a", "b", "total"), [(127, 127, 66064384), (-128, -1, 524288), (-128, -128, 67108864)]
)
def test_int8_sums_do_not_saturate(path, a, b, total):
    for x, w in ((a, b), (b, a)):
        packed = pack(np.full((4096, 3), w, np.float32), "int8")
        assert (matmul(np.full((7, 4096), x, np.float32), packed) == total).all()


@pytest.mark.parametrize("format", [*WIDTHS, "nl4", "bell4"])
@pytest.mark.parametrize("value", [-128, 127])
def test_the_largest_codes_do_not_saturate(path, format, value):
    w = weight(format, (64, 16))
    w = dataclasses.replace(w, codes=jnp.full_like(w.codes, 2**32 - 1))
    x = np.full((7, 64), value, np.float32)
    assert_close(matmul(x, w), x @ w.dequantize())


@pytest.mark.parametrize("size", [0, 1e-39, 1e-20, 3000, 1e30])
def test_activations_of_any_size_stay_finite(path, size):
    w, x = weight(), np.full((1, 165), size, np.float32)
    expected = x.astype(np.float64) @ np.asarray(w.dequantize())
    np.testing.assert_allclose(matmul(x, w), expected, rtol=1e-3, atol=1e-36)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_an_activation_that_is_not_finite_spoils_its_row_alone(path, bad):
    x = normal(3, 165)
    x[1, 164] = bad
    assert np.isfinite(matmul(x, weight())).sum(1).tolist() == [37, 0, 37]


def test_subnormal_scales_are_read(path):
    w, x = pack(normal(165, 37) * 1e-6, "int4"), normal(23, 165)
    assert_close(matmul(x, w), x @ w.dequantize(), 0.015)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("lead", [(), (2, 3), (0,)])
def test_the_result_has_the_dtype_and_leading_shape_of_x(dtype, lead):
    x = normal(*lead, 165).astype(dtype)
    y = matmul(x, weight())
    assert (y.shape, y.dtype) == ((*lead, 37), dtype)
    np.testing.assert_array_equal(y, matmul(x.astype(np.float32), weight()).astype(dtype))


def test_spans_of_several_weights_share_one_call(against_definition):
    stack, other, x = weight("int3", (3, 165, 37), 1), weight("int8"), normal(2, 5, 165)
    spans = Span(stack, np.array([2 * stack.pitch + 3, 17]), 20), Span(other, np.zeros(2), 37)
    kernel, definition = against_definition(lambda: span_matmul(x, *spans))
    dense = stack.dequantize()
    assert_close(kernel[0], np.stack([x[0] @ dense[2, :, 3:23], x[1] @ dense[0, :, 17:]]), 0.015)
    jax.tree.map(assert_close, kernel, definition)


def test_a_span_out_of_range_is_moved_inside(path):
    w, x = weight(), normal(2, 1, 165)
    (y,) = span_matmul(x, Span(w, np.array([-(2**31), 2**31 - 1]), 20))
    np.testing.assert_array_equal(y, span_matmul(x, Span(w, np.array([0, 28]), 20))[0])


@pytest.mark.parametrize("sizes", [(3, 0, 6), (1, 2, 3), (8, 2**31 - 1, 5), (-4, 2, 0)])
def test_ragged_runs_meet_their_own_expert(path, sizes):
    w, x = weight("int3", (3, 165, 37), 1), normal(9, 165)
    y = ragged_matmul(x, Span(w, np.arange(3) * w.pitch, 37), np.array(sizes))
    expected = jax.lax.ragged_dot(x, w.dequantize(), np.clip(sizes, 0, 9))
    assert_close(y, expected, 0.015)


def test_vmap_makes_one_call(count_calls):
    w, x = weight(), normal(2, 3, 165)
    y, calls = count_calls(jax.jit(jax.vmap(jax.vmap(matmul, (0, None)), (1, None), 1)), x, w)
    assert calls == 1
    np.testing.assert_array_equal(y, matmul(x, w))


@pytest.mark.parametrize("x_axis", [0, None])
def test_vmap_runs_over_a_stack_of_weights(path, x_axis):
    w, x = weight("int3", (3, 165, 37), 1), normal(3, 165)
    y = jax.vmap(matmul, (x_axis, 0))(x if x_axis == 0 else x[0], w)
    assert_close(y, np.einsum("ek,ekn->en", x if x_axis == 0 else x[:1], w.dequantize()), 0.015)


def test_vmap_runs_over_ragged_sizes():
    w, x, sizes = weight("int3", (3, 165, 37), 1), normal(9, 165), np.array([[3, 0, 6], [1, 7, 1]])
    run = functools.partial(ragged_matmul, x, Span(w, np.arange(3) * w.pitch, 37))
    np.testing.assert_array_equal(jax.vmap(run)(sizes), [run(each) for each in sizes])


def test_scan_runs_over_a_stack_of_weights(count_calls):
    w, x = weight("int8", (3, 40, 40), 1), normal(2, 40)
    y, calls = count_calls(lambda: jax.lax.scan(lambda x, w: (matmul(x, w), None), x, w)[0])
    assert calls == 3
    assert_close(y, functools.reduce(np.matmul, w.dequantize(), x), 0.03)


def test_derivatives_are_those_of_the_dequantized_weights(path):
    w, x, cotangent = weight(), normal(4, 165), normal(37)
    dense = w.dequantize()
    gradient = jax.vmap(jax.grad(lambda x: matmul(x, w) @ cotangent))(x)
    assert_close(gradient, np.tile(dense @ cotangent, (4, 1)))
    assert_close(jax.jvp(lambda x: matmul(x, w), (x,), (x,))[1], x @ dense)


def test_the_backward_pass_keeps_no_float_copy():
    w = weight()
    _, backward = jax.vjp(lambda x: matmul(x, w), normal(4, 165))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(backward)) <= w.nbytes + 64


def test_the_backward_pass_unpacks_one_layer_at_a_time():
    w = weight("int4", (256, 256))
    gradient = jax.jit(jax.grad(lambda x, layers: functools.reduce(matmul, layers, x).sum()))
    memory = gradient.lower(normal(2, 256), [w] * 8).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 4 * w.size


@pytest.mark.parametrize("split", ["rows", "columns", "depth"])
@pytest.mark.devices
def test_shard_map_splits_the_work(path, split, gradient_tolerance=1e-5):
    w, x = weight("int4", (128, 64)), normal(4, 128)
    x_spec, w_spec, y_spec = {
        "rows": (P("d"), P(), P("d")),
        "columns": (P(), P("d"), P(None, "d")),
        "depth": (P(None, "d"), P(None, "d"), P()),
    }[split]

    @jax.shard_map(
        mesh=jax.sharding.Mesh(jax.devices()[:2], "d"), in_specs=(x_spec, w_spec), out_specs=y_spec
    )
    def sharded(x, w):
        return jax.lax.psum(matmul(x, w), "d") if split == "depth" else matmul(x, w)

    assert_close(jax.jit(sharded)(x, w), matmul(x, w))
    gradient = jax.jit(jax.grad(lambda x, w: sharded(x, w).sum()))(x, w)
    assert_close(gradient, np.tile(w.dequantize().sum(1), (4, 1)), gradient_tolerance)


def test_threads_may_call_at_once():
    w, xs = weight("int4", (576, 1000)), normal(64, 1, 576)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        ys = list(pool.map(lambda x: np.asarray(matmul(x, w)), xs))
    np.testing.assert_array_equal(ys, matmul(xs, w))


def test_groups_that_the_kernels_cannot_read_work_with_a_warning():
    w, x = weight("int4/g24"), normal(3, 165)
    with pytest.warns(UserWarning, match="multiple of 32"):
        assert_close(matmul(x, w), x @ w.dequantize(), 0.015)


@pytest.mark.parametrize(
    ("x", "w", "message"),
    [
        (normal(164), (165, 37, 0), "Cannot multiply"),
        (normal(165), (165, 37, 1), "along axis 0"),
        (np.zeros(165, np.int32), (165, 37, 0), "must be floats"),
    ],
)
def test_operands_that_do_not_fit_are_refused(x, w, message):
    with pytest.raises((ValueError, TypeError), match=message):
        matmul(x, weight("int4", w[:2], w[2]))


@pytest.mark.parametrize(
    "change",
    [
        lambda w: {"codes": w.codes[:, :-4]},
        lambda w: {"codes": w.codes.astype(jnp.uint8)},
        lambda w: {"scales": w.scales[:-1]},
        lambda w: {"scales": w.scales.astype(jnp.uint8)},
        lambda w: {"format": Format("int8")},
        lambda w: {"format": Format(channels="scaled"), "gains": jnp.ones((1, 164), jnp.float16)},
        lambda w: {"format": Format(zero_point=True)},
        lambda w: {"format": Format("int4", 16)},
        lambda w: vars(weight("nvfp4")) | {"matrix_scale": jnp.ones((2, 1))},
        lambda w: {"codes": w.codes[:1], "scales": w.scales[:1]},
    ],
)
def test_the_handler_checks_its_operands(change, monkeypatch):
    w = dataclasses.replace(weight(), **change(weight()))
    span = Span(w, np.zeros(1, np.int32), 37)
    monkeypatch.setattr(native, "check_dtypes", lambda w: None)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="bitfold: "):
        jax.block_until_ready(
            cpu_products.matmul("portable", "int8", normal(1, 2, 165), None, (span,))
        )
