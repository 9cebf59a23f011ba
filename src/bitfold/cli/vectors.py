"""What `bitfold embed` does: a vector for each line, in bounded memory."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from bitfold import models
from bitfold.cli.console import note, write
from bitfold.errors import InputError
from bitfold.io import atomic_file

_LINES_AT_ONCE = 1024  # Among these, texts of like length share a batch.


def write_vectors(model: str, lines: Iterator[str], out: Path | None) -> None:
    if out and out.suffix != ".npy":
        raise InputError(f"--out is {out}. Name a .npy file, or leave it out for JSON Lines.")
    if isinstance(loaded := models.load(model), models.ImageEncoder):
        raise InputError(f"{model} reads images, not lines. Use bitfold.models.embed in Python.")
    texts = (line.removesuffix("\n") for line in lines)
    pieces = iter(lambda: list(itertools.islice(texts, _LINES_AT_ONCE)), [])
    vectors = (models.embed(loaded, piece) for piece in pieces)
    if out is None:
        for vector in itertools.chain.from_iterable(vectors):
            write(json.dumps([float(str(x)) for x in vector]))  # With float32's few digits.
        return
    with atomic_file(out) as draft, draft.open("wb") as file:
        rows, features = _write_npy(file, vectors)
    note(f"Wrote {out}: {rows} vectors of {features}.")


def _write_npy(file: IO[bytes], pieces: Iterator[np.ndarray]) -> tuple[int, int]:
    """NumPy pads the header so that the first axis can grow without moving the data."""
    if (first := next(pieces, None)) is None:
        raise InputError("There are no lines to embed.")
    header, rows = np.lib.format.header_data_from_array_1_0(np.ascontiguousarray(first)), 0
    np.lib.format.write_array_header_1_0(file, header)
    for piece in itertools.chain([first], pieces):
        file.write(piece.tobytes())
        rows += len(piece)
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, header | {"shape": (rows, first.shape[1])})
    return rows, first.shape[1]
