"""Embeddings, tied logits and bf16 blocks, as functions of their weights."""

from bitfold.layers.embedding import embed
from bitfold.layers.multihead import self_attention
from bitfold.layers.projection import project
from bitfold.layers.softmax import Head, Loss
from bitfold.layers.video import over_frames

__all__ = ["Head", "Loss", "embed", "over_frames", "project", "self_attention"]
