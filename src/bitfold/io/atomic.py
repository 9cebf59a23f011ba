"""Writes that leave either the whole result or no trace."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from bitfold.io.paths import StrPath, resolved


@contextlib.contextmanager
def atomic_file(path: StrPath) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` if the block ends without error."""
    target = resolved(path)
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe. Give the name of a file to write.")
    with _scratch_beside(target) as scratch:
        draft = scratch / target.name
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # Some writers swap in a private file; the umask should decide.
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(target)


@contextlib.contextmanager
def atomic_folder(path: StrPath, overwrite: bool = False) -> Iterator[Path]:
    """Yields a temporary folder to fill, which becomes `path` if the block ends without error.

    A folder that already holds files is refused on entry, unless `overwrite` is set.
    """
    target = resolved(path)
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give the name of a folder to write.")
    if target.exists() and any(target.iterdir()) and not overwrite:
        raise FileExistsError(f"{path} is not empty. Choose another folder, or remove it.")
    if Path.cwd().is_relative_to(target):
        raise OSError(
            f"{path} holds the working directory, so it cannot be replaced. Leave it first."
        )
    with _scratch_beside(target) as scratch:
        draft, old = scratch / "new", scratch / "old"
        draft.mkdir()
        yield draft
        try:
            if overwrite and target.exists():
                target.rename(old)
            draft.replace(target)
        except BaseException:
            if old.exists() and not target.exists():
                old.rename(target)
            raise


@contextlib.contextmanager
def _scratch_beside(target: Path) -> Iterator[Path]:
    """A hidden folder on the target's file system, since only there is a rename atomic."""
    scratch = target.with_name(f".bitfold-{secrets.token_hex(4)}.partial")
    try:
        scratch.mkdir(parents=True)
    except OSError as error:
        raise type(error)(f"Cannot write {target}: {error.strerror}.") from None
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
