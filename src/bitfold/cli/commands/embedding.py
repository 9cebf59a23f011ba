"""`bitfold embed`: a vector for each text, in bounded memory."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated

import typer

from bitfold.cli.commands.common import ModelArgument, Replace
from bitfold.cli.console import note, piped_lines, write
from bitfold.errors import InputError
from bitfold.io.atomic import atomic_file
from bitfold.io.paths import expanded

if TYPE_CHECKING:
    import numpy as np

_TEXTS_AT_ONCE = 1024  # Among these, texts of similar length share a batch.


def embed(
    model: ModelArgument,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text, JSON Lines or CSV to read, not standard input."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A .npy file to write, not standard output.")
    ] = None,
    overwrite: Replace = False,
) -> None:
    """Write a vector for each line or record of text, as one JSON list on each line."""
    from bitfold.models.inputs.text_files import read_texts

    vectors = _embed(model, read_texts(expanded(text)) if text else piped_lines())
    if out is None:
        for vector in itertools.chain.from_iterable(vectors):
            write(f"[{', '.join(map(str, vector))}]")  # JSON, with float32's few digits.
        return
    if out.suffix != ".npy":
        raise InputError(f"--out is {out}. Name a .npy file, or leave it out for JSON Lines.")
    with atomic_file(out, overwrite=overwrite) as draft, draft.open("wb") as file:
        rows, features = _write_npy(file, vectors)
    note(f"Wrote {out}: {rows} vectors of {features}.")


def _embed(model: str, texts: Iterator[str]) -> "Iterator[np.ndarray]":
    from bitfold import models
    from bitfold.models.encoders.batching import run_batches
    from bitfold.models.encoders.tasks import as_embedder

    if isinstance(loaded := models.load(model), models.ImageEncoder):
        raise InputError(f"{model} reads images, not text. Use bitfold.models.embed in Python.")
    encoder, total, cut = as_embedder(loaded), 0, 0
    assert isinstance(encoder, models.TextEncoder)
    while piece := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
        rows, count = encoder.preprocess.encode_all(piece)
        total, cut = total + len(piece), cut + count
        yield run_batches(encoder, rows)
    if cut:
        note(encoder.preprocess.describe_cut(cut, total))


def _write_npy(file: IO[bytes], pieces: "Iterator[np.ndarray]") -> tuple[int, int]:
    """NumPy pads the header so that the first axis can grow without moving the data."""
    import numpy as np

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
