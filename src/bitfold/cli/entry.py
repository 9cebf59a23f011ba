"""Sets up the process, runs a command, and turns a user's mistake into one line."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import typer

from bitfold.cli.commands import app
from bitfold.cli.console import note
from bitfold.cli.heap import share_one_heap
from bitfold.models.programs import keep_programs

_LONGEST = 2000


def main(args: Sequence[str] | None = None) -> int:
    """Runs the command in `args`, by default the process's own, and returns its exit status."""
    args = sys.argv[1:] if args is None else args
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can say what a terminal cannot show.
    share_one_heap()
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    keep_programs(Path(cache, "bitfold") if os.path.isabs(cache) else None)
    # Being terminated unwinds as Ctrl-C does, which removes half-written output.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            return app(args or ["--help"], prog_name="bitfold", standalone_mode=False) or 0
    except typer.TyperException as error:
        describe = getattr(error, "format_message", error.__str__)
        return _fail(f"{describe().rstrip('.')}. See --help.", status=2)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except (ValueError, TypeError, ModuleNotFoundError) as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("Out of memory. Use a smaller or quantized model, or fewer tokens.")
    finally:
        signal.signal(signal.SIGTERM, previous)
        keep_programs(None)


def _fail(message: str, status: int = 1) -> int:
    # Names from a damaged or hostile file can be huge, or hold a terminal's control codes.
    line = "".join(c if c.isprintable() else "?" for c in " ".join(message[:_LONGEST].split()))
    note(f"error: {line}")
    return status
