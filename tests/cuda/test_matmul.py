import dataclasses
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import Format, matmul
from bitfold.ops.backends import native
from bitfold.ops.matmul import ragged_matmul, span_matmul
from bitfold.ops.spans import Span

from ..ops import test_matmul as shared
from ..ops.backends import test_xla as shared_xla
from ..ops.test_matmul import assert_close, normal, weight, with_activations
from .conftest import HAS_GPU

pytestmark = pytest.mark.slow

# The CPU's tests that do not depend on how "auto" rounds, or on counting calls.
test_gains = shared.test_kernels_apply_each_matrix_own_gains
test_fixed_steps = shared.test_kernels_take_each_matrix_own_fixed_step
test_largest_codes = shared.test_the_largest_codes_do_not_saturate
test_not_finite = shared.test_an_activation_that_is_not_finite_spoils_its_row_alone
test_subnormal_scales = shared.test_subnormal_scales_are_read
test_span_out_of_range = shared.test_a_span_out_of_range_is_moved_inside
test_ragged = shared.test_ragged_runs_meet_their_own_expert
test_vmap = shared.test_vmap_runs_over_a_stack_of_weights
test_derivatives = shared_xla.test_derivatives_are_those_of_the_dequantized_weights


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("format", [*shared.FORMATS, "int4/g96", "trellis3/row"])
def test_every_format_gives_the_definition(against_definition, format, dtype):
    span = Span(with_activations(weight(format), "half"), np.zeros(1), 37)
    x = normal(1, 11, 165).astype(dtype)
    is_rounded = format == "nf4" or "affine" in format  # Their levels, to half precision.
    tolerance = 2**-8 if is_rounded else 1e-5
    assert_close(*against_definition(lambda: span_matmul(x, span)[0]), tolerance)


