"""The commands that measure or describe a model."""

import dataclasses
import math
import re
import resource
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

import bitfold
from bitfold.cli.commands.common import (
    Json,
    LoraOption,
    ModelArgument,
    footprint,
    footprint_text,
    load,
)
from bitfold.cli.console import note, show
from bitfold.io.paths import expanded
from bitfold.printing import table
from bitfold.progress_bars import progress_bar


def evaluate(
    model: ModelArgument,
    text: Annotated[
        Path, typer.Option(metavar="FILE", help="The text, JSON Lines or CSV to score.")
    ],
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to measure the divergence from.")
    ] = None,
    chunks: Annotated[int, typer.Option(min=1, help="How many chunks to score.")] = 16,
    context: Annotated[int, typer.Option(min=4, help="The tokens in a chunk.")] = 512,
    cache: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Round keys and values as this KV cache does."),
    ] = None,
    lora: LoraOption = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity, and divergence from a reference."""
    from bitfold import models
    from bitfold.models.evaluation.quality import read_text

    content = read_text(expanded(text), chunks, context)
    lm, original = load(model, lora), None if reference is None else models.load(reference)
    with progress_bar("Scoring") as progress:
        scores = models.evaluate(
            lm, content, original, chunks=chunks, context=context, cache=cache, progress=progress
        )
    if scores.chunks < chunks:
        note(f"The text fills only {scores.chunks} of the {chunks} chunks.")
    rows = [("perplexity", f"{scores.perplexity:.3f}"), ("tokens scored", str(scores.tokens))]
    if original is not None:
        rows += [
            ("reference perplexity", f"{scores.reference_perplexity:.3f}"),
            ("KL divergence", f"{scores.kl:.4f} nats"),
            ("same top token", f"{scores.top1:.1%}"),
        ]
    result = {key: value for key, value in vars(scores).items() if value is not None}
    show(as_json, result, table(rows, "<<"))


def bench(
    model: ModelArgument,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The tokens to prefill.")] = 256,
    new_tokens: Annotated[int, typer.Option(min=1, help="The tokens to decode.")] = 64,
    lora: LoraOption = None,
    as_json: Json = False,
) -> None:
    """Measure prefill and decoding speed, each from an empty cache."""
    from bitfold import models

    lm = load(model, lora)
    with progress_bar("Timing") as progress:
        speed = models.bench(lm, prompt_tokens, new_tokens, progress=progress)
    peak = _peak_memory()
    rows = [
        (f"prefill of {prompt_tokens}", f"{speed.prefill_tokens_per_s:.1f} tokens/s"),
        (f"decoding of {new_tokens}", f"{speed.decode_tokens_per_s:.1f} tokens/s"),
        ("peak memory", filesize.decimal(peak)),
    ]
    show(as_json, dataclasses.asdict(speed) | {"peak_rss_bytes": peak}, table(rows, "<<"))


def inspect(model: ModelArgument, as_json: Json = False) -> None:
    """List a model's tensors, with their formats, sizes and relative errors."""
    from bitfold.formats.tiers import spelling
    from bitfold.models.checkpoint.hub import locate
    from bitfold.models.checkpoint.opening import Checkpoint
    from bitfold.ops.matmul import kernel_for
    from bitfold.transform.hooks.hooked import Packed, without_hooks
    from bitfold.transform.hooks.low_rank import LowRank

    lm = Checkpoint(locate(model)).model
    weights, rows = [], [("tensor", "inputs x outputs", "format", "size", "error", "kernel")]
    errors = dict(lm.errors)
    for name, w in lm.params.items():
        packed, error = isinstance(w, Packed), errors.get(name)
        format, kernel = (
            (spelling(without_hooks(w)), kernel_for(w.format)) if packed else (w.dtype.name, "")
        )
        format += f" + LoRA of rank {w.rank}" if isinstance(w, LowRank) else ""
        weights.append(
            {"name": name, "shape": w.shape, "format": format, "bytes": w.nbytes, "error": error}
        )
        shape, share = " x ".join(map(str, w.shape)), "" if error is None else f"{error:.1%}"
        rows.append((name, shape, format, filesize.decimal(w.nbytes), share, kernel))
    count = sum(math.prod(w.shape) for w in lm.params.values())
    summary = f"{lm.config.family}, {count:,} weights: {footprint_text(lm)}"
    show(as_json, footprint(lm) | {"weights": weights}, f"{table(rows, '<><>><')}\n\n{summary}")


def audit(model: ModelArgument, as_json: Json = False) -> None:
    """Show the types that each product is compiled to. Any finding makes the exit status 1."""
    from bitfold import models

    loaded = models.load(model)
    result = bitfold.audit(loaded, *loaded.example)
    parts = {
        name: [vars(each) | {"source": str(each.source)} for each in items]
        for name, items in vars(result).items()
    }
    show(as_json, parts, str(result))
    raise typer.Exit(1 if result.findings else 0)


def info(as_json: Json = False) -> None:
    """Show the versions, and the kernels and threads in use."""
    import jax

    from bitfold.ops.backends.cpu import threads
    from bitfold.ops.backends.dispatch import kernels

    result = {
        "version": bitfold.__version__,
        "jax": jax.__version__,
        "kernels": kernels(),
        "threads": threads(),
    }
    show(as_json, result, table([(key, str(value)) for key, value in result.items()], "<<"))


def _peak_memory() -> int:
    if sys.platform == "linux":  # There, `getrusage` can report the peak of the parent process.
        [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
