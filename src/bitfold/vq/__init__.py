"""Vector quantizers, on one fused search for the nearest code. `bitfold.nn` has them as layers."""

from bitfold.ops.nearest import nearest
from bitfold.vq.averages import MovingAverages
from bitfold.vq.clustering import kmeans
from bitfold.vq.codes import decode
from bitfold.vq.results import Result, Usage
from bitfold.vq.scalar import FSQ, LFQ
from bitfold.vq.vector import gumbel, quantize, random_projection, residual

__all__ = [
    "FSQ",
    "LFQ",
    "MovingAverages",
    "Result",
    "Usage",
    "decode",
    "gumbel",
    "kmeans",
    "nearest",
    "quantize",
    "random_projection",
    "residual",
]
