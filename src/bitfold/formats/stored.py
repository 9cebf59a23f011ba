"""A QArray as files hold it: plain arrays, column after column, and a description."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.format import Format, lowest_codes
from bitfold.formats.layout import deinterleave, to_words
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.packing import column_parts, matrix_parts, matrix_sizes
from bitfold.formats.qarray import Parts, QArray, assemble
from bitfold.meshes import to_host


def check_dtypes(w: QArray, name: str = "A packed weight") -> None:
    """Refuses a weight whose parts were cast, as by `jax.tree.map` over a model's float leaves."""
    for part, (_, dtype) in (column_parts(w.format, 1) | matrix_parts(w.format, 1)).items():
        leaf = getattr(w, part)
        if leaf is not None and leaf.dtype != dtype and jnp.issubdtype(leaf.dtype, jnp.floating):
            raise TypeError(
                f"{name} has {part} that were cast from {dtype} to {leaf.dtype}. Cast the model "
                "before quantizing it, or give jax.tree.map an is_leaf that passes over QArrays."
            )


def to_stored(w: QArray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the leaves by name, and a description in JSON."""
    check_dtypes(w)
    arrays = {
        name: np.ascontiguousarray(deinterleave(to_host(getattr(w, name)), w.columns))
        for name in column_parts(w.format, w.depth)
    }
    arrays |= {name: to_host(getattr(w, name)) for name in matrix_parts(w.format, w.depth)}
    description = {
        "format": dataclasses.asdict(w.format),
        "shape": list(w.shape),
        "axes": list(w.axes),
        "dtype": w.dtype.name,
    }
    return arrays, description


def from_stored(arrays: Mapping[str, np.ndarray], description: Mapping[str, Any]) -> QArray:
    """Undoes `to_stored`, and raises a ValueError if the arrays do not fit their description."""
    try:
        format = Format(**description["format"])
        shape, axes = tuple(description["shape"]), tuple(description["axes"])
        dtype = jnp.dtype(description["dtype"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"The description of a packed array is damaged: {error}") from error
    if not (
        all(type(n) is int for n in shape + axes)
        and min(shape, default=0) > 0
        and axes
        and axes == tuple(axis for axis in range(len(shape)) if axis in axes)
        and jnp.issubdtype(dtype, jnp.floating)
    ):
        raise ValueError(f"No packed array has shape {shape}, axes {axes} and dtype {dtype}.")

    stack, columns, depth = matrix_sizes(shape, axes)
    expected = {
        name: ((*stack, count, n), part_dtype.name)
        for count, describe in ((columns, column_parts), (1, matrix_parts))
        for name, (n, part_dtype) in describe(format, depth).items()
    }
    found = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
    if found != expected:
        raise ValueError(f"A {format} array of shape {shape} needs {expected}, but has {found}.")
    scales = [arrays["scales"].view(LEVEL_SETS[format.grid].scale_type)]
    scales += [arrays[name] for name in matrix_parts(format, depth)]
    if not all(np.isfinite(each).all() for each in scales):
        raise ValueError("The scales of a packed array are not finite.")
    if format.fixed_bits:
        step, lowest = np.moveaxis(arrays["input_grid"], -1, 0)
        if (step <= 0).any() or not np.isin(lowest, lowest_codes(format.fixed_bits)).all():
            raise ValueError(f"No {format.activations} activations have the stored steps.")
    parts = arrays["codes"], arrays["scales"], arrays.get("zeros")
    shared = {name: arrays.get(name) for name in ("matrix_scale", "input_grid")}
    return assemble(parts, arrays.get("gains"), format, shape, axes, dtype, **shared)


def to_codes(w: QArray) -> Parts:
    """As `QArray.unpack`, in NumPy arrays."""
    return jax.device_get(_unpack(w))


def from_codes(
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None,
    format: Format,
    matrix_scale: np.ndarray | None = None,
) -> QArray:
    """Returns the `[depth, columns]` matrix of which `to_codes` would give these parts."""
    arrays = {
        "codes": np.asarray(_to_words(codes, format.bits)),
        "scales": scales,
        "zeros": zeros,
        "matrix_scale": None if matrix_scale is None else matrix_scale.reshape(1, 1),
    }
    description = {"shape": codes.shape[::-1], "axes": (0,), "dtype": "float32"}
    given = {name: array for name, array in arrays.items() if array is not None}
    return from_stored(given, description | {"format": dataclasses.asdict(format)})


_unpack = jax.jit(QArray.unpack)
_to_words = jax.jit(to_words, static_argnums=1)
