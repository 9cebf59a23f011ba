"""Exported and imported GGUF files, scored by llama.cpp's own tools and by `bitfold eval`."""

import warnings
from pathlib import Path

from benchmarks import checkpoints, llama_tools
from benchmarks.measure import Table
from bitfold import Budget, models
from bitfold.io.export_targets import GGUF_TWINS

THEIR_TYPES = "Q4_K_M", "Q3_K_M", "Q4_1", "IQ4_XS"


def compare(name: str, text: Path, calibration: Path, work: Path) -> None:
    source, title = checkpoints.source(name, work), checkpoints.short_name(name)
    content, judge = text.read_text("utf-8-sig"), llama_tools.Judge(source, text, work)
    columns = "MB", "KL", "llama.cpp's perplexity", "bitfold's", "Difference"
    table = Table(f"{title}, GGUF", "File", *columns)

    def add(label: str, path: Path) -> None:
        theirs, kl = judge.score(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About the types that are converted.
            ours = models.evaluate(models.load(path), content, chunks=llama_tools.CHUNKS).perplexity
        figures = f"{kl:.4f}", f"{theirs:.3f}", f"{ours:.3f}", f"{ours / theirs - 1:+.2%}"
        table.add([label, f"{path.stat().st_size / 1e6:.1f}", *figures])

    path = work / "model.gguf"
    for format, kind in GGUF_TWINS.items():
        if format.endswith("/affine"):  # Those are for reading llama.cpp's own files.
            continue
        models.export_gguf(path, models.quantize(source, format), overwrite=True)
        add(f"bitfold {kind}", path)
    models.export_gguf(
        path,
        models.quantize(source, "int4", method="gptq", calibration=calibration),
        overwrite=True,
    )
    add("bitfold Q4_0, GPTQ", path)
    models.export_gguf(
        path,
        models.quantize(source, Budget(5.35), calibration=calibration, target="gguf"),
        overwrite=True,
    )
    add("bitfold, 5.35 bits for GGUF", path)

    importance = judge.importance_matrix(calibration)
    for kind in ("Q4_0", *THEIR_TYPES):
        llama_tools.ON_PATH.quantize(judge.half, path, kind, "--imatrix", importance)
        add(f"llama-quantize {kind}, importance matrix", path)
