"""The packed copies of weights that calibration runs in their place."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.formats.arrays import Arrays
from bitfold.formats.channels import to_stored_basis
from bitfold.formats.format import Format, group_size
from bitfold.formats.layout import split_last, to_words
from bitfold.formats.levels import LEVEL_SETS, reciprocal
from bitfold.formats.packing import pack_with
from bitfold.formats.qarray import QArray, assemble
from bitfold.formats.search import nearest
from bitfold.ops.lookup import take_columns
from bitfold.transform.planning import Target, naming

STAND_IN = Format.parse("int6/g128/rotated")  # It is small, fast and close to the float model.
_TRANSPOSED = Format.parse("int8/row")


def stand_in(path: str, target: Target) -> QArray:
    with naming(path):
        return pack_with(_encode_roughly, target.weight, STAND_IN, target.axes)


@jax.jit
def transposed(w: QArray) -> QArray:
    """Returns the matrices of `w` as `[*stack, columns, depth]`, packed along their columns."""

    def of_matrix(first: jax.Array) -> Arrays:
        columns = take_columns(w, first + jnp.arange(w.columns, dtype=jnp.int32))
        return _encode_roughly(columns.T, None, None, _TRANSPOSED)

    firsts = w.pitch * jnp.arange(math.prod(w.stack), dtype=jnp.int32)
    arrays = jax.lax.map(of_matrix, firsts)
    arrays = jax.tree.map(lambda x: x.reshape(*w.stack, *x.shape[1:]), arrays)
    return assemble(arrays, _TRANSPOSED, (*w.stack, w.columns, w.depth), (len(w.stack),), w.dtype)


@jax.jit(static_argnums=3)
def _encode_roughly(columns: jax.Array, channel_scales: Any, _: Any, format: Format) -> Arrays:
    """As `encode_columns` for integers, without the search for scales, which gains little here."""
    level_set, middle, depth = LEVEL_SETS[format.grid], 2 ** (format.bits - 1), columns.shape[1]
    stored = to_stored_basis(columns.astype(jnp.float32), channel_scales, format)
    groups = split_last(stored, group_size(format, depth))
    scales = level_set.encode_scales(jnp.abs(groups).max(-1) / (middle - 1))
    codes, _ = nearest(
        groups * reciprocal(level_set.decode_scales(scales))[..., None], level_set, middle
    )
    codes = jax.lax.collapse(codes, 1)[:, :depth].astype(jnp.uint8)
    return {"codes": to_words(codes, format.bits), "scales": scales}
