"""Each borrowed format against its owner's definition: decoders exactly, encoders by error."""

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
import scipy.stats
from gguf import GGMLQuantizationType as Type

from bitfold import pack
from bitfold.formats.stored import to_stored

# Columns of different sizes, with heavy tails.
W = np.random.default_rng(0).standard_t(5, (24, 256)).astype(np.float32)
W *= np.geomspace(1e-3, 1, 24)[:, None]


def stored(format, w=W):
    """Returns the decoded weights, the codes and the stored arrays."""
    packed = pack(w, format, axis=1)
    arrays, _ = to_stored(packed)
    return np.asarray(packed.dequantize()), np.asarray(packed.unpack()[0]), arrays


def floats(codes, dtype):
    return codes.view(dtype).astype(np.float32)


def error(decoded):
    return np.square((decoded - W) / W.std(1, keepdims=True)).mean()


def test_nf4_has_the_quantiles_that_qlora_defines():
    offset = (2 - 1 / 30 - 1 / 32) / 2
    below, above = (scipy.stats.norm.ppf(np.linspace(offset, 0.5, n))[:-1] for n in (8, 9))
    levels = np.sort([*-below, 0, *above]) / above[0]
    decoded, codes, arrays = stored("nf4/g64")
    np.testing.assert_allclose(decoded, levels[codes] * arrays["scales"].repeat(64, 1), rtol=2e-6)

    largest = np.abs(W).reshape(24, -1, 64).max(-1).repeat(64, 1)
    theirs = levels[np.abs((W / largest)[..., None] - levels).argmin(-1)] * largest
    assert error(decoded) < error(theirs)


def test_mxfp4_is_e2m1_under_e8m0():
    decoded, codes, arrays = stored("mxfp4")
    scales = floats(arrays["scales"], ml_dtypes.float8_e8m0fnu).repeat(32, 1)
    np.testing.assert_array_equal(decoded, floats(codes, ml_dtypes.float4_e2m1fn) * scales)

    nibbles = arrays["codes"].view(np.uint8).reshape(24, -1, 16)
    blocks = np.concatenate([arrays["scales"][..., None], nibbles], -1).reshape(24, -1)
    np.testing.assert_array_equal(decoded, gguf.dequantize(blocks, Type.MXFP4))
    assert error(decoded) <= error(gguf.dequantize(gguf.quantize(W, Type.MXFP4), Type.MXFP4))


def test_nvfp4_is_e2m1_under_e4m3_under_one_float():
    decoded, codes, arrays = stored("nvfp4")
    overall = arrays["matrix_scale"]
    np.testing.assert_allclose(overall, [[np.abs(W).max() / (6 * 448)]], rtol=2e-7)
    scales = floats(arrays["scales"], ml_dtypes.float8_e4m3fn).repeat(16, 1) * overall
    np.testing.assert_array_equal(decoded, floats(codes, ml_dtypes.float4_e2m1fn) * scales)

    halves = codes.reshape(24, -1, 4, 2, 8)
    nibbles = (halves[..., 0, :] | halves[..., 1, :] << 4).reshape(24, -1, 32)
    blocks = np.concatenate([arrays["scales"].reshape(24, -1, 4), nibbles], -1).reshape(24, -1)
    np.testing.assert_allclose(decoded, gguf.dequantize(blocks, Type.NVFP4) * overall, rtol=3e-7)

    largest = np.abs(W).reshape(24, -1, 16).max(-1).repeat(16, 1)
    scales = (largest / 6 / overall).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * overall
    theirs = (W / scales).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scales
    assert error(decoded) < error(theirs)


@pytest.mark.parametrize("format", ["nvfp4", "nvfp4/rotated"])
def test_each_nvfp4_matrix_has_its_own_range(format):
    sizes = np.float32([2**-80, 1, 2**80])[:, None, None]
    decoded = pack(W * sizes, format, axis=2).dequantize() / sizes
    np.testing.assert_array_equal(decoded, np.stack([decoded[1]] * 3))
    assert error(decoded[1]) < 0.01


def test_fp8_is_e4m3fn():
    decoded, codes, arrays = stored("fp8")
    scales = arrays["scales"].astype(np.float32).repeat(32, 1)
    np.testing.assert_array_equal(decoded, floats(codes, ml_dtypes.float8_e4m3fn) * scales)

    scales = np.abs(W).reshape(24, -1, 32).max(-1).repeat(32, 1) / 448
    theirs = (W / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
    assert error(decoded) < error(theirs)


def test_every_finite_e4m3_value_survives_fp8():
    w = np.nan_to_num(floats(np.arange(256, dtype=np.uint8), ml_dtypes.float8_e4m3fn))[None]
    np.testing.assert_array_equal(stored("fp8/row", w)[0], w)


def test_ternary_has_three_levels_and_beats_bitnet_rounding():
    decoded, _, arrays = stored("ternary/row")
    assert np.unique(decoded / arrays["scales"]).tolist() == [-1, 0, 1]
    mean = np.abs(W).mean(1, keepdims=True)  # "The Era of 1-bit LLMs" (Ma et al., 2024).
    theirs = np.clip(np.round(W / mean), -1, 1)
    # By direction, since its scale shrinks the weights and ours does not.
    ours, theirs = (np.diag(np.corrcoef(W, x), len(W)).mean() for x in (decoded, theirs))
    assert ours > theirs


@pytest.mark.parametrize("format", ["ternary", "ternary/g256"])
def test_ternary_weights_survive(format):
    w = gguf.dequantize(gguf.quantize(W, Type.TQ2_0), Type.TQ2_0)
    np.testing.assert_array_equal(stored(format, w)[0], w)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "ternary"])
def test_packing_under_jit_gives_the_same_array(format):
    traced = jax.jit(lambda w: pack(w, format, axis=1))(W)
    assert error(traced.dequantize()) == pytest.approx(error(stored(format)[0]), rel=1e-3)
