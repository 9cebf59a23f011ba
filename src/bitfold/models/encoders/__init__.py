"""Models that turn texts or images into vectors or labels."""

from bitfold.models.encoders.encoder import Encoder, ImageEncoder, TextEncoder
from bitfold.models.encoders.tasks import classify, embed

__all__ = ["Encoder", "ImageEncoder", "TextEncoder", "classify", "embed"]
