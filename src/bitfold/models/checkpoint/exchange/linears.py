"""Turns the tensors of a quantized linear layer, as PyTorch's tools store one, into a QArray."""

import collections
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats import Format, QArray, pack
from bitfold.formats.layout import ceil_div
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.stored import from_codes
from bitfold.models.checkpoint.exchange.imported import Imported
from bitfold.models.families.building_blocks import Params

SECTION = "quantization_config"
SCALE_TYPES = jnp.float16, jnp.bfloat16, jnp.float32


class LinearParts(NamedTuple):
    format: Format
    codes: np.ndarray  # uint8 [outputs, inputs]
    scales: np.ndarray  # [outputs, groups]
    zeros: np.ndarray | None = None  # uint8, shaped as the scales.
    groups: np.ndarray | None = None  # The group of each input.
    others: Mapping[str, np.ndarray] = {}  # Any further arrays of the format.
    change: str | None = None  # How it may differ from what the checkpoint means.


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
    format, codes, scales, zeros, groups, others, change = parts
    level_set, in_features = LEVEL_SETS[format.grid], codes.shape[1]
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
        levels = level_set.levels[codes] if zeros is None else codes - zeros[:, groups].astype("f4")
        return pack((levels * scales[:, groups].astype(np.float32)).T, "int8")
    if scales.dtype != level_set.scale_dtype:
        with np.errstate(over="ignore"):
            given, scales = scales.astype(np.float32), scales.astype(np.float16)
        if not np.array_equal(given, scales):
            imported.note("with scales rounded to float16")
    format = dataclasses.replace(format, zero_point=zeros is not None)
    return from_codes(format, codes, scales=scales, zeros=zeros, **others)
