import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import pack
from bitfold.formats import layout, trellis
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.stored import from_stored, to_stored

# As the manual lists them. Files depend on these, so they must never change.
UPPER_LEVELS = {
    2: "3 10 17 31",
    3: "1 4 7 10 13 17 22 31",
    4: "0 1 2 3 4 5 6 8 9 11 13 15 17 20 24 30",
    5: "0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 18 19 21 22 24 26 28 30 33 36 39 43 48 54 63",
}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def levels_by_the_manual(codes, bits):
    """Decodes `[..., columns, depth]`."""
    upper = np.array(UPPER_LEVELS[bits].split(), int)
    levels = np.concatenate([-upper[::-1] - (bits > 3), upper])
    decoded = np.empty(codes.shape)
    for t in range(columns := codes.shape[-2]):
        earlier = [t // 16 * 16 + (t - back) % 16 for back in (1, 2)]
        h1, h2 = (codes[..., each, :] >> (bits - 1) if each < columns else 0 for each in earlier)
        h, r = divmod(codes[..., t, :], 2 ** (bits - 1))
        place = 4 * r + 2 * (h ^ h1 ^ h2)
        decoded[..., t, :] = np.where(h1, levels[::-1][place], levels[place])
    return decoded


@pytest.mark.parametrize("bits", UPPER_LEVELS)
def test_any_stored_codes_mean_what_the_manual_says(bits):
    codes = np.random.default_rng(0).integers(2**bits, size=(2, 21, 40), dtype=np.uint8)
    scales = normal(2, 21, 1).astype(np.float16)
    arrays = {"codes": np.asarray(layout.to_words(codes, bits)), "scales": scales}
    format = {"grid": f"trellis{bits}", "group": None}
    description = {"format": format, "shape": codes.shape, "axes": [2], "dtype": "float32"}
    w = from_stored(arrays, description)
    np.testing.assert_array_equal(w.dequantize(), levels_by_the_manual(codes, bits) * scales)


def test_the_manuals_example_follows_its_rule():
    codes = np.array([[3], [2], [0], [1], [2]])
    assert levels_by_the_manual(codes, 2).ravel().tolist() == [17, 31, 31, 17, -10]


def test_no_other_codes_have_less_error():
    x, costs = 15 * normal(7, 9), np.exp(normal(7, 9))
    codes, levels = jax.jit(trellis.best_path, static_argnums=2)(x, costs, LEVEL_SETS["trellis2"])
    np.testing.assert_array_equal(levels, levels_by_the_manual(np.asarray(codes), 2))
    every = levels_by_the_manual(np.array([*itertools.product(range(4), repeat=7)])[..., None], 2)
    least = (costs[None] * (x[None] - every) ** 2).sum(1).min(0)
    np.testing.assert_allclose((costs * (x - levels) ** 2).sum(0), least, rtol=1e-5)


@pytest.mark.parametrize(("bits", "bound"), [(2, 0.095), (3, 0.026), (4, 0.0069), (5, 0.0018)])
def test_normal_weights_lose_less_than_with_any_scalar_grid_and_do_not_shrink(bits, bound):
    w = normal(512, 64)
    decoded = np.asarray(pack(w, f"trellis{bits}/row").dequantize())
    assert np.vdot(decoded, w) / np.vdot(w, w) == pytest.approx(1, abs=1e-3)
    assert 1 - np.vdot(w, w) / np.vdot(decoded, decoded) < bound


@pytest.mark.parametrize("is_traced", [False, True])
def test_each_matrix_of_a_stack_has_rings_of_its_own(is_traced):
    w = normal(3, 70, 21) * np.logspace(-3, 3, 21, dtype="f4")[None, None] ** 0.2
    w[1, :, 5] = 0

    def encode(w):
        return pack(w, "trellis4/g64", axis=1)

    packed = jax.jit(encode)(jnp.asarray(w)) if is_traced else encode(w)
    errors = np.linalg.norm(packed.dequantize() - w, axis=1)
    assert (errors <= 0.2 * np.linalg.norm(w, axis=1)).all()
    again = from_stored(*to_stored(packed))
    np.testing.assert_array_equal(again.dequantize(), packed.dequantize())


def test_pruned_columns_leave_the_others_more_freedom():
    w = normal(512, 64) * (np.arange(64, dtype="f4") % 2)
    assert np.square(pack(w, "trellis3/row").dequantize() - w).sum() < 0.02 * np.square(w).sum()


def test_a_column_whose_weight_lies_in_one_place_is_not_clipped():
    w = 0.01 * normal(512, 64)
    w[:8, 3] = 5
    np.testing.assert_allclose(pack(w, "trellis3/row").dequantize()[:8, 3], 5, rtol=0.2)


def test_under_jit_a_bad_weight_spoils_its_group_alone():
    w = normal(96, 20)
    w[50, 3] = np.nan
    decoded = jax.jit(lambda w: pack(w, "trellis4"))(w).dequantize()
    assert np.argwhere(~np.isfinite(decoded)).tolist() == [[row, 3] for row in range(32, 64)]
    assert np.nanmax(abs(decoded - w)) < 0.6
