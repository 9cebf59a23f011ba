"""Paths as users type them."""

import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """Expands `~` as a shell does. `Path.expanduser` would raise for a name like "~draft"."""
    return Path(os.path.expanduser(path))


def resolved(path: StrPath) -> Path:
    """Also follows links. `Path.resolve` would raise for a loop of them."""
    return Path(os.path.realpath(expanded(path)))
