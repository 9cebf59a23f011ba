"""Sets up the process, runs a command, and turns a failure into one line."""

import contextlib
import functools
import gc
import importlib
import io
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import typer

from bitfold.cli.commands import COMMANDS
from bitfold.cli.console import note
from bitfold.cli.errors import explain
from bitfold.cli.heap import share_one_heap
from bitfold.cli.signals import SIGNALS, exit_at_once, unwinding

_MAX_MESSAGE = 2000


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command in `args`, by default the process's own, and returns its exit status."""
    return _main(sys.argv[1:] if args is None else args, owns_process=False)


def run() -> NoReturn:
    """Runs the process's command, and ends the process."""
    exit_at_once()
    try:
        sys.exit(_main(sys.argv[1:], owns_process=True))
    except SystemExit as end:
        if end.code not in [128 + number for number in SIGNALS]:
            raise
        # After an interruption XLA's threads may still be at work, and would crash a normal exit.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(int(end.code))


def _main(args: Sequence[str], owns_process: bool) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can say what a terminal cannot show.
    app = typer.Typer(
        help="Quantize language models and encoders to 2-8 bits, and run them faster.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name, command in COMMANDS.items():
        app.command(name)(_with_setup(command, owns_process))
    try:
        return app(args or ["--help"], prog_name="bitfold", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("BITFOLD_TRACEBACK", "0") not in ("", "0"):
            note(traceback.format_exc())
        # Names from a damaged or hostile file can be huge.
        note(f"error: {' '.join(explain(error)[:_MAX_MESSAGE].split())}")
        return 2 if isinstance(error, typer.TyperException) else 1


def _with_setup(command: Callable[..., None], owns_process: bool) -> Callable[..., None]:
    """Adds what only a command that has been parsed needs."""

    @functools.wraps(command)
    def prepared(**arguments: Any) -> None:
        if owns_process:
            _import_library()
        from bitfold.cli.compilation_cache import caching_programs

        share_one_heap()
        warn = functools.cache(note)  # A command may read a file twice.
        with unwinding(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(f"warning: {message}")
            with caching_programs():
                command(**arguments)

    return prepared


def _import_library() -> None:
    """Modules last as long as the process, so collecting them, now or at exit, only costs time."""
    gc.disable()
    importlib.import_module("bitfold._public")
    importlib.import_module("bitfold.models")
    gc.freeze()
    gc.enable()
