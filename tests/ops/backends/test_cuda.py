"""The CUDA kernels: on a GPU if JAX has one, and otherwise their source in an emulator."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
import shutil
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bitfold
from bitfold import Format, matmul, models
from bitfold.ops.backends import cuda, native
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.matmul import ragged_matmul, span_matmul
from bitfold.ops.nearest import search
from bitfold.ops.spans import Span

from ...kernels.test_builds import build
from ...models.checkpoints import TEXT, write_checkpoint
from .. import test_matmul as shared
from .. import test_nearest as shared_search
from ..test_matmul import assert_close, normal, weight, with_activations
from . import test_xla as shared_xla

HAS_GPU = jax.default_backend() == "gpu"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux"),
]


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    if HAS_GPU:
        return None
    flags = os.environ.get("BITFOLD_EMULATOR_FLAGS", "-O1")
    path = build(tmp_path_factory.mktemp("emulator"), "emulator", flags) + ".so"
    return native.register(path, cuda.OPS, "_cuda", "cpu")


@pytest.fixture
def path(emulator, as_on_a_gpu, monkeypatch):
    if emulator:
        emulator.emulate_limits(132, 227 << 10)
        monkeypatch.setattr(cuda, "library", lambda: emulator)
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    with jax.default_matmul_precision("highest"):
        yield "cuda"


@pytest.fixture
def against_definition(path, monkeypatch):
    def run(f):
        before = native.kernel_calls().total()
        result = jax.block_until_ready(f())
        assert HAS_GPU or native.kernel_calls().total() > before  # A graph replays it uncounted.
        with monkeypatch.context() as patch:
            patch.setenv("BITFOLD_KERNELS", "reference")
            return result, f()

    return run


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
test_search = shared_search.test_kernels_compute_the_definition
test_search_screen = shared_search.test_the_screen_never_loses_the_nearest_code
test_search_ties = shared_search.test_ties_go_to_the_lowest_id
test_search_cancellation = shared_search.test_distances_do_not_cancel
test_search_not_finite = shared_search.test_what_is_not_finite_spoils_no_other_row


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


@pytest.mark.parametrize(
    ("rows", "codes", "depth", "limits"), [(300, 130, 40, 1), (33, 65, 1024, 132)]
)
def test_a_search_of_any_size(against_definition, emulator, rows, codes, depth, limits):
    if emulator:
        emulator.emulate_limits(limits, 99 << 10)
    found, expected = against_definition(lambda: search(normal(rows, depth), normal(codes, depth)))
    np.testing.assert_array_equal(found[0], expected[0])


def test_a_model_runs_in_a_loop_with_half_precision_activations(path):
    def model(ws, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w / 8), None), x, ws)[0]

    ws, x = normal(3, 64, 64).astype(jnp.bfloat16), normal(2, 64).astype(jnp.bfloat16)
    qmodel = bitfold.quantize(functools.partial(model, jnp.asarray(ws)), "int8/rotated", x)
    assert_close(np.float32(qmodel(x)), np.float32(model(ws, x)), 0.03)
    assert "cuda, half activations" in str(bitfold.report(qmodel))
    assert [each.operands for each in bitfold.audit(qmodel, x).products] == [
        ("bfloat16", "int8/rotated")
    ]


def test_a_language_model_is_calibrated_scored_and_run(path, tmp_path):
    shape = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
    folder = write_checkpoint(tmp_path / "model", **shape)
    (tmp_path / "text").write_text(TEXT[:400], "utf-8")
    lm = models.quantize(folder, "int6/rotated", method="gptq", calibration=tmp_path / "text")
    assert models.evaluate(lm, TEXT, models.load(folder), chunks=1, context=32).kl < 0.01
    assert len(models.generate(lm, "the cat", max_tokens=3, stop_ids=()).ids) == 3
    assert models.bench(lm, 4, 2).decode_tokens_per_s > 0


def test_what_has_no_kernel_warns(path):
    with pytest.warns(UserWarning, match="multiple of 32"):
        matmul(normal(2, 165), weight("int4/g24"))
    with pytest.warns(UserWarning, match="over 1024 numbers"):
        search(normal(2, 1025), normal(3, 1025))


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


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_asking_for_cuda_without_a_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("BITFOLD_KERNELS", "cuda")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        kernels()


@pytest.mark.skipif(not shutil.which("nvcc") or "BITFOLD_CUDA" in os.environ, reason="needs nvcc")
def test_the_build_has_compiled_the_kernels():
    library = ctypes.CDLL(importlib.util.find_spec("bitfold._cuda").origin)
    assert all(hasattr(library, f"bitfold_{op}_cuda") for op in cuda.OPS)
