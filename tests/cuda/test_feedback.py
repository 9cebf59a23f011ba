import functools
import operator

import jax
import numpy as np
import pytest

import bitfold
from bitfold.formats.levels import LEVEL_SETS
from bitfold.ops.backends import native
from bitfold.ptq.feedback import row_rounder

from ..ops.backends.test_trellis_rounding import operands
from ..ptq.test_calibration import BATCHES, W, X, error


def rounded(grid, weights, targets, scales, importance, feeds, origins=None):
    level_set = LEVEL_SETS[grid]
    origins = np.full_like(weights, 2 ** (level_set.bits - 1)) if origins is None else origins
    rounder = row_rounder(level_set)
    return jax.jit(operator.call)(rounder, weights, targets, scales, origins, importance, feeds)


def filling(grid, channels, columns):
    """Returns operands whose weights reach past both ends of the grid."""
    weights, targets, scales, importance, feeds = operands(channels, columns)
    scales *= 40 / np.nanmax(LEVEL_SETS[grid].levels)
    return weights, targets, scales, importance, feeds / channels**0.5


@pytest.mark.parametrize(("channels", "columns"), [(64, 48), (9, 37), (1, 7)])
@pytest.mark.parametrize("grid", LEVEL_SETS)
def test_the_kernel_chooses_the_codes_of_the_definition(
    against_definition, grid, channels, columns
):
    given = filling(grid, channels, columns)
    (codes, errors), expected = against_definition(lambda: rounded(grid, *given))
    if grid == "fp8":  # Either sign of 0 will do.
        codes, expected = codes & 0x7F, (expected[0].astype(int) & 0x7F, expected[1])
    np.testing.assert_array_equal(codes, expected[0])
    np.testing.assert_allclose(errors, expected[1], atol=1e-5)


def test_zero_points_may_be_fractions(against_definition):
    given = filling("int3", 20, 40)
    origins = np.random.default_rng(1).uniform(0, 7, (20, 40)).astype(np.float32)
    (codes, errors), expected = against_definition(lambda: rounded("int3", *given, origins))
    np.testing.assert_array_equal(codes, expected[0])
    np.testing.assert_allclose(errors, expected[1], atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf, 1e38])
@pytest.mark.parametrize("grid", ["trellis2", "int2"])
def test_any_operand_gives_valid_codes(path, grid, value):
    given = operands()
    for place, array in enumerate(given):
        array.flat[20 + place] = value
    codes, _ = rounded(grid, *given)
    assert codes.min() >= 0 and codes.max() < 4


def test_operands_that_do_not_fit_are_refused(path):
    *others, feeds = operands()
    for given, message in (((*others, feeds[1:]), "do not fit"), (operands(65), "at most 64")):
        with pytest.raises(jax.errors.JaxRuntimeError, match=message):
            jax.block_until_ready(rounded("int4", *given))


@pytest.mark.parametrize("format", ["int3/asym", "trellis3/row/rotated"])
def test_gptq_gains_as_much_with_the_kernel(path, monkeypatch, format):
    model, x = functools.partial(lambda w, x: x @ w, W[0]), X[:1, :32]

    def calibrated():
        method = bitfold.gptq([BATCHES[0][:1]])
        return bitfold.quantize(model, format, x, method=method, activations="float")

    before, ours = native.kernel_calls()["feedback"], calibrated()
    assert native.kernel_calls()["feedback"] > before
    monkeypatch.setenv("BITFOLD_KERNELS", "reference")
    assert error(ours, model, x) == pytest.approx(error(calibrated(), model, x), rel=0.1)
