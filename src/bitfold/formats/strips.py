"""Takes large weights apart and builds them up a strip of columns at a time.

On its way to or from another tool's layout, a weight takes a byte or more for each code, several
times over. In strips, that memory is a few megabytes, whatever the weight's size.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.arrays import Arrays, array_specs
from bitfold.formats.format import Format
from bitfold.formats.layout import TILE, ceil_div, interleave, to_words
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.memory import empty
from bitfold.formats.packing import pack
from bitfold.formats.qarray import QArray, arrays_of, assemble
from bitfold.formats.stored import to_codes

_MAX_WEIGHTS = 2**21  # In one strip.

_to_words = jax.jit(to_words, static_argnums=1)


def strip_slices(columns: int, depth: int) -> list[slice]:
    """Cuts a matrix's columns into strips of whole tiles."""
    step = TILE * max(1, _MAX_WEIGHTS // (TILE * depth))
    return [slice(start, start + step) for start in range(0, columns, step)]


def split_strips(w: Any, columns: np.ndarray | None = None) -> Iterator[Any]:
    """Yields the strips `[depth, n]` of each matrix of `[*stack, depth, columns]`, in turn.

    `w` is float, or packed along its depth. `columns` says which to take, and in what order.
    """
    if isinstance(w, QArray) and w.axes != (w.ndim - 2,):
        raise InputError(f"A matrix must be packed along its inputs, unlike {w}.")
    columns = np.arange(w.shape[-1]) if columns is None else columns
    strips = [columns[part] for part in strip_slices(len(columns), w.shape[-2])]
    for index in np.ndindex(w.shape[:-2]):
        if not isinstance(w, QArray):
            matrix = np.asarray(w[index] if index else w)
            yield from (matrix[:, strip] for strip in strips)
            continue
        arrays = {name: np.asarray(x)[index] for name, x in arrays_of(w).items()}
        tiled = arrays_of(w, per_column=True)
        for strip in strips:
            taken = {name: arrays[name][strip // TILE, :, strip % TILE] for name in tiled}
            yield assemble(arrays | taken, w.format, (w.depth, len(strip)), (0,), w.dtype)


def join_strips(
    format: Format,
    shape: tuple[int, ...],
    strips: Iterable[Arrays],
    matrix_scale: np.ndarray | None = None,
) -> QArray:
    """Builds `[*stack, depth, columns]` from each matrix's strips, as `strip_slices` cuts them.

    A strip has uint8 `codes` `[n, depth]`, and `scales` and any `zeros` `[n, groups]`.
    """
    *stack, depth, columns = shape
    tiles = {
        name: empty((*stack, ceil_div(columns, TILE), spec.length, TILE), spec.dtype)
        for name, spec in array_specs(format, depth).items()
        if spec.per_column
    }
    start = 0
    for strip in strips:
        scales = strip["scales"].view(LEVEL_SETS[format.grid].scale_type)
        floats = (x for x in (scales, strip.get("zeros"), matrix_scale) if x is not None)
        if not all(np.isfinite(x).all() for x in floats):
            raise InputError("Its scales are not finite. Restore the file.")
        arrays = strip | {"codes": np.asarray(_to_words(strip["codes"], format.bits))}
        end = start + ceil_div(len(scales), TILE)
        for name, whole in tiles.items():
            whole.reshape(-1, *whole.shape[-2:])[start:end] = interleave(arrays[name])
        start = end
    leaves = jax.device_put({"zeros": None, "gains": None, "matrix_scale": matrix_scale} | tiles)
    return QArray(**leaves, format=format, dtype=np.dtype("f4"), _dims=shape[-2:], _axes=(0,))


def int8_strip(values: Any) -> Arrays:
    """Rounds floats `[depth, n]` to a strip of int8."""
    codes, scales, _ = to_codes(pack(values, "int8"))
    return {"codes": codes, "scales": scales}
