"""Flax NNX layers, thin over bitfold's functions."""

from bitfold.nn.quantized import QuantConv, QuantDense, calibrate, deploy, prune

__all__ = ["QuantConv", "QuantDense", "calibrate", "deploy", "prune"]
