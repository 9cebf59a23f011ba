"""Keeps track of an import: which weights it had to round, and which tensor an error is about."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from bitfold.caller import warn
from bitfold.errors import InputError


class Imported:
    """`release` frees the mapped pages that were read so far. It is called after each tensor."""

    def __init__(self, release: Callable[[], None]) -> None:
        self.release = release
        self._changes: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise InputError(f"{name} cannot be read. {error}") from None
        self.release()

    def note(self, change: str) -> None:
        """Records what happened to one matrix."""
        self._changes[change] += 1

    def announce(self, path: Path) -> None:
        if self._changes:
            parts = (
                f"{n} {'matrix' if n == 1 else 'matrices'} {c}" for c, n in self._changes.items()
            )
            warn(f"{path} is not held exactly: {'; '.join(parts)}.")
