"""Model families: the protocol that each follows, their registry, and what they are built from."""

from bitfold.models.families.building_blocks import embed, layer_norm, linear, rms_norm
from bitfold.models.families.kv_cache import attend, empty_kv_cache
from bitfold.models.families.protocol import (
    DecoderFamily,
    EncoderDecoderFamily,
    Family,
    ImageEncoderFamily,
    Positions,
    Sublayer,
    TextEncoderFamily,
)
from bitfold.models.families.registry import register
from bitfold.models.families.rope import Rope
from bitfold.models.metadata.settings import Settings

__all__ = [
    "DecoderFamily",
    "EncoderDecoderFamily",
    "Family",
    "ImageEncoderFamily",
    "Positions",
    "Rope",
    "Settings",
    "Sublayer",
    "TextEncoderFamily",
    "attend",
    "embed",
    "empty_kv_cache",
    "layer_norm",
    "linear",
    "register",
    "rms_norm",
]
