"""What each recipe costs in quality, by the method of `bitfold eval`."""

import argparse
import inspect
from pathlib import Path

from benchmarks import checkpoints, encoders
from benchmarks.measure import Table
from bitfold import Format, models

RECIPES = ("int8", "nl4", "int4", "int4 gptq", checkpoints.DEFAULT)
OTHER_MODELS = ("HuggingFaceTB/SmolLM2-360M-Instruct", "openai-community/gpt2")
SIZES = (3.5, 5.35, 6.18)  # For SmolLM2-135M, the last two are the sizes of Q4_0 and Q4_K_M.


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
    for bits, folder in zip(SIZES, checkpoints.budgeted(name, SIZES, work), strict=True):
        add(f"{bits} bits a weight", models.load(folder))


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
