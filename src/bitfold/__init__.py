"""Quantize any JAX model to 2-8 bits, and run it faster."""

# ruff: noqa: F403, F405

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
    from bitfold._public import *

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
    "quantize_linen",
    "report",
    "rtn",
    "save",
    "shard",
    "sharding",
    "temporal_shift",
    "trainable",
    "vq",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "errors", "qat"})


if not TYPE_CHECKING:  # A type checker would accept any name.

    def __getattr__(name: str) -> Any:
        """Imports the library on first use, so that the command's help does not wait for JAX."""
        if name in (*__all__, "qat", "models", "nn", "testing"):
            # Threads wait for one module. Python fails if they import a package's parts at once.
            names = vars(importlib.import_module("bitfold._public"))
            if name in names:
                return globals().setdefault(name, names[name])
        is_public = name.isidentifier() and not name.startswith("_")
        if is_public and importlib.util.find_spec(f"bitfold.{name}"):
            return importlib.import_module(f"bitfold.{name}")
        raise AttributeError(f"module 'bitfold' has no attribute {name!r}")


class _Package(ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the package `bitfold.audit` would put it in place of the function.
        if not (name == "audit" and isinstance(value, ModuleType)):
            super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
