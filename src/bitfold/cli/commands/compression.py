"""The commands that quantize a model, or write it for another tool."""

import enum
import os
import time
from pathlib import Path
from typing import Annotated

import typer

import bitfold
from bitfold import models
from bitfold.cli import distillation, plotting
from bitfold.cli.commands.common import (
    CalibrationOption,
    Json,
    ModelArgument,
    Out,
    Overwrite,
    footprint,
    footprint_text,
    note_slow_formats,
)
from bitfold.cli.console import note, show, size, write
from bitfold.cli.demo import Demo
from bitfold.errors import InputError
from bitfold.io.paths import expanded
from bitfold.io.scratch import check_room
from bitfold.models.checkpoint.folders import check_destination
from bitfold.models.checkpoint.hub import locate
from bitfold.models.compress.recipes import DEFAULT_BUDGET, open_float
from bitfold.printing import table
from bitfold.progress_bars import progress_bar

Replace = Annotated[bool, typer.Option("--overwrite", help="Replace PATH if it exists.")]


class MethodName(enum.StrEnum):
    RTN = "rtn"
    AWQ = "awq"
    GPTQ = "gptq"


class ExportFormat(enum.StrEnum):
    GGUF = "gguf"
    COMPRESSED_TENSORS = "compressed-tensors"
    SAVEDMODEL = "savedmodel"
    STABLEHLO = "stablehlo"


class ExportTarget(enum.StrEnum):
    GGUF = "gguf"
    COMPRESSED_TENSORS = "compressed-tensors"


def demo(
    model: ModelArgument = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quick: Annotated[bool, typer.Option("--quick", help="Stop after plain int4.")] = False,
    as_json: Json = False,
) -> None:
    """Show size, quality and speed in float, in plain int4, and with the default recipe."""
    stages: list[tuple[str, bitfold.Format | bitfold.Budget, str]] = [
        ("int4", bitfold.Format("int4"), "to plain int4, which needs no data"),
        ("default", DEFAULT_BUDGET, "by the default recipe, which takes some minutes"),
    ]
    comparison = Demo(model)
    for name, format, how in stages[:1] if quick else stages:
        note(f"Quantizing {model} {how}.")
        text = comparison.compare(name, format)
        if not as_json:
            write(text)
    if as_json:
        show(as_json, comparison.result, "")


def quantize(
    model: ModelArgument,
    out: Out,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="One format for all matrices, such as int4, nl4 or int3/g128/rotated. The "
            "vocabulary table is int8.",
        ),
    ] = None,
    bits_per_weight: Annotated[
        float | None,
        typer.Option(
            metavar="B",
            help="A size from 2.1 to 8.5, within which each weight's format is chosen. Without "
            f"--to, the default is {DEFAULT_BUDGET.bits_per_weight}.",
        ),
    ] = None,
    method: Annotated[
        MethodName | None,
        typer.Option(case_sensitive=False, help="The default is rtn with --to, and else gptq."),
    ] = None,
    calibration: CalibrationOption = None,
    target: Annotated[
        ExportTarget | None,
        typer.Option(case_sensitive=False, help="Keep to the formats that this export holds."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Quantize a float model into a folder that stands alone."""
    if to is not None and bits_per_weight is not None:
        raise InputError("--to fixes the format and --bits-per-weight chooses it. Give only one.")
    budget = DEFAULT_BUDGET if bits_per_weight is None else bitfold.Budget(bits_per_weight)
    format = budget if to is None else bitfold.Format.parse(to)
    out = expanded(out)
    check_destination(out, overwrite)
    source = locate(model)
    original = open_float(source).model
    if not isinstance(original, models.ImageEncoder):
        original.tokenizer.encode("")  # Without one, the folder would be of no use to the commands.
    bits = format.bits if isinstance(format, bitfold.Format) else format.bits_per_weight
    check_room(out, int(original.weight_bytes * bits / original.bits_per_weight))
    note_slow_formats([format] if isinstance(format, bitfold.Format) else [])
    start = time.perf_counter()
    with progress_bar("Quantizing") as progress:
        lm = models.quantize(
            source,
            format,
            method=method and method.value,
            calibration=calibration,
            target=target and target.value,
            progress=progress,
        )
        models.save(out, lm, overwrite=overwrite)
    seconds = time.perf_counter() - start
    result = footprint(lm) | {"seconds": seconds, "path": str(out)}
    show(as_json, result, f"Wrote {out} in {seconds:.1f} s: {footprint_text(lm)}")


def tune(
    model: ModelArgument,
    reference: Annotated[str, typer.Option(metavar="MODEL", help="Its float original.")],
    out: Out,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text file to use, in place of its own.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="How long. The default is 20.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="How many steps, instead.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Distil a quantized language model against its original. It resumes if interrupted."""
    if minutes is not None and steps is not None:
        raise InputError("--minutes and --steps both say when to stop. Give only one.")
    out = expanded(out)
    check_destination(out, overwrite)
    scores = distillation.tune(
        model, reference, out, overwrite, text, 20 if minutes is None else minutes, steps
    )
    summary = "KL on unseen text of the original's went from {kl_before:.4f} to {kl:.4f}"
    show(as_json, scores | {"path": str(out)}, f"Wrote {out}: {summary.format(**scores)}")


def plot(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The PNG or SVG file to write.")],
    bits_per_weight: Annotated[
        list[float] | None,
        typer.Option(metavar="B", help="A size to try. Repeat it. The default is 3, 4, 5 and 6."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A text file to score, in place of its own.")
    ] = None,
    calibration: CalibrationOption = None,
    overwrite: Replace = False,
    as_json: Json = False,
) -> None:
    """Quantize a language model to several sizes, and plot KL divergence against size."""
    budgets = [bitfold.Budget(bits) for bits in sorted(set(bits_per_weight or (3, 4, 5, 6)))]
    out = expanded(out)
    points = plotting.plot(model, budgets, text, calibration, out, overwrite)
    rows = [("bits a weight", "size", "KL")]
    rows += [(f"{p.bits_per_weight:.2f}", size(p.weight_bytes), f"{p.kl:.4f}") for p in points]
    result = {"path": str(out), "points": [point._asdict() for point in points]}
    show(as_json, result, f"{table(rows, '>>>')}\n\nWrote {out}")


def export(
    model: ModelArgument,
    format: Annotated[ExportFormat, typer.Option(case_sensitive=False, help="The kind of file.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file or folder to write.")],
    overwrite: Replace = False,
    allow_changes: Annotated[
        bool,
        typer.Option(
            "--allow-changes",
            help="Write a GGUF file even if llama.cpp would tokenize, stop or attend differently.",
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a model for llama.cpp, transformers and vLLM, TensorFlow, or JAX alone."""
    source, out = locate(model), expanded(out)
    with progress_bar("Exporting") as progress:
        match format:
            case ExportFormat.GGUF:
                models.export_gguf(
                    out, source, progress=progress, overwrite=overwrite, allow_changes=allow_changes
                )
            case ExportFormat.COMPRESSED_TENSORS:
                models.export_compressed_tensors(
                    out, source, progress=progress, overwrite=overwrite
                )
            case ExportFormat.SAVEDMODEL:
                os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # It greets on stderr.
                os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
                models.export_savedmodel(out, source, overwrite=overwrite)
            case ExportFormat.STABLEHLO:
                models.export_stablehlo(out, source, overwrite=overwrite)
    written = sum(file.stat().st_size for file in (out, *out.rglob("*")) if file.is_file())
    show(as_json, {"path": str(out), "bytes": written}, f"Wrote {out}: {format}, {size(written)}")
