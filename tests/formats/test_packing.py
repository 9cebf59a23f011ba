import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import pack
from bitfold.formats import layout
from bitfold.formats.packing import packed_bytes
from bitfold.formats.stored import from_stored, to_stored

FORMATS = [*(f"int{bits}" for bits in range(2, 9)), "int2/asym", "int4/asym", "nl4", "nf4", "mxfp4"]
FORMATS += ["nvfp4", "fp8", "ternary", "int3/affine"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def squared_error(w, format):
    return float(np.square(pack(w, format).dequantize() - w).mean())


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_survive_bit_packing(bits):
    codes = np.random.default_rng(bits).integers(2**bits, size=(3, 70), dtype=np.uint8)
    words = layout.to_words(codes, bits)
    assert words.shape == (3, 3 * bits)
    np.testing.assert_array_equal(layout.from_words(words, bits, 70), codes)


def test_four_bit_codes_lie_as_in_gguf():
    codes = np.random.default_rng(0).integers(16, size=32, dtype=np.uint8)
    stored = np.asarray(layout.to_words(codes, 4)).view(np.uint8)
    np.testing.assert_array_equal(stored, codes[:16] | codes[16:] << 4)


@pytest.mark.parametrize(
    ("format", "bits"),
    {
        "int2": 2.5,
        "int4": 4.5,
        "int7": 7.5,
        "int4/asym": 4.75,
        "int4/affine": 5,
        "mxfp4": 4.25,
        "fp8": 8.5,
        "ternary": 2.5,
        "nvfp4": 4.5 + 1 / 192,
    }.items(),
)
def test_weights_take_the_bits_they_should(format, bits):
    w = pack(normal(96, 64), format)
    assert w.nbytes == packed_bytes((96, 64), format) == round(96 * 64 * bits / 8)


def test_a_float_zero_point_fits_better_than_a_whole_one():
    w = normal(133, 64)
    assert squared_error(w, "int3/affine") < 0.95 * squared_error(w, "int3/asym")


def test_rotation_spreads_outliers():
    w = normal(133, 64) ** 3
    assert squared_error(w, "int4/row/rotated") < 0.5 * squared_error(w, "int4/row")
    assert pack(w, "int4/rotated").nbytes == packed_bytes(w.shape, "int4/rotated")


def test_each_bit_cuts_the_error_about_fourfold():
    errors = [squared_error(normal(96, 64), f"int{bits}") for bits in range(2, 9)]
    assert (np.divide(errors[:-1], errors[1:]) > 3.5).all()


@pytest.mark.parametrize(("format", "limit"), [("nl4", 0.006), ("nf4", 0.007), ("mxfp4", 0.014)])
def test_lookup_grids_fit_a_bell_curve(format, limit):
    assert squared_error(normal(96, 64), format) < limit


def test_bell4_fits_wide_groups_as_well_as_nl4():
    w = normal(512, 64)
    assert squared_error(w, "bell4/g128") < 1.01 * squared_error(w, "nl4/g128")


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_searched_scales_beat_those_from_the_largest_weight(bits):
    w, top = normal(96, 64), 2 ** (bits - 1)
    groups = w.reshape(3, 32, 64)
    scale = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1) / -top
    plain = np.clip(np.round(groups / scale), -top, top - 1) * scale
    assert squared_error(w, f"int{bits}") < 0.95 * np.square(plain - groups).mean()


@pytest.mark.parametrize("format", ["int2", "int3/asym", "int4", "nl4"])
def test_rounding_does_not_shrink_the_weights(format):
    w = normal(96, 64)
    assert np.vdot(pack(w, format).dequantize(), w) / np.vdot(w, w) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_zero_and_vanishing_groups_decode_to_zero(format):
    w = normal(96, 64)
    untouched = pack(w, format).dequantize()[64:]
    w[:32], w[32:64] = 0, 1e-39
    decoded = pack(w, format).dequantize()
    assert not decoded[:64].any()
    np.testing.assert_array_equal(decoded[64:], untouched)


@pytest.mark.parametrize("format", ["int4", "int4/asym", "int2", "int2/asym", "ternary"])
def test_a_group_of_one_sign_is_within_half_a_step(format):
    rising = np.linspace(10, 14, 32)
    w = np.stack([np.full(32, 5), rising, -rising, np.geomspace(1, 9, 32)], 1).astype(np.float32)
    packed = pack(w, format)
    step = np.abs(packed.unpack()[1][:, 0].astype(np.float32))
    assert (np.abs(packed.dequantize() - w).max(0) <= 0.51 * step).all()


@pytest.mark.parametrize(("format", "error"), [("nvfp4", 0.17), ("fp8", 0.04)])
def test_float_grids_hold_a_group_of_one_sign(format, error):
    rising = np.linspace(10, 14, 32)
    w = np.stack([np.full(32, 5), rising, -rising], 1).astype(np.float32)
    assert (np.abs(pack(w, format).dequantize() - w) <= error * np.abs(w).max(0)).all()


