"""Writes that leave either the whole result or no trace."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from bitfold.io.paths import StrPath, expanded, resolved
from bitfold.io.scratch import DRAFT, REPLACED, check_room, is_scratch, scratch_in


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
def atomic_folder(
    path: StrPath, overwrite: bool = False, *, size: int = 0, stale: Iterable[str] = ()
) -> Iterator[Path]:
    """Yields a temporary folder, whose files appear in `path` if the block ends without error.

    A folder that already holds files is refused on entry, unless `overwrite` is set, and so is a
    disk that lacks room for `size` bytes. Overwriting replaces the files of the same names, removes
    those named in `stale`, and leaves all others alone.
    """
    target = resolved(path)
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file. Give the name of a folder to write.")
    _check_replaceable(target, overwrite)
    # An existing folder is filled where it is, since it may be a mount point.
    with scratch_in(target if target.exists() else target.parent, target) as scratch:
        check_room(expanded(path), size)
        (draft := scratch / DRAFT).mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _flush(file)
        _check_replaceable(target, overwrite)
        if target.exists():
            _move_into(target, draft, scratch / REPLACED, stale)
        else:
            draft.rename(target)


def contents(folder: Path) -> list[Path]:
    """Lists a folder, without what its file system or an unfinished write has put there."""
    return [each for each in folder.iterdir() if each.name != "lost+found" and not is_scratch(each)]


def _move_into(target: Path, draft: Path, old: Path, stale: Iterable[str]) -> None:
    """Moves the files of `draft` into `target` and those they replace into `old`, or moves none.

    The largest file leaves first and arrives last, so that weights never lie beside another
    model's config, even if the process is killed.
    """
    new = [file.relative_to(draft) for file in filter(Path.is_file, draft.rglob("*"))]
    new.sort(key=lambda name: (draft / name).stat().st_size)
    replaced = [name for name in {*new, *map(Path, stale)} if (target / name).is_file()]
    replaced.sort(key=lambda name: -(target / name).stat().st_size)
    moves = [(target / name, old / name) for name in replaced]
    moves += [(draft / name, target / name) for name in new]
    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not source.exists():
                destination.rename(source)
        raise
    finally:
        for folder in {(target / name).parent for name in (*replaced, *new)} - {target}:
            with contextlib.suppress(OSError):  # Only a subfolder that is left empty goes.
                folder.rmdir()


def _check_replaceable(path: Path, overwrite: bool) -> None:
    if not overwrite and path.exists() and (not path.is_dir() or contents(path)):
        raise FileExistsError(
            f"{path} {'is not empty' if path.is_dir() else 'already exists'}. Choose another name, "
            "or write over it with `overwrite=True` (`--overwrite` on the command line)."
        )


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())
