"""A stack of matrices that lie apart in mapped files, and are copied together only when read."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np


class JoinedArray:
    """Is `[len(parts), inputs, outputs]`. An entry joins some `[outputs, inputs]` matrices."""

    ndim = 3

    def __init__(self, parts: Sequence[Sequence[Any]]) -> None:
        outputs, inputs = parts[0][0].shape
        self._parts, self.dtype = parts, parts[0][0].dtype
        self.shape = len(parts), inputs, len(parts[0]) * outputs
        self.size = math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __getitem__(self, index: tuple[int]) -> np.ndarray:
        return np.concatenate(self._parts[index[0]]).T

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = np.concatenate([part for parts in self._parts for part in parts], dtype=dtype)
        return rows.reshape(len(self._parts), -1, self.shape[1]).swapaxes(1, 2)
