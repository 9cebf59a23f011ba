"""The thread that runs the engine, and takes jobs from other threads."""

import logging
import threading
from collections.abc import Callable, Mapping

from bitfold.models.generation.engine import Engine
from bitfold.models.generation.jobs import Job, Update
from bitfold.serving.refusals import ApiError, queue_full

_log = logging.getLogger(__name__)

Listener = Callable[[Update], object]


class Worker:
    """Sends each job's updates to its listener. A last update always comes, even on failure."""

    def __init__(self, engine: Engine, queue: int) -> None:
        self.engine, self.capacity = engine, engine.slots + queue
        self._listeners: dict[Job, Listener] = {}
        self._new: list[Job] = []
        self._closed: ApiError | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="bitfold engine", daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """The jobs that are running or waiting."""
        with self._changed:
            return sum(not job.is_over for job in self._listeners)

    def check(self, jobs: int = 0) -> None:
        """Refuses this many more jobs if they cannot be taken now."""
        if self._closed:
            raise ApiError(503, str(self._closed))
        if jobs > self.capacity:
            raise ApiError(400, f"This asks for {jobs} choices, and the most is {self.capacity}.")
        if self.load + jobs > self.capacity:
            raise queue_full()

    def submit(self, listeners: Mapping[Job, Listener]) -> None:
        with self._changed:
            self.check(len(listeners))
            self._listeners.update(listeners)
            self._new += listeners
            self._changed.notify()

    def close(self) -> None:
        """Fails all jobs, and returns when the engine's current step is over."""
        with self._changed:
            self._closed = self._closed or ApiError(503, "The server is shutting down.")
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        try:
            while self._take_new_jobs():
                self.engine.step()
                self._publish()
        except Exception:
            with self._changed:
                self._closed = ApiError(503, "The engine has stopped. The server's log says why.")
            raise
        finally:
            for job in self._listeners:
                job.error = job.error or self._closed
            self._publish()

    def _take_new_jobs(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._new or self.engine.is_busy)
            new, self._new = self._new, []
        for job in new:
            self.engine.add(job)
        return not self._closed

    def _publish(self) -> None:
        with self._changed:  # The event loop takes this lock too, so nothing slow is done under it.
            updates = [(job, job.take(), listener) for job, listener in self._listeners.items()]
            self._listeners = {job: each for job, update, each in updates if not update.is_last}
        for job, update, listener in updates:
            if job.error and job.error is not self._closed and ApiError.of(job.error).status >= 500:
                _log.error("A request failed.", exc_info=job.error)
            if any(update):
                listener(update)
