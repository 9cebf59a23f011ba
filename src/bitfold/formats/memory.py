"""Places packed weights on huge pages.

Decoding streams through every weight once a token, and with 4 kB pages much of that time goes to
address translation. JAX's CPU back end uses an aligned host array without copying it.
"""

import contextlib
import math
import mmap
import threading

import jax
import numpy as np
from numpy.typing import DTypeLike

_HUGE_PAGE = 2 << 20
_ALIGNMENT = 64
# Smaller arrays share a mapping of this size, which is freed with the last of them.
_SHARED = 16 * _HUGE_PAGE

_lock = threading.Lock()
_unused = np.empty(0, np.uint8)


def to_device(array: np.ndarray | jax.Array) -> jax.Array:
    if not isinstance(array, np.ndarray):
        return jax.device_put(array)
    placed = empty(array.shape, array.dtype)
    placed[...] = array
    return jax.device_put(placed)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    if not hasattr(mmap, "MADV_HUGEPAGE"):
        return np.empty(shape, dtype)
    return _allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `empty`, for a short-lived array, which would keep a whole shared mapping alive."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    data = np.empty(size + _ALIGNMENT, np.uint8)
    return data[-data.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _allocate(size: int) -> np.ndarray:
    global _unused
    if size > _SHARED // 2:
        return _map(size)
    with _lock:
        if size > len(_unused):
            _unused = _map(_SHARED)
        taken, _unused = _unused[:size], _unused[size + -size % _ALIGNMENT :]
    return taken


def _map(size: int) -> np.ndarray:
    """Maps `size` bytes from a huge page's boundary. A last partial one stays on small pages."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    data = np.frombuffer(memory, np.uint8)
    start = -data.ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):  # A kernel built without huge pages refuses the advice.
        memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return data[start : start + size]
