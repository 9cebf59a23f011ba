import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from bitfold import report

NHWC = ("NHWC", "HWIO", "NHWC")

# The shapes of the input and the weight, and options.
CASES = {
    "pointwise": ((2, 5, 6, 40), (1, 1, 40, 21), {"dimension_numbers": NHWC}),
    "strided pointwise": ((2, 40, 5, 6), (21, 40, 1, 1), {"window_strides": (2, 2)}),
    "channels last": ((2, 7, 6, 5), (3, 3, 5, 21), {"dimension_numbers": NHWC}),
    "many channels": ((2, 5, 4, 65), (2, 3, 65, 21), {"dimension_numbers": NHWC}),
    "channels first": ((2, 5, 7, 6), (21, 5, 3, 2), {"window_strides": (2, 1)}),
    "patches": ((2, 3, 9, 8), (21, 3, 4, 4), {"window_strides": (4, 4), "padding": "VALID"}),
    "dilated": ((2, 5, 9, 8), (21, 5, 3, 3), {"rhs_dilation": (2, 3)}),
    "cropped": ((2, 5, 9, 8), (21, 5, 3, 3), {"padding": ((-1, 2), (0, -2))}),
    "transposed": ((2, 5, 4, 3), (21, 5, 3, 3), {"lhs_dilation": (2, 3), "padding": ((2, 1),) * 2}),
    "one dimension": ((2, 9, 11), (21, 9, 5), {"window_strides": (3,)}),
    "three dimensions": ((1, 3, 4, 5, 3), (21, 3, 2, 3, 2), {}),
    "scrambled": ((6, 5, 2, 7), (3, 21, 5, 2), {"dimension_numbers": ("WCNH", "HOIW", "CHNW")}),
    "grouped": ((2, 10, 6, 6), (34, 5, 3, 3), {"feature_group_count": 2}),
    "grouped, channels last": (
        (2, 6, 6, 10),
        (3, 3, 5, 34),
        {"feature_group_count": 2, "dimension_numbers": NHWC},
    ),
}


def convolve(w, x, **options):
    defaults = {"window_strides": (1,) * (x.ndim - 2), "padding": "SAME"}
    return lax.conv_general_dilated(x, w, **defaults | options)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_a_convolution_is_one_kernel_call(bench, case, fuse):
    x, w, options = CASES[case]
    f = functools.partial(convolve, **options)
    q = bench.function(f, bench.normal(*w), bench.normal(*x), matmul=1, fuse=fuse)
    (weight,) = report(q).weights
    assert (weight.uses, weight.note) == (("convolution",), "")


def test_a_convolution_can_be_mapped_and_differentiated(bench):
    f = functools.partial(convolve, window_strides=(2, 1))
    xs = bench.normal(3, 2, 5, 7, 6)
    q = bench.function(f, bench.normal(21, 5, 3, 2), xs[0], matmul=1)
    ours, theirs = (
        jax.vmap(jax.grad(lambda x, f=f: jnp.sum(f(x) ** 2)))(xs) for f in (q, bench.dequantized(q))
    )
    bench.close(ours, theirs)


def test_a_flipped_kernel_stays_packed(bench):
    f = lambda w, x: lax.conv_transpose(x, w, (2, 2), "SAME", transpose_kernel=True)  # noqa: E731
    bench.function(f, bench.normal(3, 3, 21, 5), bench.normal(2, 4, 3, 5), matmul=1)


def test_a_bfloat16_convolution_keeps_its_dtype(bench):
    w, x = (bench.normal(*shape, dtype=jnp.bfloat16) for shape in [(21, 9, 5), (2, 9, 11)])
    bench.function(convolve, w, x, matmul=1, tolerance=0.02)


def test_a_convolution_with_narrow_groups_is_dequantized_and_reported(bench):
    f = functools.partial(convolve, feature_group_count=8)
    q = bench.function(f, bench.normal(32, 4, 5, 5), bench.normal(2, 32, 6, 6))
    assert report(q).weights[0].note == "dequantized: a convolution with narrow groups"


@pytest.mark.parametrize(("shape", "blocks"), [((2, 32, 127, 64), 16), ((64, 32, 16, 16), 16)])
def test_unfused_large_inputs_make_their_patches_a_block_at_a_time(bench, shape, blocks):
    f = functools.partial(convolve, window_strides=(2, 1), rhs_dilation=(2, 1))
    bench.function(f, bench.normal(21, 32, 3, 3), bench.normal(*shape), matmul=blocks, fuse=False)
