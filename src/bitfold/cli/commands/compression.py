"""The commands that quantize a model, or write it for another tool."""

import os
import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich import filesize

import bitfold
from bitfold.cli.commands.common import (
    CalibrationOption,
    Json,
    LoraOption,
    ModelArgument,
    Out,
    Overwrite,
    Replace,
    footprint,
    footprint_text,
    load,
)
from bitfold.cli.console import note, show
from bitfold.defaults import BITS_PER_WEIGHT, SPEECH_BITS_PER_WEIGHT
from bitfold.errors import InputError
from bitfold.io.paths import expanded
from bitfold.io.scratch import check_room, work_beside
from bitfold.progress_bars import progress_bar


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
            f"--to, the default is {BITS_PER_WEIGHT}, or {SPEECH_BITS_PER_WEIGHT} for speech.",
        ),
    ] = None,
    method: Annotated[
        Literal["rtn", "awq", "gptq"] | None,
        typer.Option(case_sensitive=False, help="The default is rtn with --to, and else gptq."),
    ] = None,
    calibration: CalibrationOption = None,
    target: Annotated[
        Literal["gguf", "compressed-tensors"] | None,
        typer.Option(case_sensitive=False, help="Keep to the formats that this export holds."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Quantize a float model into a folder that stands alone. It resumes if interrupted."""
    from bitfold import models
    from bitfold.models.checkpoint.folders import check_destination
    from bitfold.models.checkpoint.hub import locate
    from bitfold.models.compress import resuming
    from bitfold.models.compress.recipes import default_budget, open_float
    from bitfold.ops.matmul import warn_if_slow

    if to is not None and bits_per_weight is not None:
        raise InputError("--to fixes the format and --bits-per-weight chooses it. Give only one.")
    budget = None if bits_per_weight is None else bitfold.Budget(bits_per_weight)
    format = budget if to is None else bitfold.Format.parse(to)
    out = expanded(out)
    check_destination(out, overwrite)
    source = locate(model)
    original = open_float(source).model
    format = format or default_budget(original)
    check_destination(out, overwrite, original.side_files)
    if not isinstance(original, models.ImageEncoder):
        original.tokenizer.encode("")  # Without one, the folder would be of no use to the commands.
    bits = format.bits if isinstance(format, bitfold.Format) else format.bits_per_weight
    # The work so far lies beside the result.
    check_room(out, int(2 * original.weight_bytes * bits / original.bits_per_weight))
    if isinstance(format, bitfold.Format):  # Warns of a slow format now, not when the model runs.
        warn_if_slow(format)
    start = time.perf_counter()
    if resuming.has_work(state := work_beside(out, "quantizing")):
        note(f"Resuming from {state}, if that is the work of the same command.")
    options: dict[str, Any] = {"method": method, "calibration": calibration, "target": target}
    try:
        with progress_bar("Quantizing", logs=note) as progress:
            lm = models.quantize(source, format, **options, progress=progress, state=state)
            models.save(out, lm, overwrite=overwrite)
    except (KeyboardInterrupt, SystemExit):
        if resuming.has_work(state):
            note("Interrupted. The same command resumes the work.")
        raise
    resuming.discard(state)
    seconds = time.perf_counter() - start
    result = footprint(lm) | {"seconds": seconds, "path": str(out)}
    show(as_json, result, f"Wrote {out} in {seconds:.1f} s: {footprint_text(lm)}")


def export(
    model: ModelArgument,
    format: Annotated[
        Literal["gguf", "compressed-tensors", "savedmodel", "stablehlo"],
        typer.Option(case_sensitive=False, help="The kind of file."),
    ],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file or folder to write.")],
    overwrite: Replace = False,
    allow_changes: Annotated[
        bool,
        typer.Option(
            "--allow-changes",
            help="Write a GGUF file even if llama.cpp would tokenize, stop or attend differently.",
        ),
    ] = False,
    lora: LoraOption = None,
    as_json: Json = False,
) -> None:
    """Write a model for llama.cpp, transformers and vLLM, TensorFlow, or JAX alone."""
    from bitfold import models
    from bitfold.models.checkpoint.export import locate_source
    from bitfold.models.checkpoint.hub import locate_adapter

    out = expanded(out)
    source: Path | models.Model = locate_source(model, out)
    if lora is not None:
        locate_source(locate_adapter(lora), out)  # Neither may be written over.
        source = load(model, lora)
    with progress_bar("Exporting") as progress:
        match format:
            case "gguf":
                models.export_gguf(
                    out, source, progress=progress, overwrite=overwrite, allow_changes=allow_changes
                )
            case "compressed-tensors":
                models.export_compressed_tensors(
                    out, source, progress=progress, overwrite=overwrite
                )
            case "savedmodel":
                os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # It greets on stderr.
                os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
                models.export_savedmodel(out, source, overwrite=overwrite)
            case "stablehlo":
                models.export_stablehlo(out, source, overwrite=overwrite)
    written = sum(file.stat().st_size for file in (out, *out.rglob("*")) if file.is_file())
    summary = f"Wrote {out}: {format}, {filesize.decimal(written)}"
    show(as_json, {"path": str(out), "bytes": written}, summary)
