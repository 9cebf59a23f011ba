"""The command that embeds texts."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from bitfold.cli import vectors
from bitfold.cli.commands.common import ModelArgument
from bitfold.io.paths import expanded
from bitfold.models.inputs.text_files import decoded_lines, read_texts


def embed(
    model: ModelArgument,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Text, JSON Lines or CSV to read, not standard input."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A .npy file to write, not standard output.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace PATH.")] = False,
) -> None:
    """Write a vector for each line or record of text, as one JSON list on each line."""
    if text:
        texts = read_texts(expanded(text))
    else:
        lines = decoded_lines(sys.stdin.buffer, "Standard input")
        texts = (line.removesuffix("\n") for line in lines)
    vectors.write_vectors(model, texts, out and expanded(out), overwrite)