@pytest.mark.parametrize(("format", "error"), [("nvfp4", 0.17), ("fp8", 0.07), ("ternary", 0.51)])
@pytest.mark.parametrize("largest", [0, 1e-8, 1e-6, 6e4])
def test_other_grids_hold_weights_of_any_size(format, error, largest):
    w = np.linspace(-largest, largest, 33, dtype=np.float32)[:, None]
    least = 0 if format == "nvfp4" else 2**-25  # Half of float16's least step.
    assert np.abs(pack(w, format).dequantize() - w).max() <= error * largest + least


@pytest.mark.parametrize(("depth", "columns"), [(576, 5), (33, 1), (7, 50257)])
def test_any_width_works_and_padding_moves_no_scale(depth, columns):
    w = normal(depth, columns)
    decoded = pack(w, "int4/g128").dequantize()
    assert decoded.shape == w.shape
    last = slice(depth // 128 * 128, None)
    alone = pack(w[last, :64], "int4/row").dequantize()
    np.testing.assert_allclose(decoded[last, :64], alone, atol=0.01)
    assert np.std(decoded - w) < 0.12


@pytest.mark.parametrize(("largest", "error"), [(1e-8, 1), (1e-6, 0.2), (4e5, 0.13)])
def test_scales_at_the_ends_of_float16_stay_finite(largest, error):
    w = np.linspace(-largest, largest, 32, dtype=np.float32)[:, None]
    assert np.abs(pack(w, "int4").dequantize() - w).max() <= error * largest


def test_the_largest_float16_weights_do_not_overflow():
    w = np.linspace(-65504, 65504, 32).astype(np.float16)[:, None]
    assert np.isfinite(pack(w, "int4").dequantize()).all()


@pytest.mark.parametrize(
    ("value", "message"), [(np.nan, "not finite"), (-np.inf, "not finite"), (1e6, "too large")]
)
def test_weights_that_cannot_be_held_are_refused(value, message):
    w = normal(96, 64)
    w[50, 60] = value
    with pytest.raises(ValueError, match=message):
        pack(w, "int4")


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4", "fp8"])
def test_under_jit_a_bad_weight_spoils_its_group_alone(format):
    w = normal(96, 64)
    w[50, 60] = np.nan
    decoded = jax.jit(lambda w: pack(w, format))(w).dequantize()
    rows = range(48 if format == "nvfp4" else 32, 64)
    assert np.argwhere(~np.isfinite(decoded)).tolist() == [[row, 60] for row in rows]


def test_under_jit_a_weight_that_is_too_large_is_refused():
    w, packed = normal(2, 32, 16), jax.jit(jax.vmap(lambda w: pack(w, "int4")))
    assert abs(packed(w).dequantize() - w).max() < 0.5
    w[1, 5, 6] = 1e6
    with pytest.raises(Exception, match="too large for int4"):
        jax.block_until_ready(packed(w))


def test_a_constant_can_be_packed_while_tracing():
    w = jnp.asarray(normal(96, 64))
    decoded = jax.jit(lambda: pack(w, "int4").dequantize())()
    np.testing.assert_array_equal(decoded, pack(w, "int4").dequantize())


@pytest.mark.parametrize("array", [np.zeros((4, 4), int), np.zeros((0, 4)), np.float32(1)])
def test_arrays_that_are_no_weights_are_refused(array):
    with pytest.raises((TypeError, ValueError)):
        pack(array, "int4")


@pytest.mark.parametrize("axis", [0, 1, -1, (0, 1), (0, 2), (0, 1, 2)])
def test_groups_run_along_the_given_axes(axis):
    w = normal(3, 5, 7)
    sizes = np.random.default_rng(0).choice([1, 1000], w.max(axis, keepdims=True).shape)
    packed = pack((w * sizes).astype(jnp.bfloat16), "int8", axis)
    assert (packed.shape, packed.dtype) == (w.shape, jnp.bfloat16)
    np.testing.assert_allclose(packed.dequantize(np.float32) / sizes, w, atol=0.03)


@pytest.mark.parametrize("format", ["int3/g64/asym", "mxfp4", "nl4/rotated", "nvfp4/scaled"])
def test_the_stored_form_gives_the_same_array(format):
    w = pack(normal(2, 70, 5), format, axis=1, activations="float")
    arrays, description = to_stored(w)
    assert arrays["codes"].shape == (2, 5, 3 * w.format.bits)
    restored = from_stored(arrays, json.loads(json.dumps(description)))
    jax.tree.map(np.testing.assert_array_equal, restored, w)


@pytest.mark.parametrize(
    ("format", "part", "nan"),
    [
        ("int4", "scales", np.nan),
        ("mxfp4", "scales", 255),
        ("nvfp4", "scales", 127),
        ("nvfp4", "matrix_scale", np.nan),
    ],
)
def test_stored_scales_that_are_not_finite_are_refused(format, part, nan):
    arrays, description = to_stored(pack(normal(96, 64), format))
    with pytest.raises(ValueError, match="not finite"):
        from_stored(arrays | {part: np.full_like(arrays[part], nan)}, description)


@pytest.mark.parametrize(
    "change",
    [{"shape": [128, 64]}, {"axes": [2]}, {"dtype": "int8"}, {"format": {"x": 1}}, {"shape": 3}],
)
def test_a_description_that_does_not_fit_is_refused(change):
    arrays, description = to_stored(pack(normal(96, 64), "int4"))
    with pytest.raises(ValueError, match="array"):
        from_stored(arrays, description | change)
