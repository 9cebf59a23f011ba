"""Sets up the process, runs a command, and turns a failure into one line."""

import contextlib
import functools
import io
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import NoReturn

import typer

from bitfold.cli.commands import app
from bitfold.cli.compilation_cache import caching_programs
from bitfold.cli.console import note
from bitfold.cli.errors import explain
from bitfold.cli.heap import share_one_heap
from bitfold.cli.signals import SIGNALS, unwinding

_MAX_MESSAGE = 2000


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command in `args`, by default the process's own, and returns its exit status."""
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can say what a terminal cannot show.
    share_one_heap()
    warn = functools.cache(note)  # A command may read a file twice.
    try:
        with unwinding(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(f"warning: {message}")
            with caching_programs():
                return app(args or ["--help"], prog_name="bitfold", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("BITFOLD_TRACEBACK", "0") not in ("", "0"):
            note(traceback.format_exc())
        # Names from a damaged or hostile file can be huge.
        note(f"error: {' '.join(explain(error)[:_MAX_MESSAGE].split())}")
        return 2 if isinstance(error, typer.TyperException) else 1


def run() -> NoReturn:
    """Runs the process's command, and ends the process."""
    try:
        sys.exit(main())
    except SystemExit as end:
        if end.code not in [128 + number for number in SIGNALS]:
            raise
        # After an interruption XLA's threads may still be at work, and would crash a normal exit.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(int(end.code))
