"""Reads stacks of experts in MXFP4, as gpt-oss is published. All else in such a folder is float."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats import BLOCK, Format, QArray
from bitfold.formats.layout import to_words
from bitfold.formats.stored import from_stored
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
    # One expert at a time, since a code takes a whole byte on the way.
    arrays = {"codes": np.stack([np.asarray(_repacked(own)) for own in blocks]), "scales": scales}
    layout = {"shape": (experts, count * BLOCK, outputs), "axes": (1,), "dtype": "float32"}
    return from_stored(arrays, layout | {"format": dataclasses.asdict(_FORMAT)})


@jax.jit
def _repacked(blocks: jax.Array) -> jax.Array:
    codes = jnp.stack([blocks & 15, blocks >> 4], axis=-1)
    return to_words(codes.reshape(len(blocks), -1), _FORMAT.bits)
