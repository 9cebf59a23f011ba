import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bitfold import lookup, pack

TABLE = np.random.default_rng(0).normal(size=(37, 165)).astype(np.float32)
FORMATS = ["int2", "int3/asym", "int4", "int5/g64", "int6", "int7/row", "int8", "nf4", "mxfp4"]
FORMATS += ["nvfp4", "fp8", "int5/affine", "int6/g16", "trellis2", "trellis5/row"]


@pytest.fixture(scope="module", params=FORMATS)
def packed(request):
    return pack(TABLE, request.param, axis=1)


def test_rows_are_exactly_the_dequantized_ones(path, packed):
    ids = np.random.default_rng(1).integers(37, size=(3, 40))
    np.testing.assert_array_equal(lookup(packed, ids), packed.dequantize()[ids])


def test_every_fp8_code_is_read(path):
    table = pack(np.ones((16, 32), np.float32), "fp8", axis=1)
    codes = (np.arange(512) % 256).astype(np.uint8).view(np.uint32).reshape(table.codes.shape)
    table = dataclasses.replace(table, codes=codes)
    np.testing.assert_array_equal(lookup(table, np.arange(16)), table.dequantize())


@pytest.mark.parametrize("format", [None, "int8", "nl4"])
def test_ids_out_of_range_give_zeros(path, format):
    table = pack(TABLE[:4], format, axis=1) if format else TABLE[:4]
    rows = lookup(table, np.array([4, -1, 16, 2**31 - 1, -(2**31), 2, 3]), padding_id=2)
    assert np.any(rows, axis=1).tolist() == [False] * 5 + [True] * 2


@pytest.mark.parametrize("format", [None, "int8"])
def test_wide_ids_do_not_wrap_onto_a_row(format):
    table = pack(TABLE, format, axis=1) if format else TABLE
    assert not lookup(table, np.array([2**32 + 1, -(2**32)])).any()


def test_narrow_ids_reach_a_large_table():
    table = np.arange(300, dtype=np.float32)[:, None]
    assert lookup(table, np.array([200], np.uint8)) == 200


def test_rows_have_the_dtype_of_the_table():
    assert lookup(pack(TABLE.astype(jnp.bfloat16), "int8", axis=1), 3).dtype == jnp.bfloat16


def test_vmap_runs_over_ids_and_tables(path):
    tables, ids = pack(np.stack([TABLE, -TABLE]), "int8", axis=2), np.array([[1, 40], [36, -1]])
    dense = tables.dequantize()
    np.testing.assert_array_equal(jax.vmap(lookup)(tables, ids), jax.vmap(lookup)(dense, ids))
    table = pack(TABLE, "int8", axis=1)
    np.testing.assert_array_equal(jax.vmap(lookup, (None, 0))(table, ids), lookup(table, ids))


def test_bad_operands_are_refused():
    with pytest.raises(ValueError, match="along axis 1"):
        lookup(pack(TABLE, "int8", axis=0), 0)
    with pytest.raises(TypeError, match="integers"):
        lookup(TABLE, 0.5)
