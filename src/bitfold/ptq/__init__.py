"""Post-training quantization: calibration, better rounding, and a choice of formats."""

from bitfold.ptq.budget import Budget
from bitfold.ptq.gptq import gptq
from bitfold.ptq.methods import Method, awq, rtn
from bitfold.ptq.quantization import quantize

__all__ = ["Budget", "Method", "awq", "gptq", "quantize", "rtn"]
