"""Calls Python from inside a running program, with the CPU kernels.

JAX's own callbacks would keep the program out of the persistent compilation cache, and copy their
arguments. Here the function is named by a key, which is data, so one program serves all.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np

from bitfold.ops.backends import cpu, native

# Receives the bytes of `x` and of `values`, and may change the latter. It must keep neither.
Callback = Callable[[ctypes.Array, ctypes.Array], None]
NO_CALLBACK = np.int32(0)

_TARGET = "bitfold_call_back"
_BYTES = ctypes.c_void_p, ctypes.c_size_t
_keys = itertools.cycle(range(1, 2**16))
_callbacks: dict[int, tuple[Callback, list[BaseException]]] = {}


def call_back(key: jax.Array, x: jax.Array, values: jax.Array) -> jax.Array:
    """Returns `values` as the function that is registered under `key` leaves them."""
    _connect()
    result = jax.ShapeDtypeStruct(values.shape, values.dtype)
    return native.call(_TARGET, [result], key, x, values, in_place={2: 0})[0]


@contextlib.contextmanager
def registered(callback: Callback) -> Iterator[np.int32]:
    """Yields a key. Wait for the program within the block, whose end raises what `callback` did."""
    errors: list[BaseException] = []
    _callbacks[key := next(_keys)] = callback, errors
    try:
        yield np.int32(key)
    finally:
        del _callbacks[key]
    if errors:
        raise errors[0]


@ctypes.CFUNCTYPE(None, ctypes.c_int32, *_BYTES, *_BYTES)
def _dispatch(key: int, x: int, x_size: int, values: int, size: int) -> None:
    if entry := _callbacks.get(key):  # After an interrupt, the program outlives the block.
        callback, errors = entry
        try:
            callback(_bytes(x_size).from_address(x), _bytes(size).from_address(values))
        except BaseException as error:
            errors.append(error)


@functools.cache
def _bytes(size: int) -> type[ctypes.Array]:
    return ctypes.c_char * size


@functools.cache
def _connect() -> None:
    library = cpu._library()
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library[_TARGET]), "cpu")
    library.bitfold_set_callback(_dispatch)
