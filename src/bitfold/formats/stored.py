"""A QArray as files hold it: plain arrays, column after column, and a description."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError, UsageError
from bitfold.formats.arrays import array_specs
from bitfold.formats.format import Format, lowest_codes
from bitfold.formats.layout import deinterleave
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.packing import matrix_sizes
from bitfold.formats.qarray import QArray, arrays_of, assemble
from bitfold.meshes import to_host


def check_dtypes(w: QArray, name: str = "A packed weight") -> None:
    """Refuses a weight whose parts were cast, as by `jax.tree.map` over a model's float leaves."""
    for part, leaf in arrays_of(w).items():
        dtype = np.dtype(array_specs(w.format)[part].dtype)
        if leaf.dtype != dtype and jnp.issubdtype(leaf.dtype, jnp.floating):
            raise UsageError(
                f"{name} has {part} that were cast from {dtype} to {leaf.dtype}. Cast the model "
                "before quantizing it, or give jax.tree.map an is_leaf that passes over QArrays."
            )


def to_stored(w: QArray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the leaves by name, and a description in JSON."""
    check_dtypes(w)
    arrays = {name: to_host(array) for name, array in arrays_of(w).items()}
    for name in arrays_of(w, per_column=True):
        arrays[name] = np.ascontiguousarray(deinterleave(arrays[name], w.columns))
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
        raise InputError(f"The description of a packed array is damaged: {error}") from error
    if not (
        all(type(n) is int for n in shape + axes)
        and min(shape, default=0) > 0
        and axes
        and axes == tuple(axis for axis in range(len(shape)) if axis in axes)
        and jnp.issubdtype(dtype, jnp.floating)
    ):
        raise InputError(f"No packed array has shape {shape}, axes {axes} and dtype {dtype}.")

    stack, columns, depth = matrix_sizes(shape, axes)
    specs = array_specs(format, depth)
    expected = {
        name: ((*stack, columns if spec.per_column else 1, spec.length), np.dtype(spec.dtype).name)
        for name, spec in specs.items()
    }
    found = {name: (array.shape, array.dtype.name) for name, array in arrays.items()}
    if found != expected:
        raise InputError(f"A {format} array of shape {shape} needs {expected}, but has {found}.")
    decoded = {**arrays, "scales": arrays["scales"].view(LEVEL_SETS[format.grid].scale_type)}
    floats = (array for array in decoded.values() if jnp.issubdtype(array.dtype, jnp.floating))
    if not all(np.isfinite(array).all() for array in floats):
        raise InputError("The scales of a packed array are not finite.")
    if format.fixed_bits:
        step, lowest = np.moveaxis(arrays["input_grid"], -1, 0)
        if (step <= 0).any() or not np.isin(lowest, lowest_codes(format.fixed_bits)).all():
            raise InputError(f"No {format.activations} activations have the stored steps.")
    return assemble(dict(arrays), format, shape, axes, dtype)


def to_codes(w: QArray) -> tuple[Any, Any, Any]:
    """As `QArray.unpack`, in NumPy arrays."""
    return jax.device_get(_unpack(w))


_unpack = jax.jit(QArray.unpack)
