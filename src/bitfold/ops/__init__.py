"""Operations: each has a plain JAX definition, and the busiest have a native kernel."""

from bitfold.ops.attention import attention
from bitfold.ops.backends.cpu import threads
from bitfold.ops.backends.native import kernel_calls
from bitfold.ops.backends.table import kernel_for, kernels
from bitfold.ops.lookup import lookup, take_columns
from bitfold.ops.masks import bernoulli
from bitfold.ops.matmul import matmul, ragged_matmul, span_matmul
from bitfold.ops.shift import temporal_shift
from bitfold.ops.spans import Span
from bitfold.ops.vocabulary_loss import cross_entropy

__all__ = [
    "Span",
    "attention",
    "bernoulli",
    "cross_entropy",
    "kernel_calls",
    "kernel_for",
    "kernels",
    "lookup",
    "matmul",
    "ragged_matmul",
    "span_matmul",
    "take_columns",
    "temporal_shift",
    "threads",
]
