"""The arguments and summaries that several commands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

import bitfold

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, a GGUF file or a Hugging Face hub name.")
]
LoraOption = Annotated[
    str | None,
    typer.Option(metavar="ADAPTER", help="A LoRA adapter to apply: a PEFT folder or its hub name."),
]
CalibrationOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Text, JSON Lines or CSV to calibrate on, or a folder of images or recordings.",
    ),
]
TextOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Text, JSON Lines or CSV to use, in place of its own text."),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace bitfold's model in DIR.")]
Replace = Annotated[bool, typer.Option("--overwrite", help="Replace PATH if it exists.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def load(model: str, lora: str | None) -> "bitfold.models.Model":
    loaded = bitfold.models.load(model)
    return loaded if lora is None else bitfold.models.load_lora(loaded, lora)


def footprint(lm: "bitfold.models.Model") -> dict[str, object]:
    return {"weight_bytes": lm.weight_bytes, "bits_per_weight": lm.bits_per_weight}


def footprint_text(lm: "bitfold.models.Model") -> str:
    return f"{filesize.decimal(lm.weight_bytes)}, {lm.bits_per_weight:.2f} bits a weight"
