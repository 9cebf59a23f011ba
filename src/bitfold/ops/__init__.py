"""Operations: each has a plain JAX definition, and the busiest have a native kernel."""

from bitfold.ops.attention import attention
from bitfold.ops.lookup import lookup, take_columns
from bitfold.ops.losses import cross_entropy
from bitfold.ops.masks import bernoulli
from bitfold.ops.matmul import kernel_for, matmul, ragged_matmul, span_matmul
from bitfold.ops.native import kernel_calls, kernels, threads
from bitfold.ops.shift import temporal_shift
from bitfold.ops.spans import Span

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
