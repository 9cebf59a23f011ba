"""Turns the tensors of a quantized linear layer, as PyTorch's tools store one, into a QArray."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.arrays import Arrays
from bitfold.formats.format import Format
from bitfold.formats.layout import ceil_div
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray
from bitfold.formats.strips import int8_strip, join_strips, strip_slices
from bitfold.models.checkpoint.exchange.imported import Imported
from bitfold.models.families.building_blocks import Params

SECTION = "quantization_config"
SCALE_TYPES = jnp.float16, jnp.bfloat16, jnp.float32


class LinearParts(NamedTuple):
    format: Format
    in_features: int
    codes: Callable[[slice], np.ndarray]  # Unpacks some outputs, as uint8 [outputs, inputs].
    scales: np.ndarray  # [outputs, groups]
    zeros: np.ndarray | None = None  # uint8, shaped as the scales.
    groups: np.ndarray | None = None  # The group of each input.
    matrix_scale: np.ndarray | None = None
    change: str | None = None  # How it is rounded differently from the checkpoint.


class LinearTensors(dict[str, Any]):
    """The tensors of one module that have not been taken yet, by the last part of their names."""

    def shape(self, part: str) -> tuple[int, int]:
        shape: Any = getattr(self.get(part), "shape", ())
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"Its {part} is missing, or is no matrix. Restore the file.")
        return shape

    def take(self, part: str, shape: tuple[int, ...], *dtypes: Any) -> np.ndarray:
        found = self.pop(part, None)
        if not isinstance(found, np.ndarray) or found.shape != shape or found.dtype not in dtypes:
            raise InputError(
                f"The {SECTION} calls for a {part} of {np.dtype(dtypes[0])}{list(shape)}. "
                "Check that the two belong together."
            )
        return found

    def take_groups(self, part: str, in_features: int) -> np.ndarray | None:
        return self.take(part, (in_features,), np.int32, np.int64) if part in self else None


class LinearLayout(NamedTuple):
    """A layer is quantized if it has the tensor `marker`."""

    marker: str
    read: Callable[[LinearTensors], LinearParts]

    def convert(self, tensors: Params, imported: Imported) -> Params:
        """Returns the tensors, with an `[inputs, outputs]` QArray for each quantized layer's."""
        layers: dict[str, LinearTensors] = collections.defaultdict(LinearTensors)
        for name, tensor in tensors.items():
            module, dot, part = name.rpartition(".")
            layers[module + dot][part] = tensor
        for module, layer in layers.items():
            if self.marker in layer:
                with imported.reading(f"{module}weight"):
                    layer["weight"] = _assemble(self.read(layer), imported)
        return {module + part: w for module, layer in layers.items() for part, w in layer.items()}


def group_count(format: Format, in_features: int) -> int:
    return ceil_div(in_features, format.group or in_features)


def _assemble(parts: LinearParts, imported: Imported) -> QArray:
    format, in_features, codes, scales, zeros, groups, matrix_scale, change = parts
    level_set, shape = LEVEL_SETS[format.grid], (in_features, len(scales))
    strips = strip_slices(len(scales), in_features)
    if change:
        imported.note(change)
    if zeros is not None and (zeros == 2 ** (format.bits - 1)).all():
        zeros = None
    if groups is not None and not np.array_equal(
        groups, np.arange(in_features) // (format.group or in_features)
    ):
        if not 0 <= groups.min() <= groups.max() < scales.shape[1]:
            raise InputError("Its g_idx names groups that it lacks. Restore the file.")
        imported.note("converted to int8, since act-order has scattered their groups")

        def as_int8(part: slice) -> Arrays:
            own = codes(part)
            levels = (
                level_set.levels[own] if zeros is None else own - zeros[part, groups].astype("f4")
            )
            values = levels * scales[part, groups].astype(np.float32)
            return int8_strip(values.T)

        return join_strips(Format.parse("int8"), shape, map(as_int8, strips))
    if scales.dtype != level_set.scale_dtype:
        scales = _as_float16(scales, imported)
    arrays = (
        {
            "codes": codes(part),
            "scales": scales[part],
            "zeros": None if zeros is None else zeros[part],
        }
        for part in strips
    )
    format = dataclasses.replace(format, zero_point=zeros is not None)
    return join_strips(format, shape, arrays, matrix_scale)


def _as_float16(scales: np.ndarray, imported: Imported) -> np.ndarray:
    with np.errstate(all="ignore"):  # Scales that are not finite are refused later.
        given, rounded = scales.astype(np.float32), scales.astype(np.float16)
        error = abs(given - rounded).max()
    if np.isfinite(error) and error > abs(given).max() / 100:
        raise InputError("Its scales are too small for float16. Quantize the float model instead.")
    if error:
        imported.note("with scales rounded to float16")
    return rounded
