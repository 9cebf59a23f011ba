"""Turns on JAX's persistent compilation cache for a command, so that a second run starts sooner."""

import contextlib
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from bitfold._compat.runtime import compilation_cache

_MAX_BYTES = 256 << 20
_MIN_COMPILE_SECONDS = 0.1  # Quicker programs are too many to be worth a file each.


@contextlib.contextmanager
def caching_programs() -> Iterator[None]:
    """Keeps compiled programs in the user's cache folder, unless they chose one for JAX."""
    if jax.config.values["jax_compilation_cache_dir"] or not (folder := _private_folder()):
        yield
        return
    show = warnings.showwarning

    def repair(message: Warning | str, *details: Any) -> None:
        """JAX compiles a program whose entry is damaged, but never replaces the entry."""
        if "persistent compilation cache entry" not in str(message):
            return show(message, *details)
        with contextlib.suppress(OSError):
            for entry in folder.glob("*-*"):
                entry.unlink()

    with warnings.catch_warnings(), compilation_cache(folder, _MAX_BYTES, _MIN_COMPILE_SECONDS):
        warnings.filterwarnings("always", ".* persistent compilation cache entry")
        warnings.showwarning = repair  # type: ignore[assignment]
        yield


def _private_folder() -> Path | None:
    """Entries are machine code that will be run, so nobody else may be able to write them."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "bitfold")
    if not folder.is_absolute():
        return None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return None
    is_shared = status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return None if is_shared or not os.access(folder, os.W_OK) else folder
