import dataclasses
import functools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import Format, matmul
from bitfold.ops.backends import cuda_products, native
from bitfold.ops.backends.dispatch import activation_mode
from bitfold.ops.matmul import kernel_for, ragged_matmul, span_matmul
from bitfold.ops.spans import Span

from ..ops import test_matmul as shared
from ..ops.backends import test_xla as shared_xla
from ..ops.test_matmul import assert_close, normal, weight, with_activations
from .conftest import HAS_GPU

FORMATS = [f for f in (*shared.FORMATS, "bell4", "ternary", "int4/g96") if f != "fp8"]


@pytest.fixture(params=["by row", "by tile"])
def either(request, path, monkeypatch):
    """Has all products of up to 128 rows take one kernel, whatever their size."""
    limit = 2**62 if request.param == "by row" else -(2**62)
    monkeypatch.setattr(cuda_products, "_SMALL_WEIGHTS", limit)
    jax.clear_caches()
    yield
    jax.clear_caches()


def on_either(test):
    """Returns a copy of one of the CPU's tests that runs on both kernels."""

    @pytest.mark.usefixtures("either")
    @functools.wraps(test, updated=())
    def copy(**arguments):
        test(**arguments)

    copy.pytestmark = [*copy.pytestmark, *getattr(test, "pytestmark", ())]
    return copy


test_rarest_levels = on_either(shared.test_kernels_know_the_rarest_levels_of_a_trellis)
test_a_single_row = on_either(shared.test_a_single_row_gives_what_it_does_among_others)
test_fixed_steps = on_either(shared.test_kernels_take_each_matrix_own_fixed_step)
test_saturation = on_either(shared.test_int8_sums_do_not_saturate)
test_largest_codes = on_either(shared.test_the_largest_codes_do_not_saturate)
test_any_magnitude = on_either(shared.test_activations_of_any_size_stay_finite)
test_not_finite = on_either(shared.test_an_activation_that_is_not_finite_spoils_its_row_alone)
test_subnormal_scales = on_either(shared.test_subnormal_scales_are_read)
test_spans = on_either(shared.test_spans_of_several_weights_share_one_call)
test_span_out_of_range = on_either(shared.test_a_span_out_of_range_is_moved_inside)
test_ragged = on_either(shared.test_ragged_runs_meet_their_own_expert)
test_vmap = on_either(shared.test_vmap_runs_over_a_stack_of_weights)
test_any_grid_takes_gains = shared.test_any_grid_takes_gains
test_error = shared.test_error_is_that_of_rounding_the_activations
test_derivatives = shared_xla.test_derivatives_are_those_of_the_dequantized_weights


@pytest.mark.devices
@pytest.mark.parametrize("split", ["rows", "columns", "depth"])
@pytest.mark.parametrize(("mode", "gradient_tolerance"), [("int8", 2**-7), ("float", 1e-5)])
def test_shard_map_splits_the_work(path, monkeypatch, split, mode, gradient_tolerance):
    """With int8 activations, derivatives are multiplied in bfloat16."""
    monkeypatch.setattr(shared, "weight", lambda *a: with_activations(weight(*a), mode))
    shared.test_shard_map_splits_the_work(path, split, gradient_tolerance)


def short(x):
    """With few digits, sums are exact, and so a rotation in any order rounds alike."""
    return np.round(16 * x) / 16


def scaled(format, shape=(165, 37), axis=0):
    w = weight(format, shape, axis)
    gains = w.gains if w.gains is None else jnp.float16(np.round(4 * normal(*w.gains.shape)) / 4)
    return dataclasses.replace(w, gains=gains)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_definition(against_definition, either, format):
    # Two chunks, the last of them ending inside a block.
    w, x = with_activations(weight(format, (421, 37)), "int8"), normal(11, 421)
    assert_close(*against_definition(lambda: matmul(x, w)))


