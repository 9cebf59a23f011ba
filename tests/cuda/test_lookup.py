import dataclasses

import jax
import numpy as np
import pytest

from bitfold import lookup, pack

from ..ops import test_lookup as shared
from ..ops.test_lookup import packed  # noqa: F401

test_exact = shared.test_rows_are_exactly_the_dequantized_ones
test_fp8 = shared.test_every_fp8_code_is_read
test_out_of_range = shared.test_ids_out_of_range_give_zeros
test_vmap = shared.test_vmap_runs_over_ids_and_tables


@pytest.mark.parametrize(
    "format", ["trellis3/row/rotated", "int4/g128/rotated", "int6/scaled", "nvfp4"]
)
def test_each_table_of_a_stack_has_its_own_basis_and_scale(against_definition, format):
    tables = pack(np.stack([shared.TABLE, 9 * shared.TABLE[::-1]]), format, axis=2)
    if tables.gains is not None:
        gains = np.random.default_rng(0).uniform(0.5, 2, tables.gains.shape).astype(np.float16)
        tables = dataclasses.replace(tables, gains=gains)
    ids = np.int32([[36, 0, -1, 17], [1, 37, 36, 16]])
    ours, expected = against_definition(lambda: jax.vmap(lookup)(tables, ids))
    np.testing.assert_allclose(ours, expected, atol=1e-4)
