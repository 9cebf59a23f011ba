"""Runs NumPy's linear algebra beside XLA without the two fighting over cores."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

from bitfold.ops.backends.cpu import threads
from bitfold.ptq.progress import StepCounter

K = TypeVar("K")
T = TypeVar("T")
_MAX_THREADS = 4  # Each holds a few copies of a Hessian.


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """Limits BLAS to one thread, since its threads spin between calls and starve the others."""
    import scipy.linalg  # noqa: F401  # SciPy has a BLAS of its own, and is slow to import.
    import threadpoolctl

    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


def for_each(
    function: Callable[[K], T],
    keys: Iterable[K],
    steps: StepCounter | None = None,
    most: int | None = None,
) -> dict[K, T]:
    """Calls `function` on a few keys, such as the paths of weights, at a time: `most` or fewer."""
    keys, device = list(keys), jax.default_device.value

    def run(key: K) -> T:
        with jax.default_device(device):  # The setting belongs to a thread.
            return function(key)

    with ThreadPoolExecutor(min(threads() or 1, _MAX_THREADS, most or _MAX_THREADS)) as pool:
        results = pool.map(run, keys)
        results = steps.count(results, tidies=False) if steps else results
        return dict(zip(keys, results, strict=True))
