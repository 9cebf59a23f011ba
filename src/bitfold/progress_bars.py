"""Draws progress on a terminal."""

import contextlib
import datetime
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

_LOG_SECONDS = 60


@contextlib.contextmanager
def progress_bar(
    description: str, logs: Callable[[str], None] | None = None
) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the work done and its total, which shows the time left.

    It draws on terminals only. Elsewhere it gives `logs` a line a minute, at most.
    """
    if not sys.stderr.isatty():
        start = logged = time.monotonic()

        def log(done: int, total: int) -> None:
            nonlocal logged
            if logs and 0 < done < total and time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                left = datetime.timedelta(seconds=round((logged - start) * (total / done - 1)))
                logs(f"{description}: {done / total:.0%}, about {left} left")

        yield log
        return
    from rich.console import Console  # Slow to import, and generation has no use for it.
    from rich.progress import Progress

    # Drawn on updates only, since a thread that redraws would disturb what is being timed.
    options: dict[str, Any] = {"auto_refresh": False, "speed_estimate_period": math.inf}
    with Progress(console=Console(stderr=True), transient=True, **options) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
