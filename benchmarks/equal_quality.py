"""The default recipe's speed, against that of each peer's smallest type whose KL is as low."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import checkpoints, language_models, llama_tools
from benchmarks.language_models import LLAMA_CPP, NEW_TOKENS, PROMPT
from benchmarks.llama_bench import Program
from benchmarks.measure import Table
from benchmarks.peers import LlamaCpp
from bitfold import models
from bitfold.ops.backends.cpu import threads

# A peer is asked for those that its `llama-quantize` lists. Only ik_llama.cpp has the second line.
TYPES = ("IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0")
TYPES += ("IQ4_KS", "IQ4_K", "IQ5_KS", "IQ5_K", "Q6_0")
CHUNKS = 8


def compare(
    names: Sequence[str],
    programs: Sequence[Program],
    text: Path,
    calibration: Path,
    work: Path,
    rounds: int,
) -> None:
    speeds = "Decode", "bitfold's speed-up", f"Prefill {PROMPT}", "bitfold's speed-up"
    table = Table("Equal quality, tokens a second", "Model", "Who", "Weights", "MB", "KL", *speeds)
    for name in names:
        if name in checkpoints.RANDOM:
            continue
        lm = models.load(checkpoints.quantized(name, checkpoints.DEFAULT, work))
        content = text.read_text("utf-8-sig")
        kl = models.evaluate(lm, content, models.load(name), chunks=CHUNKS).kl or 0
        rows, peers = {"bitfold": ("The default", lm.weight_bytes, kl)}, {}
        for program in None, *programs:
            who = program.name if program else LLAMA_CPP
            tools = llama_tools.Tools(program and program.path.parent)
            folder = work / f"{checkpoints.short_name(name)}-by-{who}"
            path, its_kl = _smallest_type(name, kl, tools, text, calibration, folder)
            rows[who] = path.stem, path.stat().st_size, its_kl
            peers[who] = (
                program.runners(path) if program else LlamaCpp.runners(path, threads(), PROMPT)
            )
        tasks = (NEW_TOKENS, 0), (PROMPT, None)
        results = [language_models.speeds(lm, None, peers, *task, rounds) for task in tasks]
        for who, (weights, size, its_kl) in rows.items():
            cells = [
                checkpoints.short_name(name),
                who,
                weights,
                f"{size / 1e6:.1f}",
                f"{its_kl:.4f}",
            ]
            for found in results:
                cells += f"{found[who]:.0f}", f"{found['bitfold'] / found[who]:.2f}"
            table.add(cells)


def _smallest_type(
    model: str, max_kl: float, tools: llama_tools.Tools, text: Path, calibration: Path, folder: Path
) -> tuple[Path, float]:
    """Returns the file and its KL, or the largest type's if none is good enough.

    Every type is made, since sizes depend on the model: a type gives way to a larger one in
    matrices whose width its blocks do not divide. `folder` keeps the files and their scores.
    """
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        judge = functools.cache(
            lambda: llama_tools.Judge(model, text, Path(scratch), tools, CHUNKS)
        )
        importance = functools.cache(lambda: judge().importance_matrix(calibration))
        paths = [folder / f"{kind}.gguf" for kind in tools.types_among(TYPES)]
        for path in paths:
            if not path.exists():
                options = "--imatrix", importance()
                draft = tools.quantize(judge().half, Path(scratch, path.name), path.stem, *options)
                draft.rename(path)
        for path in sorted(paths, key=lambda path: path.stat().st_size):
            score = path.with_suffix(".kl")
            if not score.exists():
                score.write_text(str(judge().score(path).kl))
            if (kl := float(score.read_text())) <= max_kl:
                break
    return path, kl
