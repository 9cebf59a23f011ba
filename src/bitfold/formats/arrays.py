"""Declares the arrays that a `QArray` holds in each format.

Sizes, assembly, files, sharding and the gathering of columns all follow from this declaration. So a
new array needs an entry here, a field in `QArray`, and the code that computes and applies it.
"""

from typing import Any, NamedTuple

import numpy as np

from bitfold.formats.format import Format, group_size, zero_dtype
from bitfold.formats.layout import BLOCK, ceil_div
from bitfold.formats.levels import LEVEL_SETS

Arrays = dict[str, Any]  # Keyed by `QArray` field. A format's unused fields are absent or None.


class ArraySpec(NamedTuple):
    """One array: `length` entries for each column if `per_column`, else for each matrix.

    Files hold `[*stack, columns or 1, length]`. In memory, columns are interleaved in tiles.
    """

    dtype: Any
    length: int
    per_column: bool
    runs_along_depth: bool  # Sharding the input features also splits such an array.


def array_specs(format: Format, depth: int = 1) -> dict[str, ArraySpec]:
    level_set, groups = LEVEL_SETS[format.grid], ceil_div(depth, group_size(format, depth))
    specs = {
        "codes": ArraySpec(np.uint32, ceil_div(depth, BLOCK) * format.bits, True, True),
        "scales": ArraySpec(level_set.scale_dtype, groups, True, groups > 1),
    }
    if format.zero_point:
        specs["zeros"] = ArraySpec(zero_dtype(format), groups, True, groups > 1)
    if format.channels != "plain":
        specs["gains"] = ArraySpec(np.float16, depth, False, True)
    if level_set.has_matrix_scale:
        specs["matrix_scale"] = ArraySpec(np.float32, 1, False, False)
    if format.fixed_bits:
        specs["input_grid"] = ArraySpec(np.float32, 2, False, False)
    return specs
