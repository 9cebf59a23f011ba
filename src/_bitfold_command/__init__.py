"""Starts the `bitfold` command. It lies outside the package, because importing that imports JAX."""

import gc
import os
import signal


def main() -> None:
    # An exception inside the import of a native module can crash it, and there is nothing to undo.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: os._exit(128 + number))
    # Modules last as long as the process, so collecting them, now or at exit, only costs time.
    gc.disable()
    from bitfold.cli.entry import run

    gc.freeze()
    gc.enable()
    run()
