"""Experts, hybrids and K-quant files, against llama.cpp on the same file."""

import dataclasses
from pathlib import Path

from benchmarks import checkpoints, language_models, llama_tools
from benchmarks.language_models import NEW_TOKENS, PROMPT
from benchmarks.measure import Table
from bitfold import QArray, models

MODELS = (checkpoints.MIXTURE, "random-gemma3-1B", "random-qwen3.5-0.8B")
_CHUNKS = 4


def compare_speed(work: Path, rounds: int) -> None:
    columns = "Decode", "llama.cpp", "Ratio", f"Prefill {PROMPT}", "llama.cpp", "Ratio"
    table = Table("Other families, tokens a second", "Model", "File", *columns)
    files = [(name, "Q4_0", _q4_0(name, work)) for name in MODELS]
    files.append((checkpoints.MIXTURE, "Q4_K_M", _q4_k_m(checkpoints.MIXTURE, work)))
    for name, kind, path in files:
        lm, peers = models.load(path), language_models.peers_for(path, PROMPT + NEW_TOKENS)
        cells = [checkpoints.short_name(name), kind]
        for tokens, context in (NEW_TOKENS, 0), (PROMPT, None):
            speeds = language_models.speeds(lm, None, peers, tokens, context, rounds)
            ours, theirs = speeds["bitfold"], speeds["llama.cpp"]
            cells += [f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]
        table.add(cells)


def compare_perplexity(text: Path, work: Path) -> None:
    name, content = checkpoints.MIXTURE, text.read_text("utf-8-sig")
    columns = "MB", "In memory", "bitfold", "llama.cpp", "The same weights in float"
    table = Table(f"{checkpoints.short_name(name)}, perplexity", "File", *columns)
    for kind, path in ("Q4_0", _q4_0(name, work)), ("Q4_K_M", _q4_k_m(name, work)):
        lm = models.load(path)
        ours = models.evaluate(lm, content, chunks=_CHUNKS).perplexity
        exact = models.evaluate(_dequantized(lm), content, chunks=_CHUNKS).perplexity
        scores = ours, llama_tools.ON_PATH.perplexity(path, text, _CHUNKS), exact
        sizes = (f"{size / 1e6:.0f}" for size in (path.stat().st_size, lm.weight_bytes))
        table.add([kind, *sizes, *(f"{score:.3f}" for score in scores)])


def _dequantized(lm: models.LanguageModel) -> models.LanguageModel:
    floats = {n: w.dequantize() if isinstance(w, QArray) else w for n, w in lm.params.items()}
    return dataclasses.replace(lm, params=floats)


def _q4_0(name: str, work: Path) -> Path:
    return checkpoints.exported(checkpoints.quantized(name, "int4", work))


def _q4_k_m(name: str, work: Path) -> Path:
    path = work / f"{checkpoints.short_name(name)}-Q4_K_M.gguf"
    if not path.exists():
        models.export_gguf(
            half := work / "f16.gguf",
            checkpoints.source(name, work),
            overwrite=True,
            allow_changes=True,
        )
        llama_tools.ON_PATH.quantize(half, work / "model.gguf", "Q4_K_M").rename(path)
    return path
