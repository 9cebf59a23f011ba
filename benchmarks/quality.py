"""What each format costs in quality, by the method of `bitfold eval`."""

from pathlib import Path

from benchmarks import checkpoints
from benchmarks.measure import Table
from bitfold import Format, models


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

    for format in ("int8", "int6", "int5", "nl4", "nf4", "int4", "mxfp4", "int3"):
        add(format, models.load(checkpoints.quantized(name, format, work)))
    unrounded = Format("int4", activations="float")
    add("int4, float activations", models.quantize(checkpoints.source(name, work), unrounded))
