"""Writes the settings of a matmul and the steps around it, for kernels/plan.h to read."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bitfold.formats.qarray import QArray
from bitfold.ops.backends import native
from bitfold.ops.epilogue import ACTIVATION_FUNCTIONS, Epilogue
from bitfold.ops.norms import Norm
from bitfold.ops.spans import Span
from bitfold.ops.windows import Windows


class Plan:
    """A call's settings and operands, in the order in which its handler reads them."""

    def __init__(self, *fields: int) -> None:
        self.fields, self.operands = list(fields), list[Any]()

    @property
    def attribute(self) -> np.ndarray:
        return np.array(self.fields, np.int32)

    def add_floats(self, *values: float) -> None:
        self.fields += np.array(values, np.float32).view(np.int32).tolist()

    def add_optional(self, array: jax.Array | None) -> None:
        self.fields.append(array is not None)
        self.operands.append(array)

    def add_windows(self, windows: Windows, sizes: Sequence[int]) -> None:
        self.fields.append(len(windows))
        for size, window in zip(sizes, windows, strict=True):
            self.fields += size, *window

    def add_norm(self, norm: Norm) -> None:
        self.fields += norm.centers, norm.by_moments, norm.overflow_is_nan
        self.add_floats(norm.epsilon, norm.scale_offset)
        self.add_optional(norm.scale)
        self.add_optional(norm.bias)

    def add_optional_norm(self, norm: Norm | None) -> None:
        self.fields.append(norm is not None)
        if norm:
            self.add_norm(norm)

    def add_span(self, span: Span) -> None:
        self.add_weight(span.weight)
        self.add_optional(None if span.starts_at_zero else span.first)

    def add_weight(self, w: QArray) -> None:
        described = native.describe([w])
        self.fields += described["formats"].tolist()
        self.add_floats(*described["tables"])
        self.operands.append(w)

    def add_epilogue(self, epilogue: Epilogue, shape: tuple[int, ...]) -> None:
        residual = None if epilogue.residual is None else epilogue.residual.reshape(shape)
        arrays = epilogue.scale, epilogue.bias, residual, *sum(epilogue.earlier, ())
        kind, a, b = epilogue.activation
        present = sum(1 << bit for bit, array in enumerate(arrays) if array is not None)
        self.fields += present, list(ACTIVATION_FUNCTIONS).index(kind), epilogue.start
        self.add_floats(a, b)
        self.operands += arrays
