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
        self._rows, self._waiting = np.empty((_ROWS_AT_ONCE, channels), np.float32), 0

    def add(self, x: np.ndarray, weights: np.ndarray, first: int = 0) -> None:
        """Adds rows of the channels from `first` on."""
        roots, stop = np.sqrt(weights)[:, None], first + x.shape[1]
        while len(x):
            room = self._rows[self._waiting : self._waiting + len(x)]
            room[:, :first] = room[:, stop:] = 0
            np.multiply(x[: len(room)], roots[: len(room)], out=room[:, first:stop])
            x, roots, self._waiting = x[len(room) :], roots[len(room) :], self._waiting + len(room)
            if self._waiting == _ROWS_AT_ONCE:
                self._add_waiting(is_last=False)

    def total(self) -> np.ndarray:
        self._add_waiting(is_last=True)
        return self._sums

    def _add_waiting(self, is_last: bool) -> None:
        _ADD_OUTER_PRODUCTS(current(), self._sums, self._rows[: self._waiting], is_last)
        self._waiting = 0
