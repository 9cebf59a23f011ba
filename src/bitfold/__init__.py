"""Quantize any JAX model to 2-8 bits, and run it faster."""

import importlib
from types import ModuleType

from bitfold import layers, sharding, vq
from bitfold.audit import Audit, audit
from bitfold.diagnosis.causes import Cause
from bitfold.diagnosis.comparison import Comparison, compare
from bitfold.formats.format import Format
from bitfold.formats.packing import pack
from bitfold.formats.qarray import QArray
from bitfold.io.model_files import load, save
from bitfold.io.program_export import export_savedmodel, export_stablehlo
from bitfold.ops.attention import attention
from bitfold.ops.lookup import lookup
from bitfold.ops.masks import bernoulli
from bitfold.ops.matmul import matmul
from bitfold.ops.shift import temporal_shift
from bitfold.ops.vocabulary_loss import cross_entropy
from bitfold.ptq.budget import Budget
from bitfold.ptq.gptq import gptq
from bitfold.ptq.methods import Method, awq, rtn
from bitfold.ptq.quantization import quantize
from bitfold.qat import trainable
from bitfold.sharding import shard
from bitfold.transform.interception import intercept
from bitfold.transform.reports import Report, Weight
from bitfold.transform.wrappers.quantized import Quantized, dequantize, report
from bitfold.transform.wrappers.student import Student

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
