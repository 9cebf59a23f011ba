"""The public names that every program gets. The package imports them on first use."""

# ruff: noqa: F401

import bitfold.layers
import bitfold.vq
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
from bitfold.ptq.quantization import quantize, quantize_linen
from bitfold.qat import trainable
from bitfold.sharding import shard
from bitfold.transform.interception import intercept
from bitfold.transform.reports import Report, Weight
from bitfold.transform.wrappers.quantized import Quantized, dequantize, report
from bitfold.transform.wrappers.student import Student
