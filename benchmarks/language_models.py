"""Decoding and prefill, against llama.cpp and its forks on the same weights, and float32 JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.limits import Limits
from benchmarks.llama_bench import LlamaBench, Program
from benchmarks.measure import Table, race
from benchmarks.peers import LlamaCpp
from bitfold import QArray, models
from bitfold.ops.backends.cpu import threads

NEW_TOKENS, SHORT_PROMPT, PROMPT = 64, 64, 256
DECODE, PREFILL = "decode", f"prefill {PROMPT}"
LLAMA_CPP, FLOAT = "llama.cpp", "JAX float32"

# For each peer, the ways to run it. The fastest at a task counts.
Peers = Mapping[str, Sequence[LlamaCpp | LlamaBench]]


@dataclasses.dataclass(frozen=True)
class Result:
    model: str
    format: str
    task: str
    tokens_per_s: dict[str, float]


def compare(
    names: Sequence[str],
    programs: Sequence[Program],
    work: Path,
    limits: Limits,
    rounds: int,
    long: Sequence[int],
) -> list[Result]:
    """The first model runs every long context, and the others only the shortest."""
    others = LLAMA_CPP, *(program.name for program in programs), FLOAT
    table = Table(
        "Language models, tokens a second",
        *("Model", "Weights", "Task", "bitfold", *others),
        *(f"To {who}" for who in others),
        "Share of the limit",
    )
    results, long = [], sorted(filter(None, long))
    for name in names:
        for format in ("int4", "int8"):
            folder = checkpoints.quantized(name, format, work)
            lm = models.load(folder)
            float_lm = models.load(checkpoints.source(name, work)) if format == "int4" else None
            tasks = [(DECODE, NEW_TOKENS, 0), (PREFILL, PROMPT, None)]
            if format == "int4":
                tasks.insert(1, (f"prefill {SHORT_PROMPT}", SHORT_PROMPT, None))
                for n in long if name == names[0] else long[:1]:
                    tasks += [(f"prefill {n}", n, None), (f"decode after {n}", NEW_TOKENS, n)]
            gguf = checkpoints.exported(folder)
            for task, tokens, context in tasks:
                length = tokens + (context or 0)
                peers = peers_for(gguf, length, programs)
                own_float = float_lm if task in (DECODE, PREFILL) else None
                own_rounds = rounds if length <= PROMPT else max(1, rounds // 3)
                found = speeds(lm, own_float, peers, tokens, context, own_rounds)
                results.append(Result(checkpoints.short_name(name), format, task, found))
                share = _share(lm, task, found["bitfold"], limits)
                table.add(
                    [*_cells(results[-1], others), f"{share:.0%}" if length <= PROMPT else ""]
                )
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


def peers_for(gguf: Path, context: int, programs: Sequence[Program] = ()) -> Peers:
    others = {program.name: program.runners(gguf) for program in programs}
    return {LLAMA_CPP: LlamaCpp.runners(gguf, threads(), context)} | others


def speeds(
    lm: models.LanguageModel,
    float_lm: models.LanguageModel | None,
    peers: Peers,
    tokens: int,
    context: int | None,
    rounds: int,
) -> dict[str, float]:
    """Returns tokens a second: of decoding after `context` tokens, or else of prefill."""
    ours = {"bitfold": lm} | ({FLOAT: float_lm} if float_lm else {})
    ways = {(who, i): way for who, each in peers.items() for i, way in enumerate(each)}
    if context is None:
        timers = {(who, 0): partial(models.time_prefill, m, tokens) for who, m in ours.items()}
        timers |= {key: partial(way.time_prefill, tokens) for key, way in ways.items()}
    else:
        time_decode = partial(models.time_decode, tokens=tokens, context=context)
        timers = {(who, 0): partial(time_decode, m) for who, m in ours.items()}
        timers |= {key: partial(way.time_decode, tokens, context) for key, way in ways.items()}
    fastest: dict[str, float] = {}
    for (who, _), seconds in race(timers, rounds).items():
        fastest[who] = max(fastest.get(who, 0), tokens / seconds)
    return fastest


def _share(lm: models.LanguageModel, task: str, tokens_per_s: float, limits: Limits) -> float:
    if task == DECODE:  # Every weight is read once a token.
        return tokens_per_s * lm.weight_bytes / limits.bytes_per_s
    tables = lm.config.embedding, lm.config.head
    matrices = [w for name, w in lm.params.items() if isinstance(w, QArray) and name not in tables]
    return tokens_per_s * 2 * sum(w.size for w in matrices) / limits.int8_ops_per_s


def _cells(result: Result, names: Sequence[str]) -> list[str]:
    ours, *others = map(result.tokens_per_s.get, ("bitfold", *names))
    speeds = [f"{speed:.0f}" if speed else "" for speed in (ours, *others)]
    ratios = [f"{ours / other:.2f}" if ours and other else "" for other in others]
    return [result.model, result.format, result.task, *speeds, *ratios]
