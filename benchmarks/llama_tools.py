"""llama.cpp's own tools for quantizing and scoring. They must be on the path."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from bitfold import models
from bitfold.models.compress import corpus
from bitfold.ops.backends.cpu import threads

CHUNKS = 16


class Score(NamedTuple):
    perplexity: float
    kl: float


class Judge:
    """Scores GGUF files of one model on a text, against its F16 file."""

    def __init__(self, source: str, text: Path, work: Path) -> None:
        self.half, self._source, self._text, self._work = work / "f16.gguf", source, text, work
        self._base = "--kl-divergence-base", work / "f16.logits"
        models.export_gguf(self.half, source, overwrite=True, allow_changes=True)
        _perplexity_report(self.half, text, *self._base)

    def score(self, path: Path) -> Score:
        report = _perplexity_report(path, self._text, *self._base, "--kl-divergence")
        figures = (re.findall(rf"Mean +{key} *: +([\d.]+)", report) for key in (r"PPL\(Q\)", "KLD"))
        return Score(*(float(found[0]) for found in figures))

    def importance_matrix(self, calibration: Path) -> Path:
        """llama.cpp gets the very tokens that bitfold would draw from the text."""
        drawn, matrix = self._work / "drawn.txt", self._work / "importance.gguf"
        original = models.load(self._source)
        ids = corpus.from_file(original, calibration)
        drawn.write_text(original.tokenizer.decode(ids.ravel()), "utf-8")
        options = "-f", drawn, "-o", matrix, "--no-ppl", "-t", threads()
        _run("llama-imatrix", "-m", self.half, *options)
        return matrix


def quantize(source: Path, path: Path, kind: str, *options: object) -> Path:
    _run("llama-quantize", *options, source, path, kind)
    return path


def perplexity(path: Path, text: Path, chunks: int) -> float:
    report = _perplexity_report(path, text, chunks=chunks)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0])


def _perplexity_report(path: Path, text: Path, *options: object, chunks: int = CHUNKS) -> str:
    sizes = "-c", 512, "--chunks", chunks, "-t", threads()
    return _run("llama-perplexity", "-m", path, "-f", text, *sizes, *options)


def _run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True, errors="replace"
    )
    return done.stdout + done.stderr
