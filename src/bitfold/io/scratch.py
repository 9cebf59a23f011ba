"""Folders for unfinished work, which a later run removes if their process was killed."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from bitfold.io.paths import resolved

_PATTERN = ".bitfold-*.partial"
_LOCK = ".lock"  # A folder's process holds this lock until it ends, however it ends.
# In a scratch folder: the files being written, and those that they replace.
DRAFT, REPLACED = "new", "old"
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextlib.contextmanager
def scratch_in(parent: Path, purpose: Path) -> Iterator[Path]:
    """Yields a new hidden folder in `parent`. Errors in writing there name `purpose` instead."""
    folder = parent / _PATTERN.replace("*", secrets.token_hex(4))
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            _remove_abandoned(parent)
            stack.enter_context(_claim(folder))
        except OSError as error:
            raise type(error)(f"Cannot write {purpose}: {error.strerror}.") from None
        try:
            yield folder
        except OSError as error:
            is_inside = error.filename and Path(error.filename).is_relative_to(folder)
            if is_inside or (error.errno in _NO_ROOM and not error.filename):
                raise OSError(error.errno, error.strerror, str(purpose)) from None
            raise


@contextlib.contextmanager
def temporary_folder(size: int) -> Iterator[Path]:
    """Yields a folder under TMPDIR, once it is known to have room for `size` bytes."""
    parent = Path(tempfile.gettempdir())
    with scratch_in(parent, parent) as folder:
        check_room(parent, size, "Free some, or set TMPDIR to another folder.")
        folder.chmod(0o700)
        yield folder


def check_room(path: Path, size: int, advice: str = "Free some, or choose another place.") -> None:
    """Raises if the disk on which `path` lies, or would lie, cannot take `size` more bytes."""
    nearest = next(each for each in (path, *path.absolute().parents) if each.exists())
    total, _, free = shutil.disk_usage(nearest)
    if total and free < size:  # Some network file systems give no figures.
        needs = f"{size / 1e6:.1f} MB are needed, and {free / 1e6:.1f} are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)}: {needs}. {advice}", str(path))


def work_beside(out: Path, kind: str) -> Path:
    """Returns where a long job keeps its work so far, from which a later run resumes."""
    path = resolved(out).with_name(f"{resolved(out).name}.{kind}")
    if os.access(next(filter(Path.exists, path.parents)), os.W_OK):  # Not around a mount point.
        return path
    return Path(tempfile.gettempdir(), f"bitfold-{os.getuid()}-{path.name}")


def is_scratch(path: Path) -> bool:
    return path.match(_PATTERN)


def _remove_abandoned(parent: Path) -> None:
    """Removes the scratch folders in `parent` that no process holds."""
    for folder in parent.glob(_PATTERN):
        # The lock is refused if its owner lives or is another user, or if there are no locks.
        with contextlib.suppress(OSError):
            is_midway = (folder / REPLACED).exists() and any(
                map(Path.is_file, (folder / DRAFT).rglob("*"))
            )
            if folder.is_symlink() or is_midway:  # Midway, it may have the only copy of old files.
                continue
            with _open_lock(folder) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


def _claim(folder: Path) -> IO[bytes]:
    """Makes and locks a folder. Until it is locked, another process may take it for abandoned."""
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            lock = _open_lock(folder)
            with contextlib.suppress(OSError):  # Without locks, nobody removes it either.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if (folder / _LOCK).exists():
                return lock
            lock.close()


def _open_lock(folder: Path) -> IO[bytes]:
    """On NFS, only a lock on a file that is open for writing is seen by other machines."""
    return open(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")
