"""Runs work that an input could make endless in a process of its own, within limits.

That process runs this file, which imports nothing of bitfold's, so that it starts quickly. It reads
a request from each line, and answers with a line of JSON.
"""

import atexit
import contextlib
import importlib.util
import json
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

SECONDS, MEMORY = 2, 512 << 20  # Of processor time for a request, and bytes.


class Confined:
    """Calls the function `answer(line)` of a script, whose process starts on first use."""

    def __init__(self, script: Path) -> None:
        self._command = [sys.executable, "-P", __file__, str(script)]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, request: Any) -> Any:
        """Sends `request` as JSON. Returns the answer, or None if a limit ended the process."""
        line, reply, pipe = json.dumps(request).encode() + b"\n", b"", subprocess.PIPE
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
            assert self._process.stdin and self._process.stdout
            try:
                self._process.stdin.write(line)
                self._process.stdin.flush()
                reply = self._process.stdout.readline()
            finally:
                if not reply:  # After an interruption, its answer would be taken for the next one.
                    self._stop()
        return json.loads(reply) if reply else None

    def _stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(BrokenPipeError), self._process:
                self._process.kill()
            self._process = None


def _serve(script: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the process that asked.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    spec = importlib.util.spec_from_file_location("worker", script)
    assert spec and spec.loader
    spec.loader.exec_module(worker := importlib.util.module_from_spec(spec))
    if sys.platform == "linux":  # macOS refuses the limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # It ends the process, even in native code.
        print(json.dumps(worker.answer(line)), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
