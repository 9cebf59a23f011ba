"""What each recipe costs in quality, by the method of `bitfold eval`."""

import argparse
import inspect
from pathlib import Path

import gguf

from benchmarks import chart, checkpoints, encoders, llama_tools
from benchmarks.measure import Table
from bitfold import Format, models

RECIPES = ("int8", "nl4", "int4", "int4 gptq")
OTHER_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2", checkpoints.MIXTURE)
SIZES = (3.0, 3.5, 4.16, 4.7, 5.35)  # For SmolLM2-135M, the last is the size of Q4_0.
THEIR_TYPES = "IQ2_M", "IQ3_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_M"


def compare(name: str, text: str, work: Path) -> None:
    reference = models.load(checkpoints.source(name, work))
    title = f"{checkpoints.short_name(name)}, quality"
    table = Table(title, "Weights", "MB", "Perplexity", "KL", "Same top token")
    perplexity = models.evaluate(reference, text).perplexity
    table.add(["float32", f"{reference.weight_bytes / 1e6:.1f}", f"{perplexity:.2f}", "", ""])

    def add(label: str, lm: models.LanguageModel) -> None:
        score = models.evaluate(lm, text, reference)
        figures = f"{score.perplexity:.2f}", f"{score.kl:.4f}", f"{score.top1:.1%}"
        table.add([label, f"{lm.weight_bytes / 1e6:.1f}", *figures])

    for recipe in RECIPES:
        add(recipe, models.load(checkpoints.quantized(name, recipe, work)))
    unrounded = Format("int4", activations="float")
    add("int4, float activations", models.quantize(checkpoints.source(name, work), unrounded))


def against_size(
    name: str, text: Path, calibration: Path, work: Path, picture: Path | None
) -> None:
    """Budgets, which use no data, beside llama.cpp's types with an importance matrix."""
    source, title = checkpoints.source(name, work), checkpoints.short_name(name)
    table = Table(f"{title}, KL against size", "Recipe", "MB", "KL")
    ours: dict[str, tuple[float, float]] = {}
    theirs: dict[str, tuple[float, float]] = {}

    def add(points: dict[str, tuple[float, float]], label: str, size: int, kl: float) -> None:
        points[label] = size / 1e6, kl
        table.add([label, f"{size / 1e6:.1f}", f"{kl:.4f}"])

    reference, content = models.load(source), text.read_text("utf-8-sig")
    for bits, folder in zip(SIZES, checkpoints.budgeted(name, SIZES, work), strict=True):
        lm = models.load(folder)
        add(ours, f"{bits} bits", lm.weight_bytes, models.evaluate(lm, content, reference).kl or 0)
    judge = llama_tools.Judge(source, text, work)
    importance = judge.importance_matrix(calibration)
    for kind in THEIR_TYPES:
        path = llama_tools.ON_PATH.quantize(
            judge.half, work / "model.gguf", kind, "--imatrix", importance
        )
        size = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
        add(theirs, kind, size, judge.score(path).kl)
    if picture:
        chart.draw_quality(ours, theirs, title, picture)


def transfer(text: str, data: Path, work: Path) -> None:
    """The same recipes on other models, and on kinds of text that nothing was tuned on."""
    (reviews,) = encoders.columns(data / "sst2-dev.tsv", "sentence")
    others = {
        "On Python's `argparse.py`": inspect.getsource(argparse),
        "On SST-2's film reviews": "\n".join(reviews),
    }
    table = Table("Other models and texts", "Model", "Recipe", "Weights, MB", "KL", *others)
    for name in OTHER_MODELS:
        reference = models.load(name)
        for recipe in ("int4", checkpoints.DEFAULT):
            lm = models.load(checkpoints.quantized(name, recipe, work))
            scores = [models.evaluate(lm, text, reference)]
            scores += [models.evaluate(lm, each, reference, chunks=4) for each in others.values()]
            figures = f"{lm.weight_bytes / 1e6:.1f}", *(f"{score.kl:.3f}" for score in scores)
            table.add([checkpoints.short_name(name), recipe, *figures])
