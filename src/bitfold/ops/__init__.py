"""Operations on packed arrays: each has a plain JAX definition, and a native kernel."""

from bitfold.ops.attention import attention
from bitfold.ops.lookup import lookup, take_columns
from bitfold.ops.matmul import kernel_for, matmul, ragged_matmul, span_matmul
from bitfold.ops.native import kernel_calls, kernels, threads
from bitfold.ops.spans import Span

__all__ = [
    "Span",
    "attention",
    "kernel_calls",
    "kernel_for",
    "kernels",
    "lookup",
    "matmul",
    "ragged_matmul",
    "span_matmul",
    "take_columns",
    "threads",
]
