"""Writes that leave either the whole result or no trace."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from bitfold.io.paths import StrPath, expanded, resolved
from bitfold.io.scratch import DRAFT, REPLACED, check_room, is_scratch, remove_abandoned, scratch_in


@contextlib.contextmanager
def atomic_file(path: StrPath, overwrite: bool = True, *, size: int = 0) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` if the block ends without error.

    An existing file is refused on entry, unless `overwrite` is set, and so is a disk that lacks
    room for `size` bytes.
    """
    target = resolved(path)
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the name of a file to write.")
    if target.exists() and not target.is_file():
        raise OSError(f"{path} is a device or a pipe. Give the name of a file to write.")
    _check_replaceable(target, overwrite)
    # Only within a file system is a rename atomic.
    with scratch_in(target.parent, target) as scratch:
        check_room(expanded(path), size)
        draft = scratch / f"draft{target.suffix[:16]}"
        draft.touch()
        mode = draft.stat().st_mode
        yield draft
        draft.chmod(mode)  # Some writers swap in a private file; the umask should decide.
        _flush(draft)
        _check_replaceable(target, overwrite)  # A file may have appeared during a long write.
        draft.replace(target)


@contextlib.contextmanager
def atomic_folder(path: StrPath, overwrite: bool = False, *, size: int = 0) -> Iterator[Path]:
    """Yields a temporary folder to fill, which becomes `path` if the block ends without error.

    A folder that already holds files is refused on entry, unless `overwrite` is set, and so is a
    disk that lacks room for `size` bytes. A mount point cannot be replaced, so there the finished
    files are moved in, the largest last.
    """
    target = resolved(path)
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give the name of a folder to write.")
    if target.exists() and contents(target) and not overwrite:
        raise FileExistsError(f"{path} is not empty. Choose another folder, or remove it.")
    if Path.cwd().is_relative_to(target):
        raise OSError(
            f"{path} holds the working directory, so it cannot be replaced. Leave it first."
        )
    in_place = target.exists() and is_fixed(target)
    with scratch_in(target if in_place else target.parent, target) as scratch:
        check_room(expanded(path), size)
        draft, old = scratch / DRAFT, scratch / REPLACED
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _flush(file)
        if in_place or not _swapped(target, draft, old, overwrite):
            _move_into(target, draft, old, overwrite)


def is_fixed(folder: Path) -> bool:
    """Whether an existing folder cannot be replaced, and so has to be filled where it is."""
    return folder.is_mount() or not os.access(folder.parent, os.W_OK)


def contents(folder: Path) -> list[Path]:
    """Lists a folder, without what its file system or an unfinished write has put there."""
    return [each for each in folder.iterdir() if each.name != "lost+found" and not is_scratch(each)]


def _swapped(target: Path, draft: Path, old: Path, overwrite: bool) -> bool:
    """Renames `draft` to `target`, unless that cannot be replaced, as a bind mount cannot."""
    remove_abandoned(target)
    try:
        if overwrite and target.exists():
            target.rename(old)
        draft.replace(target)
    except BaseException as error:
        if old.exists() and not target.exists():
            old.rename(target)
        if isinstance(error, OSError) and error.errno in (
            errno.EBUSY,
            errno.EXDEV,
            errno.ENOTEMPTY,
        ):
            return False
        raise
    return True


def _move_into(target: Path, draft: Path, old: Path, overwrite: bool) -> None:
    """Replaces the contents of `target` with those of `draft`, or leaves them as they were."""
    kept = contents(target)
    if kept and not overwrite:
        raise FileExistsError(f"{target} is no longer empty. Choose another folder.")
    if kept:
        old.mkdir()
    new = sorted(draft.iterdir(), key=lambda each: each.stat().st_size)
    moves = [(each, old / each.name) for each in kept] + [(e, target / e.name) for e in new]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            shutil.move(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not source.exists():
                shutil.move(destination, source)
            elif destination.is_dir():
                shutil.rmtree(destination)
            else:
                destination.unlink(missing_ok=True)
        raise


def _check_replaceable(file: Path, overwrite: bool) -> None:
    if not overwrite and file.exists():
        raise FileExistsError(
            f"{file} already exists. Choose another name, or replace it with `overwrite=True` "
            "(`--overwrite` on the command line)."
        )


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
