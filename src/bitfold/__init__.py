"""Quantize any JAX model to 2-8 bits, and run it faster."""

import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bitfold import errors as errors
    from bitfold import layers, sharding, vq
    from bitfold import models as models
    from bitfold import nn as nn
    from bitfold import qat as qat
    from bitfold import testing as testing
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

# Each name is imported on first use, so that the command's help does not wait for JAX.
_MODULES = {
    "audit": ["Audit", "audit"],
    "diagnosis.causes": ["Cause"],
    "diagnosis.comparison": ["Comparison", "compare"],
    "formats.format": ["Format"],
    "formats.packing": ["pack"],
    "formats.qarray": ["QArray"],
    "io.model_files": ["load", "save"],
    "io.program_export": ["export_savedmodel", "export_stablehlo"],
    "ops.attention": ["attention"],
    "ops.lookup": ["lookup"],
    "ops.masks": ["bernoulli"],
    "ops.matmul": ["matmul"],
    "ops.shift": ["temporal_shift"],
    "ops.vocabulary_loss": ["cross_entropy"],
    "ptq.budget": ["Budget"],
    "ptq.gptq": ["gptq"],
    "ptq.methods": ["Method", "awq", "rtn"],
    "ptq.quantization": ["quantize"],
    "qat": ["trainable"],
    "sharding": ["shard"],
    "transform.interception": ["intercept"],
    "transform.reports": ["Report", "Weight"],
    "transform.wrappers.quantized": ["Quantized", "dequantize", "report"],
    "transform.wrappers.student": ["Student"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "errors", "qat"})


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"bitfold.{_HOMES[name]}"), name)
            return globals()[name]
        is_public = name.isidentifier() and not name.startswith("_")
        if is_public and importlib.util.find_spec(f"bitfold.{name}"):
            return importlib.import_module(f"bitfold.{name}")
        raise AttributeError(f"module 'bitfold' has no attribute {name!r}")


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `bitfold.audit` would put it in place of the function.
        if not (name in _HOMES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
