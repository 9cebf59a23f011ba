"""Packed arrays: their formats, their layout in memory and in files, and rounding into them."""

from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK, TILE
from bitfold.formats.packing import pack, packed_bytes
from bitfold.formats.qarray import QArray
from bitfold.formats.stored import from_stored, to_stored

__all__ = [
    "BLOCK",
    "TILE",
    "Format",
    "QArray",
    "from_stored",
    "pack",
    "packed_bytes",
    "to_stored",
]
