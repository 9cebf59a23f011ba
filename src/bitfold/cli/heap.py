"""Settings of glibc's allocator, which a command may change since the process is its own."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From malloc.h.


def share_one_heap() -> None:
    """With an arena for each thread, memory that the compiler's threads free is never reused."""
    _set(_M_ARENA_MAX, 1)


@contextlib.contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Keeps freed pages mapped, or page faults would take a third of each training step."""
    _set(_M_MMAP_MAX, 0)
    _set(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:  # The defaults, from mallopt(3).
        _set(_M_MMAP_MAX, 65536)
        _set(_M_TRIM_THRESHOLD, 128 * 1024)


def _set(parameter: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(parameter, value)
