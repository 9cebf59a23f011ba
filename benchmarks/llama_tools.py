"""llama.cpp's own tools for quantizing and scoring, or a fork's."""

import dataclasses
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bitfold import models
from bitfold.models.compress import corpus
from bitfold.ops.backends.cpu import threads

CHUNKS = 16


class Score(NamedTuple):
    perplexity: float
    kl: float


@dataclasses.dataclass(frozen=True)
class Tools:
    """The programs in a folder, or else those on the path."""

    folder: Path | None = None

    def program(self, name: str) -> Path:
        return Path(self.folder or "", name)

    def types_among(self, kinds: Sequence[str]) -> list[str]:
        usage = run(self.program("llama-quantize"), "--help", check=False)  # Its status is 1.
        return [kind for kind in kinds if kind in usage.split()]

    def quantize(self, source: Path, path: Path, kind: str, *options: object) -> Path:
        run(self.program("llama-quantize"), *options, source, path, kind)
        return path

    def perplexity(self, path: Path, text: Path, chunks: int) -> float:
        report = self.perplexity_report(path, text, chunks)
        return float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0])

    def perplexity_report(self, path: Path, text: Path, chunks: int, *options: object) -> str:
        sizes = "-c", 512, "--chunks", chunks, "-t", threads()
        return run(self.program("llama-perplexity"), "-m", path, "-f", text, *sizes, *options)


ON_PATH = Tools()


class Judge:
    """Scores GGUF files of one model on a text, against its F16 file."""

    def __init__(
        self, source: str, text: Path, work: Path, tools: Tools = ON_PATH, chunks: int = CHUNKS
    ) -> None:
        self.half, self._source, self._text, self._work = work / "f16.gguf", source, text, work
        self._tools, self._chunks = tools, chunks
        self._base = "--kl-divergence-base", work / "f16.logits"
        models.export_gguf(self.half, source, overwrite=True, allow_changes=True)
        tools.perplexity_report(self.half, text, chunks, *self._base)

    def score(self, path: Path) -> Score:
        options = *self._base, "--kl-divergence"
        report = self._tools.perplexity_report(path, self._text, self._chunks, *options)
        figures = (re.findall(rf"Mean +{key} *: +([\d.]+)", report) for key in (r"PPL\(Q\)", "KLD"))
        return Score(*(float(found[0]) for found in figures))

    def importance_matrix(self, calibration: Path) -> Path:
        """llama.cpp gets the very tokens that bitfold would draw from the text."""
        drawn, matrix = self._work / "drawn.txt", self._work / "importance.gguf"
        original = models.load(self._source)
        ids = corpus.from_file(original, calibration)
        drawn.write_text(original.tokenizer.decode(ids.ravel()), "utf-8")
        options = "-f", drawn, "-o", matrix, "--no-ppl", "-t", threads()
        run(self._tools.program("llama-imatrix"), "-m", self.half, *options)
        return matrix


def run(*command: object, check: bool = True) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=check, errors="replace"
    )
    return done.stdout + done.stderr
