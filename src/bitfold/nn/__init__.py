"""Flax NNX layers, thin over bitfold's functions."""

from bitfold.nn.codebooks import GumbelVQ, KMeansVQ, MovingAverageVQ, RandomProjectionVQ, ResidualVQ
from bitfold.nn.quantized import QuantConv, QuantDense, calibrate, deploy, prune

__all__ = [
    "GumbelVQ",
    "KMeansVQ",
    "MovingAverageVQ",
    "QuantConv",
    "QuantDense",
    "RandomProjectionVQ",
    "ResidualVQ",
    "calibrate",
    "deploy",
    "prune",
]
