"""Exported and imported GGUF files, scored by llama.cpp's own tools and by `bitfold eval`."""

import re
import subprocess
import warnings
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.measure import Table
from bitfold import Budget, models, ops
from bitfold.io.export_targets import GGUF_TWINS
from bitfold.models.compress import corpus

CHUNKS = 16
THEIR_TYPES = "Q4_K_M", "Q3_K_M", "Q4_1", "IQ4_XS"


def compare(name: str, text: Path, calibration: Path, work: Path) -> None:
    source, title = checkpoints.source(name, work), checkpoints.short_name(name)
    content, half, logits = text.read_text("utf-8-sig"), work / "f16.gguf", work / "f16.logits"
    models.export_gguf(half, source)
    score = "llama-perplexity", "-f", text, "-c", 512, "--chunks", CHUNKS, "-t", ops.threads()
    _run(*score, "-m", half, "--kl-divergence-base", logits)
    columns = "MB", "KL", "llama.cpp's perplexity", "bitfold's", "Difference"
    table = Table(f"{title}, GGUF", "File", *columns)

    def add(label: str, path: Path) -> None:
        report = _run(*score, "-m", path, "--kl-divergence-base", logits, "--kl-divergence")
        theirs, kl = (
            float(re.findall(rf"Mean +{key} *: +([\d.]+)", report)[0])
            for key in (r"PPL\(Q\)", "KLD")
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # About the types that are converted.
            ours = models.evaluate(models.load(path), content, chunks=CHUNKS).perplexity
        figures = f"{kl:.4f}", f"{theirs:.3f}", f"{ours:.3f}", f"{ours / theirs - 1:+.2%}"
        table.add([label, f"{path.stat().st_size / 1e6:.1f}", *figures])

    path = work / "model.gguf"
    for format, kind in GGUF_TWINS.items():
        models.export_gguf(path, models.quantize(source, format))
        add(f"bitfold {kind}", path)
    models.export_gguf(
        path, models.quantize(source, "int4", method="gptq", calibration=calibration)
    )
    add("bitfold Q4_0, GPTQ", path)
    models.export_gguf(
        path, models.quantize(source, Budget(5.35), calibration=calibration, target="gguf")
    )
    add("bitfold, 5.35 bits for GGUF", path)

    # llama.cpp gets the very tokens that GPTQ drew from the text.
    original, drawn, importance = models.load(source), work / "drawn.txt", work / "importance.gguf"
    ids = corpus.from_file(original, calibration)
    drawn.write_text(original.tokenizer.decode(ids.ravel()), "utf-8")
    _run(
        "llama-imatrix", "-m", half, "-f", drawn, "-o", importance, "--no-ppl", "-t", ops.threads()
    )
    for kind in ("Q4_0", *THEIR_TYPES):
        _run("llama-quantize", "--imatrix", importance, half, path, kind)
        add(f"llama-quantize {kind}, importance matrix", path)


def _run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True, errors="replace"
    )
    return done.stdout + done.stderr
