"""Runs NumPy's linear algebra beside XLA without the two fighting over cores."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bitfold import ops

T = TypeVar("T")
_MOST_THREADS = 4  # Each holds a few copies of a Hessian.


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """BLAS's own threads spin between calls, and take the cores from everything else."""
    import scipy.linalg  # noqa: F401  # It brings a BLAS of its own, and is slow to import.
    import threadpoolctl

    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


def for_each(function: Callable[[str], T], paths: Iterable[str]) -> dict[str, T]:
    """Calls `function` on a few weights' paths at a time."""
    paths = list(paths)
    with ThreadPoolExecutor(min(ops.threads(), _MOST_THREADS)) as pool:
        return dict(zip(paths, pool.map(function, paths), strict=True))
