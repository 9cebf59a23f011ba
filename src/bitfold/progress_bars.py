"""Draws progress on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the work done and its total. It draws on terminals only."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console  # Slow to import, and generation has no use for it.
    from rich.progress import Progress

    # Drawn on updates only, since a thread that redraws would disturb what is being timed.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
