"""The command that embeds texts."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from bitfold.cli import vectors
from bitfold.cli.commands.common import (
    ModelArgument,
)
from bitfold.io.paths import expanded
from bitfold.models.inputs.text_files import decoded_lines


def embed(
    model: ModelArgument,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 lines to read, not standard input.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A .npy file to write, not standard output.")
    ] = None,
) -> None:
    """Write a vector for each line of text, as one JSON list on each line."""
    with expanded(text).open("rb") if text else contextlib.nullcontext(sys.stdin.buffer) as file:
        lines = decoded_lines(file, text or "Standard input")
        vectors.write_vectors(model, lines, out and expanded(out))
