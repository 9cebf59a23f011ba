"""Decoding and prefill, against llama.cpp on the same weights and against float32 JAX."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.limits import Limits
from benchmarks.measure import Table, race
from benchmarks.peers import LlamaCpp
from bitfold import QArray, models
from bitfold.ops.backends.cpu import threads

NEW_TOKENS, SHORT_PROMPT, PROMPT = 64, 64, 256
DECODE, PREFILL = "decode", f"prefill {PROMPT}"


@dataclasses.dataclass(frozen=True)
class Result:
    model: str
    format: str
    task: str
    tokens_per_s: dict[str, float]


def compare(
    names: Sequence[str], work: Path, limits: Limits, rounds: int, long: int
) -> list[Result]:
    table = Table(
        "Language models, tokens a second",
        *("Model", "Weights", "Task", "bitfold", "llama.cpp", "JAX float32"),
        *("To llama.cpp", "To float32", "Share of the limit"),
    )
    results = []
    for name in names:
        for format in ("int4", "int8"):
            folder = checkpoints.quantized(name, format, work)
            lm = models.load(folder)
            float_lm = models.load(checkpoints.source(name, work)) if format == "int4" else None
            peers = peers_for(checkpoints.exported(folder), max(long, PROMPT) + NEW_TOKENS)
            tasks = [(DECODE, NEW_TOKENS, 0), (PREFILL, PROMPT, None)]
            if format == "int4":
                tasks.insert(1, (f"prefill {SHORT_PROMPT}", SHORT_PROMPT, None))
            if format == "int4" and long:
                tasks += [
                    (f"prefill {long}", long, None),
                    (f"decode after {long}", NEW_TOKENS, long),
                ]
            for task, tokens, context in tasks:
                short = max(tokens, context or 0) <= PROMPT
                own_float = float_lm if task in (DECODE, PREFILL) else None
                own_rounds = rounds if short else max(1, rounds // 3)
                found = speeds(lm, own_float, peers, tokens, context, own_rounds)
                results.append(Result(checkpoints.short_name(name), format, task, found))
                share = f"{_share(lm, task, found['bitfold'], limits):.0%}" if short else ""
                table.add([*_cells(results[-1]), share])
    return results


def compare_widths(name: str, work: Path, rounds: int) -> None:
    formats = [*(f"int{bits}" for bits in range(2, 9)), "nl4", "nf4", "mxfp4"]
    formats += [*(f"trellis{bits}/row/rotated" for bits in range(2, 6)), checkpoints.DEFAULT]
    lms = {format: models.load(checkpoints.quantized(name, format, work)) for format in formats}
    decode = race({f: partial(models.time_decode, lm, NEW_TOKENS) for f, lm in lms.items()}, rounds)
    prefill = race({f: partial(models.time_prefill, lm, PROMPT) for f, lm in lms.items()}, rounds)
    title = f"{checkpoints.short_name(name)} in each format, speed relative to int4"
    table = Table(title, "Format", "MB", "Decode", "Prefill")
    for format, lm in lms.items():
        ratios = [f"{seconds['int4'] / seconds[format]:.2f}" for seconds in (decode, prefill)]
        table.add([format, f"{lm.weight_bytes / 1e6:.1f}", *ratios])


def peers_for(gguf: Path, context: int) -> list[LlamaCpp]:
    """Which of llama.cpp's two kinds of attention is faster depends on the task."""
    return [LlamaCpp(gguf, threads(), context, flash) for flash in (False, True)]


def speeds(
    lm: models.LanguageModel,
    float_lm: models.LanguageModel | None,
    peers: list[LlamaCpp],
    tokens: int,
    context: int | None,
    rounds: int,
) -> dict[str, float]:
    """Returns tokens a second: of decoding after `context` tokens, or else of prefill."""
    ours = {"bitfold": lm} | ({"JAX float32": float_lm} if float_lm else {})
    if context is None:
        timers = {who: partial(models.time_prefill, m, tokens) for who, m in ours.items()}
        theirs = [partial(peer.time_prefill, tokens) for peer in peers]
    else:
        timers = {
            w: partial(models.time_decode, m, tokens, context=context) for w, m in ours.items()
        }
        theirs = [partial(peer.time_decode, tokens, context) for peer in peers]
    seconds = race({**timers, **{f"peer {i}": timer for i, timer in enumerate(theirs)}}, rounds)
    seconds["llama.cpp"] = min(seconds.pop(f"peer {i}") for i in range(len(peers)))
    return {who: tokens / time for who, time in seconds.items()}


def _share(lm: models.LanguageModel, task: str, tokens_per_s: float, limits: Limits) -> float:
    if task == DECODE:  # Every weight is read once a token.
        return tokens_per_s * lm.weight_bytes / limits.bytes_per_s
    tables = lm.config.embedding, lm.config.head
    matrices = [w for name, w in lm.params.items() if isinstance(w, QArray) and name not in tables]
    return tokens_per_s * 2 * sum(w.size for w in matrices) / limits.int8_ops_per_s


def _cells(result: Result) -> list[str]:
    ours, *others = map(result.tokens_per_s.get, ("bitfold", "llama.cpp", "JAX float32"))
    speeds = [f"{speed:.0f}" if speed else "" for speed in (ours, *others)]
    ratios = [f"{ours / other:.2f}" if ours and other else "" for other in others]
    return [result.model, result.format, result.task, *speeds, *ratios]
