"""The packed copies of weights that calibration runs in their place."""

import jax
import jax.numpy as jnp

from bitfold.formats.format import Format
from bitfold.formats.layout import to_words
from bitfold.formats.levels import LEVEL_SETS, reciprocal
from bitfold.formats.packing import pack
from bitfold.formats.qarray import QArray, assemble
from bitfold.ops.lookup import take_columns
from bitfold.transform.planning import Target, naming

STAND_IN = Format("int6")  # It is small, fast and close to the float model.
_TRANSPOSED = Format.parse("int8/row")


def stand_in(path: str, target: Target) -> QArray:
    with naming(path):
        return pack(target.weight, STAND_IN, target.axes)


@jax.jit
def transposed(w: QArray) -> QArray:
    """Packs `[*stack, columns, depth]` along its columns, with no search for scales."""
    level_set = LEVEL_SETS[_TRANSPOSED.grid]

    def of_matrix(first: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = take_columns(w, first + jnp.arange(w.columns, dtype=jnp.int32)).T
        scales = level_set.encode_scales(jnp.abs(rows).max(1, keepdims=True) / 127)
        levels = jnp.round(rows * reciprocal(level_set.decode_scales(scales))).clip(-128, 127)
        return to_words((levels + 128).astype(jnp.uint8), 8), scales

    firsts = w.pitch * jnp.arange(w.size // (w.columns * w.depth), dtype=jnp.int32)
    parts = (x.reshape(*w.stack, *x.shape[1:]) for x in jax.lax.map(of_matrix, firsts))
    arrays, shape = (
        dict(zip(("codes", "scales"), parts, strict=True)),
        (*w.stack, w.columns, w.depth),
    )
    return assemble(arrays, _TRANSPOSED, shape, (len(w.stack),), w.dtype)
