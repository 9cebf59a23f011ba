import jax
import numpy as np
import pytest

from bitfold.formats.levels import LEVEL_SETS
from bitfold.ops.backends.dispatch import current
from bitfold.ptq.feedback import ROUND_TO_TRELLIS


def rounded(bits, *operands):
    run = jax.jit(ROUND_TO_TRELLIS, static_argnums=(0, 1))
    return run(current(), LEVEL_SETS[f"trellis{bits}"], *operands)


def operands(channels=9, columns=48):
    rng = np.random.default_rng(0)
    weights, shifts, scales = rng.normal(size=(3, channels, columns)).astype(np.float32)
    scales = np.exp(scales / 2) / 20
    scales[:, 3] = scales[:, -5:] = 0  # A pruned column, and padding.
    feeds = np.tril(rng.normal(size=(channels, channels)), -1).astype(np.float32) / 4
    return weights, weights + shifts / 9, scales, rng.uniform(1, 3, columns).astype("f4"), feeds


@pytest.mark.parametrize("bits", [2, 5])
def test_the_kernel_finds_the_paths_of_the_definition(against_definition, bits):
    (codes, errors), expected = against_definition(lambda: rounded(bits, *operands()))
    np.testing.assert_array_equal(codes, expected[0])
    np.testing.assert_allclose(errors, expected[1], atol=1e-5)
    assert not codes[:, -5:].any()


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e38])
def test_any_target_gives_valid_codes(path, value):
    weights, targets, *others = operands()
    targets[2, 7] = value
    codes, _ = rounded(2, weights, targets, *others)
    assert codes.min() >= 0 and codes.max() < 4
