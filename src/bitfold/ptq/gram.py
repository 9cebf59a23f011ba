"""Sums of outer products, on the host."""

import numpy as np

from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import Op, cpu_kernel, current

_ROWS_AT_ONCE = 512  # Adding fewer would take longer to read and write the sums than to multiply.


def _add_outer_products(sums: np.ndarray, x: np.ndarray, is_last: bool) -> None:
    """Adds `x.T @ x` in place. Before the last call, a kernel leaves out the lower triangle."""
    sums += x.T @ x


_ADD_OUTER_PRODUCTS = Op(
    cpu_kernel(cpu.add_outer_products, cpu.outer_products_obstacle), reference=_add_outer_products
)


class Gram:
    """The weighted sum of each row's outer product with itself, for rows that come few by few."""

    def __init__(self, channels: int) -> None:
        self._sums = np.zeros((channels, channels), np.float32)
        self._waiting = [self._sums[:0]]

    def add(self, x: np.ndarray, weights: np.ndarray, first: int = 0) -> None:
        """Adds rows of the channels from `first` on. It keeps no reference to `x`."""
        x = x * np.sqrt(weights)[:, None]
        rest = len(self._sums) - first - x.shape[1]
        self._waiting.append(np.pad(x, [(0, 0), (first, rest)]) if first or rest else x)
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._add_waiting(is_last=False)

    def total(self) -> np.ndarray:
        self._add_waiting(is_last=True)
        return self._sums

    def _add_waiting(self, is_last: bool) -> None:
        x, self._waiting = np.concatenate(self._waiting), [self._sums[:0]]
        _ADD_OUTER_PRODUCTS(current(), self._sums, x, is_last)
