"""Convolutions and pooling run with no copy into patches."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax

import bitfold

LAYOUTS = {"last": ("NHWC", "HWIO", "NHWC"), "first": ("NCHW", "OIHW", "NCHW")}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_inverted_residual_block_is_three_calls(bench, fusions, layout):
    def arranged(*shape):
        x = bench.normal(*shape)
        return (
            x if layout == "last" else x.transpose((3, 2, 0, 1) if shape[0] != 2 else (0, 3, 1, 2))
        )

    def layer(p, x, **options):
        y = lax.conv_general_dilated(
            x, p[0], (1, 1), "VALID", dimension_numbers=LAYOUTS[layout], **options
        )
        mean, variance = (s if layout == "last" else s[:, None, None] for s in p[1:])
        return (y - mean) * lax.rsqrt(variance**2 + 1)

    def block(p, x):
        y = jax.nn.relu6(layer(p[0], x))
        margins = (
            [(0, 0), (1, 1), (1, 1), (0, 0)] if layout == "last" else [(0, 0)] * 2 + [(1, 1)] * 2
        )
        y = jax.nn.silu(layer(p[1], jnp.pad(y, margins), feature_group_count=72))
        return layer(p[2], y) + x

    shapes = (1, 1, 24, 72), (3, 3, 1, 72), (1, 1, 72, 24)
    p = [(arranged(*s), bench.normal(s[3]), bench.normal(s[3])) for s in shapes]
    assert fusions(block, p, arranged(2, 5, 6, 24)) == {
        "convolution + scale + bias + relu6": 1,
        "depthwise convolution + scale + bias + swish": 1,
        "convolution + scale + bias + residual": 1,
    }


def test_a_float_depthwise_convolution_uses_the_kernel_inside_a_call(bench, replayed):
    f = jax.jit(lambda w, x: lax.conv_general_dilated(x, w, [2], "SAME", feature_group_count=9))
    w, x = bench.normal(9, 1, 5), bench.normal(2, 9, 12)
    actual, calls = replayed("depthwise", f, w, x)
    assert calls == 1
    bench.close(actual, f(w, x))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_max_pooling_uses_the_kernel(bench, replayed, padding):
    f = functools.partial(nn.max_pool, window_shape=(3, 2), strides=(2, 1), padding=padding)
    x = bench.normal(2, 7, 6, 19) - 5
    actual, calls = replayed("depthwise", f, x)
    assert calls == 1
    bench.close(actual, f(x), 0)


def test_a_convolution_needs_no_scratch_for_its_patches(bench):
    f = lambda w, x: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, LAYOUTS["last"])  # noqa: E731
    x = jnp.zeros((4, 64, 64, 32))
    q = bitfold.quantize(functools.partial(f, bench.normal(3, 3, 32, 32)), "int4", x)
    compiled = jax.jit(lambda q, x: q(x)).lower(q, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 10
