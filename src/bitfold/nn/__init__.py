"""Flax NNX layers, thin over bitfold's functions."""

from bitfold.nn.blocks import OverFrames, Projection, SelfAttention
from bitfold.nn.codebooks import GumbelVQ, KMeansVQ, MovingAverageVQ, RandomProjectionVQ, ResidualVQ
from bitfold.nn.embeddings import Embedding, TiedSoftmax
from bitfold.nn.quant_layers import QuantConv, QuantDense, calibrate, deploy, prune

__all__ = [
    "Embedding",
    "GumbelVQ",
    "KMeansVQ",
    "MovingAverageVQ",
    "OverFrames",
    "Projection",
    "QuantConv",
    "QuantDense",
    "RandomProjectionVQ",
    "ResidualVQ",
    "SelfAttention",
    "TiedSoftmax",
    "calibrate",
    "deploy",
    "prune",
]
