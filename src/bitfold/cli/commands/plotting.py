"""`bitfold plot`: measures and draws a language model's quality against its size."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich import filesize

import bitfold
from bitfold.cli.commands.common import CalibrationOption, Json, ModelArgument, Replace, TextOption
from bitfold.cli.console import show
from bitfold.errors import InputError, MissingPackageError
from bitfold.io.atomic import atomic_file
from bitfold.io.paths import expanded
from bitfold.printing import table
from bitfold.progress_bars import progress_bar


class Point(NamedTuple):
    bits_per_weight: float
    weight_bytes: int
    kl: float


def plot(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The PNG or SVG file to write.")],
    bits_per_weight: Annotated[
        list[float] | None,
        typer.Option(metavar="B", help="A size to try. Repeat it. The default is 3, 4, 5 and 6."),
    ] = None,
    text: TextOption = None,
    calibration: CalibrationOption = None,
    overwrite: Replace = False,
    as_json: Json = False,
) -> None:
    """Quantize a language model to several sizes, and plot KL divergence against size."""
    budgets = [bitfold.Budget(bits) for bits in sorted(set(bits_per_weight or (3, 4, 5, 6)))]
    out = expanded(out)
    if out.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"Cannot tell which kind of picture {out} is. End it with .png or .svg.")
    if importlib.util.find_spec("matplotlib") is None:
        raise MissingPackageError(
            "Plotting needs matplotlib. Install it with `pip install matplotlib`."
        )
    # Entered first, so that a path that cannot be written wastes no work.
    with atomic_file(out, overwrite) as draft:
        points = _measure(model, budgets, text, calibration)
        _draw(points, Path(model).name, draft)
    rows = [("bits a weight", "size", "KL")]
    rows += [(f"{bits:.2f}", filesize.decimal(size), f"{kl:.4f}") for bits, size, kl in points]
    result = {"path": str(out), "points": [point._asdict() for point in points]}
    show(as_json, result, f"{table(rows, '>>>')}\n\nWrote {out}")


def _measure(
    model: str, budgets: "Sequence[bitfold.Budget]", text: Path | None, calibration: Path | None
) -> list[Point]:
    from bitfold import models
    from bitfold.models.compress.recipes import open_float, quantize_each
    from bitfold.models.evaluation.quality import read_text, sampled_text
    from bitfold.models.language_model import unwrap_decoder

    # An encoder or a quantized model is refused before loading.
    unwrap_decoder(open_float(model).model)
    original = unwrap_decoder(models.load(model))
    scored: dict[str, Any] = {"context": min(512, original.config.context)}
    if text is None:
        scored = sampled_text(original)
    else:
        scored["text"] = read_text(expanded(text))
        models.evaluate(original, **scored, chunks=1)  # A text that is too short is refused now.
    with progress_bar("Quantizing") as progress:
        lms = quantize_each(model, budgets, calibration=calibration, progress=progress)
    points = []
    for lm in lms:
        with progress_bar(f"Scoring {lm.bits_per_weight:.2f} bits a weight") as progress:
            kl = models.evaluate(lm, reference=original, progress=progress, **scored).kl
        assert kl is not None
        points.append(Point(lm.bits_per_weight, lm.weight_bytes, kl))
    return points


def _draw(points: Sequence[Point], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    places = [(point.weight_bytes / 1e6, point.kl) for point in points]
    axes.semilogy(*zip(*places, strict=True), marker="o")
    for point, place in zip(points, places, strict=True):
        axes.annotate(
            f"{point.bits_per_weight:.1f} bits", place, (6, 6), textcoords="offset points"
        )
    axes.set(xlabel="Weights, MB", ylabel="KL divergence from the float model, nats")
    axes.set_title(title, parse_math=False)
    axes.margins(0.15)
    axes.grid(which="both", alpha=0.3)
    figure.savefig(path, dpi=150)