@pytest.mark.parametrize(
    "format",
    ["int3/row", "int5/g64", "int6/g128/asym", "int7/g384", "nl4/g128", "trellis5/row", "nvfp4"],
)
def test_a_row_may_have_one_scale(against_definition, either, format):
    w, x = with_activations(weight(format, (805, 37)), "int8/row"), normal(5, 805)
    assert_close(*against_definition(lambda: matmul(x, w)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("format", ["int4/scaled", "int4/rotated", "trellis4/row/rotated"])
def test_each_matrix_scales_and_rotates_its_own_rows(against_definition, either, format, dtype):
    mode = "int8/row" if "row" in format else "int8"
    w, x = with_activations(scaled(format, (3, 191, 37), 1), mode), short(normal(2, 5, 191))
    two, experts = Span(w, np.array([2, 0]) * w.pitch, 37), Span(w, np.arange(3) * w.pitch, 37)
    x, sizes = x.astype(dtype), np.array([3, 0, 1])
    results = against_definition(
        lambda: (*span_matmul(x, two), ragged_matmul(x[0], experts, sizes))
    )
    jax.tree.map(assert_close, *results)


# Between them, these take several strips, chunks, parts of the rows and slices of the depth, and
# both heights of a part. The limits are the GPU's multiprocessors and its KiB of shared memory.
@pytest.mark.parametrize(
    ("format", "rows", "depth", "columns", "limits"),
    [
        ("int4", 1, 1, 1, (132, 227)),
        ("int4/g128", 1, 9000, 70, (1, 227)),
        ("int4/row", 17, 1000, 300, (2, 227)),
        ("int3/g64/asym", 3, 805, 1100, (1, 227)),
        ("int8/g128/affine", 70, 600, 40, (1, 99)),
        ("nvfp4", 64, 1100, 9, (2, 99)),
        ("int7/g96", 33, 805, 33, (132, 163)),
        ("int6/g16", 8, 1100, 40, (132, 99)),
        ("trellis5/g96", 7, 1100, 300, (2, 99)),
        ("trellis2/row/activations=int8/row", 128, 300, 40, (1, 99)),
        ("int2/row/activations=int8/row", 2, 25_000, 5, (132, 99)),  # Too long to keep by row...
        ("int2/row/activations=int8/row", 2, 26_000, 5, (132, 99)),  # ...and by tile.
        ("int2", 1, 2**16, 5, (132, 99)),
        ("int2", 1, 2**16 + 1, 5, (132, 99)),
    ],
)
def test_any_size_on_any_gpu(
    against_definition, either, emulator, format, rows, depth, columns, limits
):
    if emulator:
        emulator.emulate_limits(limits[0], limits[1] << 10)
    w = weight(format, (depth, columns))
    w = w if "activations" in format else with_activations(w, "int8")
    assert_close(*against_definition(lambda: matmul(normal(rows, depth), w)))


@pytest.mark.parametrize(("experts", "rows"), [(70, 9), (40, 150), (2, 200)])
def test_any_number_of_rows_meets_any_number_of_experts(
    against_definition, either, emulator, experts, rows
):
    if emulator:
        emulator.emulate_limits(1, 99 << 10)
    w = with_activations(weight("int4", (experts, 40, 20), 1), "int8")
    sizes = np.random.default_rng(0).multinomial(rows - 2, np.full(experts, 1 / experts))
    span, x = Span(w, np.arange(experts) * w.pitch, 20), normal(rows, 40)
    assert_close(*against_definition(lambda: ragged_matmul(x, span, sizes)))


@pytest.mark.parametrize(("rows", "count"), [(0, 5), (1, 0), (5, 0), (130, 0)])
def test_a_result_may_be_empty(either, rows, count):
    spans = [Span(weight(), np.array([3]), count), Span(weight(), np.array([3]), 20)]
    empty, other = span_matmul(normal(1, rows, 165), *spans)
    assert empty.shape == (1, rows, count)
    np.testing.assert_array_equal(other, span_matmul(normal(1, rows, 165), spans[1])[0])


def test_siblings_of_any_formats_share_a_call(against_definition, either):
    formats = {"trellis4/row/rotated": 37, "int4/g64/asym": 300, "int8/scaled": 5, "nvfp4": 37}
    weights = [with_activations(scaled(f, (165, n)), "int8") for f, n in formats.items()]
    spans, x = [Span(w, np.zeros(2), w.columns) for w in weights], short(normal(2, 3, 165))
    before = native.kernel_calls()
    jax.tree.map(assert_close, *against_definition(lambda: span_matmul(x, *spans)))
    assert HAS_GPU or native.kernel_calls() - before == Counter(matmul=1)
    jax.tree.map(assert_close, *against_definition(lambda: span_matmul(x, *spans, *spans[:2])))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_results_are_rounded_once_to_the_type_of_the_activations(either, dtype):
    w, x = weight(), normal(1, 5, 165).astype(dtype)
    (wide,) = span_matmul(x, Span(w, np.zeros(1), 37))
    np.testing.assert_array_equal(matmul(x, w), wide.astype(dtype), strict=True)


@pytest.mark.parametrize(("batch", "rows"), [(2, 5), (1, 130)])
def test_a_span_may_start_anywhere_and_cross_matrices(against_definition, either, batch, rows):
    values = normal(3, 165, 37) * np.float32([1, 3, 9])[:, None, None]
    w = bitfold.pack(values, "nvfp4", 1, activations="int8")
    span, x = Span(w, np.array([31, 2 * w.pitch + 15])[:batch], 33), normal(batch, rows, 165)
    assert_close(*against_definition(lambda: span_matmul(x, span)[0]), 1e-5 if batch > 1 else 0.015)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_unpacks_to_its_nearest_half_precision_floats(path, format, dtype):
    w = weight(format, (293, 37))
    expected = w.dequantize().astype(dtype).astype(np.float32)
    before = native.kernel_calls()
    found = np.float32(matmul(np.eye(293, dtype=dtype), w))
    assert HAS_GPU or native.kernel_calls() - before == Counter(prepare=1, unpack=1)
    if format == "nf4":  # With int8 activations, its levels are rounded to int8 too.
        assert_close(found, expected, 2**-7)
    else:  # A tie may go either way, since the factors are multiplied in another order.
        np.testing.assert_allclose(found, expected, rtol=float(jnp.finfo(dtype).eps), atol=1e-7)
        assert np.mean(found == expected) > 0.99


@pytest.mark.parametrize(
    "format", [*(f"trellis{bits}/row/rotated" for bits in range(2, 6)), "int3/row", "nf4/row"]
)
def test_many_rows_with_one_scale_are_multiplied_as_int8(against_definition, format):
    w, x = with_activations(scaled(format, (293, 37)), "int8/row"), short(normal(129, 293))
    assert_close(*against_definition(lambda: matmul(x, w)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("format", ["int6/g128/rotated", "int4/row/asym/rotated", "int8/scaled"])
def test_many_rows_are_rounded_for_a_product_in_half_precision(against_definition, format, dtype):
    w, x = scaled(format, (293, 37)), short(normal(129, 293)).astype(dtype)
    w = with_activations(w, "int8/row" if "rotated" in format else "int8")
    assert_close(*map(np.float32, against_definition(lambda: matmul(x, w))), 2**-7)


def test_outliers_harm_many_rows_as_they_do_one(path):
    """Otherwise the check that `quantize` makes on a large example would miss them."""
    values, x = normal(64, 37), normal(129, 64)
    values[::32], x[:, ::32] = 0, 1e3
    w = bitfold.pack(values, "int8")
    assert_close(matmul(x, w)[:1], matmul(x[:1], w), 2**-7)
    assert np.abs(matmul(x, w) - x @ values).mean() > np.abs(x @ values).mean() / 2


@pytest.mark.parametrize("mode", ["float", "half"])
@pytest.mark.parametrize("format", ["int4", "nf4", "fp8", "int4/rotated"])
@pytest.mark.parametrize("rows", [1, 5])
def test_activations_that_are_not_to_be_int8_are_not(path, format, mode, rows):
    w, x = with_activations(weight(format), mode), normal(rows, 165)
    assert_close(matmul(x, w), x @ w.dequantize(), 1e-5 if mode == "float" else 2**-7.5)


def test_auto_rounds_as_on_a_cpu_wherever_a_kernel_serves(path):
    formats = {
        "int4": "int8",
        "trellis4/row/rotated": "int8/row",
        "fp8": "half",
        "int4/g24": "half",
    }
    assert {name: activation_mode(Format.parse(name)) for name in formats} == formats
    assert kernel_for(Format("int4")) == "cuda, int8 activations"
    assert kernel_for(Format(activations="half")).startswith("XLA's products")
    assert kernel_for(Format("fp8")).startswith("plain JAX: ")


@pytest.mark.parametrize(("format", "cause"), [("int4/g24", "multiple of 32"), ("fp8", "floats")])
def test_what_has_no_kernel_warns(path, format, cause):
    with pytest.warns(UserWarning, match=cause):
        matmul(normal(2, 165), weight(format))


@pytest.mark.parametrize("rows", [2, 200])
@pytest.mark.parametrize(
    "change",
    [
        lambda w: {"codes": w.codes[:, :-4]},
        lambda w: {"scales": w.scales[:-1]},
        lambda w: {"format": Format("int8")},
        lambda w: {"format": Format(channels="scaled"), "gains": jnp.ones((1, 164), jnp.float16)},
        lambda w: {"format": Format(zero_point=True)},
        lambda w: {"codes": w.codes[:1], "scales": w.scales[:1]},
        lambda w: vars(weight("fp8")),
    ],
)
def test_the_handlers_check_their_operands(path, change, rows, monkeypatch):
    span = Span(dataclasses.replace(weight(), **change(weight())), np.zeros(1, np.int32), 37)
    monkeypatch.setattr(native, "check_dtypes", lambda w: None)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"bitfold: |not split"):
        jax.block_until_ready(cuda_products.matmul("int8", normal(1, rows, 165), None, (span,)))
