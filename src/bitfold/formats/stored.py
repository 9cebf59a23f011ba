"""A QArray as files hold it: plain arrays, column after column, and a description."""

import dataclasses
import itertools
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
from bitfold.formats.tiers import Tiered, tiers_of
from bitfold.meshes import to_host


def check_dtypes(w: QArray, name: str = "A packed weight") -> None:
    """Refuses a weight whose parts were cast, as by `jax.tree.map` over a model's float leaves."""
    for tier, part, leaf in ((t, *each) for t in tiers_of(w) for each in arrays_of(t).items()):
        dtype = np.dtype(array_specs(tier.format)[part].dtype)
        if leaf.dtype != dtype and jnp.issubdtype(leaf.dtype, jnp.floating):
            raise UsageError(
                f"{name} has {part} that were cast from {dtype} to {leaf.dtype}. Cast the model "
                "before quantizing it, or give jax.tree.map an is_leaf that passes over QArrays."
            )


def to_stored(w: QArray) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Returns the leaves by name, and a description in JSON."""
    if isinstance(w, Tiered):
        stored, descriptions = zip(*map(to_stored, w.tiers), strict=True)
        named = {f"{i}.{name}": x for i, own in enumerate(stored) for name, x in own.items()}
        return named | {"means": to_host(w.means).astype("f4")}, {"tiers": descriptions}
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
    if "tiers" in description:
        return _tiered_from_stored(arrays, description["tiers"])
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


def _tiered_from_stored(arrays: Mapping[str, np.ndarray], descriptions: Any) -> Tiered:
    def tier(index: int, description: Mapping[str, Any]) -> QArray:
        prefix = f"{index}."
        own = {
            name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)
        }
        return from_stored(own, description)

    tiers, means = [*itertools.starmap(tier, enumerate(descriptions))], arrays["means"]
    kinds = {(type(w), w.ndim, w.axes, w.depth, w.dtype, w.format.activations) for w in tiers}
    if len(kinds) != 1 or (first := tiers[0]).ndim != 2 or first.axes not in ((0,), (1,)):
        raise InputError("The tiers of a packed array are not parts of one matrix.")
    shape = len(tiers), first.depth
    if means.shape != shape or means.dtype != np.float32 or not np.isfinite(means).all():
        raise InputError(f"The means of a packed array's tiers are not finite float32 {shape}.")
    return Tiered(tiers, jnp.asarray(means))


def to_codes(w: QArray) -> tuple[Any, Any, Any]:
    """As `QArray.unpack`, in NumPy arrays."""
    return jax.device_get(_unpack(w))


_unpack = jax.jit(QArray.unpack)
