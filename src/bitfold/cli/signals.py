"""Turns the signals that end a process into exceptions, so that half-written output is removed."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGTERM
_INTERRUPTIONS = KeyboardInterrupt, SystemExit


def _interruption(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _handled() -> list[int]:
    return [number for number in SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]


def exit_at_once() -> None:
    """During imports there is nothing to undo, and an exception can crash a native module."""
    for number in _handled():
        signal.signal(number, lambda number, _: os._exit(128 + number))


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """After a signal, the block ends in `KeyboardInterrupt` or `SystemExit`, whatever it raised."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        received.append(number)
        if not isinstance(sys.exception(), _INTERRUPTIONS):  # A clean-up is not interrupted.
            raise _interruption(number)

    def repeat(unraisable: Any) -> None:
        """Python drops an exception in a callback of the garbage collector, and JAX has one."""
        if not (received and isinstance(unraisable.exc_value, _INTERRUPTIONS)):
            return hook(unraisable)
        threading.Timer(0.01, os.kill, (os.getpid(), received[0])).start()

    previous = {number: signal.signal(number, handle) for number in _handled()}
    hook, sys.unraisablehook = sys.unraisablehook, repeat
    try:
        yield
    except Exception:
        if not received:  # Otherwise native code has wrapped the interruption in its own error.
            raise
        raise _interruption(received[0]) from None
    finally:
        sys.unraisablehook = hook
        for number, handler in previous.items():
            signal.signal(number, handler)
