"""Quantize any JAX model to 2-8 bits, and run it faster."""

import importlib
from types import ModuleType

from bitfold import layers, sharding, vq
from bitfold.audit import Audit, audit
from bitfold.diagnosis import Cause, Comparison, compare
from bitfold.formats import Format, QArray, pack
from bitfold.io import export_savedmodel, export_stablehlo, load, save
from bitfold.ops import bernoulli, cross_entropy, temporal_shift
from bitfold.ops.attention import attention
from bitfold.ops.lookup import lookup
from bitfold.ops.matmul import matmul
from bitfold.ptq import Budget, Method, awq, quantize, rtn
from bitfold.ptq.gptq import gptq
from bitfold.qat import trainable
from bitfold.sharding import shard
from bitfold.transform import Quantized, Report, Student, Weight, dequantize, intercept, report

__version__ = "0.1.0"

__all__ = [
    "Audit",
    "Budget",
    "Cause",
    "Comparison",
    "Format",
    "Method",
    "QArray",
    "Quantized",
    "Report",
    "Student",
    "Weight",
    "attention",
    "audit",
    "awq",
    "bernoulli",
    "compare",
    "cross_entropy",
    "dequantize",
    "export_savedmodel",
    "export_stablehlo",
    "gptq",
    "intercept",
    "layers",
    "load",
    "lookup",
    "matmul",
    "pack",
    "quantize",
    "report",
    "rtn",
    "save",
    "shard",
    "sharding",
    "temporal_shift",
    "trainable",
    "vq",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("models", "nn", "testing"):  # On first use, because they bring in other packages.
        return importlib.import_module(f"bitfold.{name}")
    raise AttributeError(f"module 'bitfold' has no attribute {name!r}")
