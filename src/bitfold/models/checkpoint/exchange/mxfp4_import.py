"""Reads stacks of experts in MXFP4, as gpt-oss is published. All else in such a folder is float."""

from typing import Any, Self

import numpy as np

from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK
from bitfold.formats.qarray import QArray
from bitfold.formats.strips import join_strips, strip_slices
from bitfold.models.checkpoint.exchange.imported import Imported
from bitfold.models.checkpoint.exchange.linears import LinearTensors
from bitfold.models.families.building_blocks import Params
from bitfold.models.metadata.settings import Settings

_FORMAT = Format("mxfp4", BLOCK)


class Mxfp4Experts:
    """A stack is `<name>_blocks`, two codes a byte with the low half first, and `<name>_scales`."""

    @classmethod
    def parse(cls, settings: Settings) -> Self:
        settings.refuse_unknown("dequantize modules_to_not_convert")  # The tensors tell.
        return cls()

    def convert(self, tensors: Params, imported: Imported) -> Params:
        """Returns the tensors, with an `[experts, inputs, outputs]` QArray for each such pair."""
        result = LinearTensors(tensors)
        for name in (key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")):
            with imported.reading(name):
                result[name] = _take_stack(result, name)
        return dict(result)


def _take_stack(tensors: LinearTensors, name: str) -> QArray:
    shape: Any = getattr(tensors[f"{name}_blocks"], "shape", ())
    if len(shape) != 4 or 0 in shape:
        raise InputError("Its blocks are no stack of matrices. Restore the file.")
    experts, outputs, count, _ = shape
    blocks = tensors.take(f"{name}_blocks", (*shape[:3], BLOCK // 2), np.uint8)
    scales = tensors.take(f"{name}_scales", shape[:3], np.uint8)
    depth = count * BLOCK
    strips = (
        {"codes": _nibbles(blocks[expert, part]), "scales": scales[expert, part]}
        for expert in range(experts)
        for part in strip_slices(outputs, depth)
    )
    return join_strips(_FORMAT, (experts, depth, outputs), strips)


def _nibbles(blocks: np.ndarray) -> np.ndarray:
    return np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(len(blocks), -1)
