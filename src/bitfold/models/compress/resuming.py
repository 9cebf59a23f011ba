"""Keeps the journal of `models.quantize` in a folder, so that an interrupted run can resume."""

import contextlib
import hashlib
import importlib.metadata
import json
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from bitfold.errors import InputError
from bitfold.io.tensors import read_metadata, read_tensors, write_tensors
from bitfold.ops.backends.dispatch import current
from bitfold.ptq.budget import Sensitivity
from bitfold.ptq.journal import Journal
from bitfold.transform.planning import Outcome

_SAVE_SECONDS = 30
_MIN_SECONDS = 15  # A run that is interrupted sooner leaves no trace.
_PLACE, _WEIGHTS = "place.safetensors", "weights-{}.safetensors"
_MODEL_SUFFIXES = ".safetensors", ".gguf", ".json"
_KEY = "quantizing"  # In each file's metadata.


class _SavedJournal(Journal):
    """New weights are saved in a further file. The costs and notes then replace the last ones."""

    def __init__(self, folder: Path, job: str) -> None:
        super().__init__()
        self._folder, self._job, self._saved_at = folder, job, time.monotonic()
        self._files, self._is_new = 0, False
        try:
            self._read()
        except (InputError, FileNotFoundError):  # All of it can be computed again.
            super().__init__()
            self._files, self._is_new = 0, True
        self._settled, self._saved = dict(self.notes), set(self.outcomes)

    def record(self, costs: Mapping[str, Sensitivity], outcomes: Mapping[str, Outcome]) -> None:
        super().record(costs, outcomes)
        self._settled = dict(self.notes)
        if time.monotonic() > self._saved_at + _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if new := {path: o for path, o in self.outcomes.items() if path not in self._saved}:
            packed, others = ({p: o[part] for p, o in new.items()} for part in (0, slice(1, None)))
            self._write(_WEIGHTS.format(self._files), packed, others)
            self._files, self._saved = self._files + 1, self._saved | new.keys()
        # The text holds as soon as it is written. Other notes may be ahead of the results.
        notes = self._settled | {n: x for n, x in self.notes.items() if n == "text"}
        if self.costs or self.outcomes or notes:
            tensors = {
                f"{n}/{i}": x for n in notes for i, x in enumerate(jax.tree.leaves(notes[n]))
            }
            lengths = {n: len(x) if isinstance(x, list) else None for n, x in notes.items()}
            self._write(_PLACE, tensors, [self._files, self.costs, lengths])
        self._saved_at = time.monotonic()

    def _write(self, name: str, tensors: Mapping[str, Any], values: Any) -> None:
        if self._is_new:  # Not sooner, so that a mistyped command costs no earlier work.
            _remove_files(self._folder)
            self._is_new = False
        write_tensors(self._folder / name, tensors, {_KEY: json.dumps([self._job, values])})

    def _read(self) -> None:
        def read(name: str) -> tuple[dict[str, Any], Any]:
            tensors, metadata = read_tensors(self._folder / name)
            job, values = json.loads(metadata.get(_KEY, "[null, null]"))
            if job != self._job:
                raise InputError("It is the work of another job.")
            return tensors, values

        tensors, (self._files, costs, lengths) = read(_PLACE)
        self.costs = {path: Sensitivity(*cost) for path, cost in costs.items()}
        for name, length in lengths.items():
            arrays = [tensors[f"{name}/{index}"] for index in range(length or 1)]
            self.notes[name] = arrays if length else arrays[0]
        for packed, others in (read(_WEIGHTS.format(index)) for index in range(self._files)):
            self.outcomes |= {path: Outcome(w, *others[path]) for path, w in packed.items()}


@contextlib.contextmanager
def journal_in(folder: Path, job: str) -> Iterator[Journal]:
    """Yields the journal that `folder` holds of this job, or else a new one that replaces any."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give a folder to keep the work in.")
    journal, start = _SavedJournal(folder, job), time.monotonic()
    try:
        yield journal
    except (KeyboardInterrupt, SystemExit):
        if time.monotonic() > start + _MIN_SECONDS:
            journal.save()
        raise


def has_work(folder: Path) -> bool:
    return (folder / _PLACE).is_file()


def discard(folder: Path) -> None:
    """Removes a journal's files, and the folder if it has no others."""
    _remove_files(folder)
    with contextlib.suppress(OSError):
        folder.rmdir()


def _remove_files(folder: Path) -> None:
    for path in (*folder.glob(_PLACE), *folder.glob(_WEIGHTS.format("*"))):
        if _KEY in (read_metadata(path) or {}):
            path.unlink()


def job_of(model: Path, data: Path | None, state: Path, *settings: Any) -> str:
    """Returns a digest of all that a result depends on. Files count by their places and times."""
    files = [*(model.rglob("*") if model.is_dir() else model.parent.glob("*.gguf")), model]
    files = [path for path in files if path.suffix in _MODEL_SUFFIXES or path == model]
    files += [data, *data.rglob("*")] if data else []
    own = [
        path
        for path in files
        if path.is_file() and not path.resolve().is_relative_to(state.resolve())
    ]
    facts = sorted(
        (str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in own
    )
    is_pipe = data and not (data.is_file() or data.is_dir())  # Its next text may be any other.
    version = importlib.metadata.version("bitfold")
    described = repr((version, current(), facts, settings, is_pipe and secrets.token_hex()))
    return hashlib.sha256(described.encode()).hexdigest()