@pytest.mark.parametrize("mode", ["float", "half", "int8", "int8/row"])
def test_float32_is_rounded_as_the_format_says(against_definition, mode):
    w = with_activations(weight("nf4" if "int8" in mode else "int4"), mode)
    assert_close(*against_definition(lambda: matmul(normal(5, 165), w)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("channels", ["scaled", "rotated"])
@pytest.mark.parametrize("rows", [5, 9])  # Inside the matmul, and before it.
def test_activations_are_rotated_on_the_way(against_definition, channels, dtype, rows):
    w = with_activations(weight(f"int4/{channels}", (3, 165, 37), 1), "half")
    # With few digits, sums are exact, and so both round the activations alike.
    x, gains = np.round(16 * normal(2, rows, 165)) / 16, np.round(4 * normal(3, 1, 165)) / 4
    w, x = dataclasses.replace(w, gains=jnp.asarray(gains, jnp.float16)), x.astype(dtype)
    two, experts = Span(w, np.array([2, 0]) * w.pitch, 37), Span(w, np.arange(3) * w.pitch, 37)
    results = against_definition(
        lambda: (*span_matmul(x, two), ragged_matmul(x[0], experts, np.array([3, 0, 1])))
    )
    jax.tree.map(assert_close, *results)


# Between them, these take each number of splits and stages, several parts of the rows and of the
# columns, and a depth that ends inside a step. The last limits are those of the smallest GPUs.
@pytest.mark.parametrize(
    ("format", "rows", "depth", "columns", "limits"),
    [
        ("int4", 1, 1, 1, (132, 227)),
        ("int4/g128", 1, 4100, 70, (132, 227)),
        ("int4/row", 17, 1000, 300, (2, 227)),
        ("int3/g64/asym", 3, 805, 600, (1, 227)),
        ("int8/g128", 70, 600, 40, (132, 99)),
        ("nvfp4", 64, 1100, 9, (132, 99)),
        ("int6/g96", 33, 805, 33, (132, 163)),
        ("int6/g16", 8, 1100, 40, (132, 99)),
        ("trellis5/g96", 7, 1100, 300, (2, 99)),
        ("trellis2/row", 64, 300, 300, (1, 99)),
    ],
)
def test_any_size_on_any_gpu(against_definition, emulator, format, rows, depth, columns, limits):
    if emulator:
        emulator.emulate_limits(limits[0], limits[1] << 10)
    w = with_activations(weight(format, (depth, columns)), "half")
    assert_close(*against_definition(lambda: matmul(normal(rows, depth), w)))


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_siblings_of_any_formats_share_their_launches(against_definition, rows, dtype):
    formats = {"trellis4/row/rotated": 37, "int4/g64/asym": 300, "int8/scaled": 5, "int3": 37}
    weights = [with_activations(weight(f, (165, n)), "half") for f, n in formats.items()]
    spans = [Span(w, np.zeros(2), w.columns) for w in weights]
    x = (np.round(16 * normal(2, rows, 165)) / 16).astype(dtype)
    before = native.kernel_calls()
    jax.tree.map(assert_close, *against_definition(lambda: span_matmul(x, *spans)))
    if not HAS_GPU and dtype != jnp.float16:  # Scaled float16 is multiplied in another type.
        assert native.kernel_calls() - before == Counter(matmul=1, rotation=int(rows > 8))
    jax.tree.map(assert_close, *against_definition(lambda: span_matmul(x, *spans, *spans[:2])))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("mode", ["half", "int8"])
def test_results_are_rounded_once_to_the_type_of_the_activations(path, dtype, mode):
    w, x = with_activations(weight(), mode), normal(1, 5, 165).astype(dtype)
    (wide,) = span_matmul(x, Span(w, np.zeros(1), 37))
    np.testing.assert_array_equal(matmul(x, w), wide.astype(dtype), strict=True)


def test_hundreds_of_rows_are_rotated_for_xlas_product(against_definition):
    w = with_activations(weight("trellis3/rotated"), "half")
    assert_close(*against_definition(lambda: matmul(normal(257, 165), w)), 2**-7)


@pytest.mark.devices
@pytest.mark.parametrize("split", ["rows", "columns", "depth"])
def test_shard_map_splits_the_work(path, monkeypatch, split):
    monkeypatch.setattr(shared, "weight", lambda *a: with_activations(weight(*a), "float"))
    shared.test_shard_map_splits_the_work(path, split)


def test_a_span_may_start_anywhere_and_cross_matrices(against_definition):
    values = normal(3, 165, 37) * np.float32([1, 3, 9])[:, None, None]
    w = bitfold.pack(values, "nvfp4", 1, activations="half")
    span = Span(w, np.array([31, 2 * w.pitch + 15]), 33)
    assert_close(*against_definition(lambda: span_matmul(normal(2, 5, 165), span)[0]))


def test_what_has_no_kernel_warns(path):
    with pytest.warns(UserWarning, match="multiple of 32"):
        matmul(normal(2, 165), weight("int4/g24"))


@pytest.mark.parametrize(
    ("x", "change"),
    [
        (jnp.ones((1, 2, 165), jnp.bfloat16), {}),
        (jnp.ones((1, 2, 192)), {}),
        (jnp.ones((1, 3, 192), jnp.bfloat16), {}),
        (jnp.ones((1, 2, 192), jnp.int16), {}),
        (jnp.ones((1, 2, 192), jnp.bfloat16), {"format": Format("int8")}),
    ],
)
def test_the_handler_checks_its_operands(path, x, change):
    w = dataclasses.replace(weight(), **change)
    flags = {"depth": np.int64(165), "ragged": np.False_, "whole_levels": np.False_}
    operands = jax.tree.leaves((x, w, np.zeros(1, np.int32)))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="bitfold: "):
        jax.block_until_ready(
            native.call(
                "bitfold_matmul_cuda", [(1, 2, 37)], *operands, **flags, **native.describe([w])
            )
        )
