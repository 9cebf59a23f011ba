"""A convolution hands its result to the next one inside one kernel call."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import bitfold
from bitfold._compat.partitioning import on_one_device
from bitfold.ops import fused
from bitfold.ops.backends.native import kernel_calls

WIDTH = 32


def convolve(w, x, padding="SAME", layout="NHWC", result="NHWC", **options):
    numbers = layout, "HWIO", result
    return lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=numbers, **options)


def first(p, x, **options):
    return jax.nn.relu(convolve(p[0], x, **options) + 0.5)


def plain(p, x):
    return functools.reduce(lambda x, w: jax.nn.relu(convolve(w, x)), p[:2] * 3, x)


def padded(p, x, fill=0):
    margins = [(0, 0), (1, 1), (0, 2), (0, 0)]
    return convolve(p[1], jnp.pad(first(p, x), margins, constant_values=fill), "VALID")


def read_twice(p, x):
    y = first(p, x)
    return convolve(p[1], y) + y


NETS = {  # With the number of calls.
    "bottleneck": (lambda p, x: jax.nn.relu(convolve(p[2], convolve(p[1], first(p, x))) + x), 1),
    "shortcut": (lambda p, x: convolve(p[1], first(p, x)) + convolve(p[2], x), 2),
    "six layers": (plain, 2),
    "padded": (padded, 1),
    "padded with ones": (functools.partial(padded, fill=1), 2),
    "read twice": (read_twice, 2),
    "transposed": (lambda p, x: convolve(p[1], first(p, x).swapaxes(1, 2)), 2),
    "channels first": (lambda p, x: convolve(p[1], first(p, x, result="NCHW"), layout="NCHW"), 1),
    "read in another layout": (lambda p, x: convolve(p[1], first(p, x), layout="NWHC"), 2),
    "dilated input": (
        lambda p, x: convolve(p[1], first(p, x), [(1, 1)] * 2, lhs_dilation=(2, 1)),
        2,
    ),
}


def weights(bench):
    sizes = (3, 3), (3, 3), (1, 1)
    floats = [bench.normal(*size, WIDTH, WIDTH) / (i + 9) for i, size in enumerate(sizes)]
    return [bitfold.pack(w, "int8/row/activations=int8/row", (0, 1, 2)) for w in floats]


def unchained(f, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "can_chain_convolution", lambda *_: False)
        return bitfold.intercept(lambda *args: f(*args))(*args)


@pytest.mark.parametrize("case", NETS)
def test_a_chain_has_the_bits_of_separate_calls(bench, case):
    (f, expected), p, x = NETS[case], weights(bench), bench.normal(2, 15, 14, WIDTH)
    with on_one_device(True):
        before = kernel_calls()["matmul"]
        actual = jax.block_until_ready(bitfold.intercept(f)(p, x))
        assert kernel_calls()["matmul"] - before == expected
        np.testing.assert_array_equal(actual, unchained(f, p, x))
    bench.close(actual, f([w.dequantize() for w in p], x), 0.05)


def test_a_chain_can_be_mapped_and_differentiated(bench):
    f, p, x = NETS["bottleneck"][0], weights(bench), bench.normal(3, 2, 15, 14, WIDTH)
    run = functools.partial(bitfold.intercept(f), p)
    with on_one_device(True):
        np.testing.assert_array_equal(jax.vmap(run)(x)[1], run(x[1]))
        actual = jax.grad(lambda x: run(x).sum())(x[0])
    bench.close(actual, jax.grad(lambda x: bitfold.intercept(f, fuse=False)(p, x).sum())(x[0]))


@pytest.mark.parametrize("images", [None, 0])
def test_an_ensemble_of_chains_has_the_bits_of_its_members(bench, images):
    f, x = bitfold.intercept(NETS["bottleneck"][0]), bench.normal(2, 1, 9, 8, WIDTH)
    members = weights(bench), weights(bench)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    with on_one_device(True):
        actual = jax.vmap(f, (0, images))(stacked, x[1] if images is None else x)
        np.testing.assert_array_equal(actual[1], f(members[1], x[1]))


def test_flax_layers_form_a_chain(bench):
    norm = functools.partial(nn.BatchNorm, use_running_average=True)
    net = nn.Sequential([nn.Conv(WIDTH, (3, 3)), norm(), nn.relu, nn.Conv(WIDTH, (3, 3)), norm()])
    x = bench.normal(1, 20, 20, WIDTH)
    model = functools.partial(net.apply, net.init(jax.random.key(0), x))
    q = bitfold.quantize(model, "int8", x)
    (name,) = dict(bitfold.report(q).fused)
    assert name.count("convolution") == 2
    bench.close(q(x), model(x), 0.03)
