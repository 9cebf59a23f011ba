"""What each recipe costs in quality, by the method of `bitfold eval`."""

from pathlib import Path

from benchmarks import checkpoints
from benchmarks.measure import Table
from bitfold import Format, models

RECIPES = ("int8", "nl4", "int4", "int4 gptq", checkpoints.DEFAULT)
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
