"""The arguments and summaries that several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

import bitfold
from bitfold.cli.console import size
from bitfold.models import base
from bitfold.ops.backends.table import choose

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, a GGUF file or a Hugging Face hub name.")
]
CalibrationOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Text, JSON Lines or CSV to calibrate on, or a folder of images for an image model.",
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace DIR if bitfold wrote it.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def note_slow_formats(formats: Iterable[bitfold.Format]) -> None:
    """Warns now of what the library would warn of only when the model first runs."""
    for format in formats:
        choose("matmul", format, warn_as=format)


def footprint(lm: base.Model) -> dict[str, object]:
    return {"weight_bytes": lm.weight_bytes, "bits_per_weight": lm.bits_per_weight}


def footprint_text(lm: base.Model) -> str:
    return f"{size(lm.weight_bytes)}, {lm.bits_per_weight:.2f} bits a weight"
