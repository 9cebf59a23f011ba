"""The commands: each parses its arguments, calls the library, and prints."""

import contextlib
import dataclasses
import enum
import importlib.util
import math
import os
import re
import resource
import sys
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import jax
import typer

import bitfold
from bitfold import models, ops
from bitfold.cli import distillation, plotting, vectors
from bitfold.cli import generation_flags as flags
from bitfold.cli.console import note, show, size, table, write
from bitfold.cli.conversation import converse
from bitfold.cli.demo import Demo
from bitfold.errors import InputError, MissingPackageError
from bitfold.formats.format import weight_spelling
from bitfold.io.paths import expanded
from bitfold.io.scratch import check_room
from bitfold.models import base
from bitfold.models.checkpoint.folders import check_destination
from bitfold.models.checkpoint.hub import locate
from bitfold.models.checkpoint.opening import Checkpoint
from bitfold.models.compress.recipes import DEFAULT_BUDGET, open_float
from bitfold.models.evaluation.quality import read_text
from bitfold.models.generation.completions import read_defaults
from bitfold.models.generation.engine import BATCH_SIZES, Engine
from bitfold.models.inputs.text_files import decoded_lines
from bitfold.models.language_model import unwrap
from bitfold.ops.backends.native import format_obstacle
from bitfold.progress_bars import progress_bar

app = typer.Typer(
    help="Quantize language models and encoders to 2-8 bits, and run them faster.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A folder, a GGUF file or a Hugging Face hub name.")
]
CalibrationOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="UTF-8 text or JSON Lines to calibrate on, or a folder of images for an image model.",
    ),
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace DIR if bitfold wrote it.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


class MethodName(enum.StrEnum):
    RTN = "rtn"
    AWQ = "awq"
    GPTQ = "gptq"


class ExportFormat(enum.StrEnum):
    GGUF = "gguf"
    COMPRESSED_TENSORS = "compressed-tensors"
    SAVEDMODEL = "savedmodel"
    STABLEHLO = "stablehlo"


class ExportTarget(enum.StrEnum):
    GGUF = "gguf"
    COMPRESSED_TENSORS = "compressed-tensors"


@app.command()
def demo(
    model: ModelArgument = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quick: Annotated[bool, typer.Option("--quick", help="Stop after plain int4.")] = False,
    as_json: Json = False,
) -> None:
    """Show size, quality and speed in float, in plain int4, and with the default recipe."""
    stages: list[tuple[str, bitfold.Format | bitfold.Budget, str]] = [
        ("int4", bitfold.Format("int4"), "to plain int4, which needs no data"),
        ("default", DEFAULT_BUDGET, "by the default recipe, which takes some minutes"),
    ]
    comparison = Demo(model)
    for name, format, how in stages[:1] if quick else stages:
        note(f"Quantizing {model} {how}.")
        text = comparison.compare(name, format)
        if not as_json:
            write(text)
    if as_json:
        show(as_json, comparison.result, "")


@app.command()
def quantize(
    model: ModelArgument,
    out: Out,
    to: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT",
            help="One format for all matrices, such as int4, nl4 or int3/g128/rotated. The "
            "vocabulary table is int8.",
        ),
    ] = None,
    bits_per_weight: Annotated[
        float | None,
        typer.Option(
            metavar="B",
            help="A size from 2.1 to 8.5, within which each weight's format is chosen. Without "
            f"--to, the default is {DEFAULT_BUDGET.bits_per_weight}.",
        ),
    ] = None,
    method: Annotated[
        MethodName | None,
        typer.Option(case_sensitive=False, help="The default is rtn with --to, and else gptq."),
    ] = None,
    calibration: CalibrationOption = None,
    target: Annotated[
        ExportTarget | None,
        typer.Option(case_sensitive=False, help="Keep to the formats that this export holds."),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Quantize a float model into a folder that stands alone."""
    if to is not None and bits_per_weight is not None:
        raise InputError("--to fixes the format and --bits-per-weight chooses it. Give only one.")
    budget = DEFAULT_BUDGET if bits_per_weight is None else bitfold.Budget(bits_per_weight)
    format = budget if to is None else bitfold.Format.parse(to)
    out = expanded(out)
    check_destination(out, overwrite)
    source = locate(model)
    original = open_float(source).model
    if not isinstance(original, models.ImageEncoder):
        original.tokenizer.encode("")  # Without one, the folder would be of no use to the commands.
    bits = format.bits if isinstance(format, bitfold.Format) else format.bits_per_weight
    check_room(out, int(original.weight_bytes * bits / original.bits_per_weight))
    _note_slow_formats([format] if isinstance(format, bitfold.Format) else [])
    start = time.perf_counter()
    with progress_bar("Quantizing") as progress:
        lm = models.quantize(
            source,
            format,
            method=method and method.value,
            calibration=calibration,
            target=target and target.value,
            progress=progress,
        )
        models.save(out, lm, overwrite=overwrite)
    seconds = time.perf_counter() - start
    result = _footprint(lm) | {"seconds": seconds, "path": str(out)}
    show(as_json, result, f"Wrote {out} in {seconds:.1f} s: {_footprint_text(lm)}")


@app.command()
def tune(
    model: ModelArgument,
    reference: Annotated[str, typer.Option(metavar="MODEL", help="Its float original.")],
    out: Out,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to use, in place of its own.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="How long. The default is 20.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="How many steps, instead.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Distil a quantized language model against its original. It resumes if interrupted."""
    if minutes is not None and steps is not None:
        raise InputError("--minutes and --steps both say when to stop. Give only one.")
    out = expanded(out)
    check_destination(out, overwrite)
    scores = distillation.tune(
        model, reference, out, overwrite, text, 20 if minutes is None else minutes, steps
    )
    summary = "KL on unseen text of the original's went from {kl_before:.4f} to {kl:.4f}"
    show(as_json, scores | {"path": str(out)}, f"Wrote {out}: {summary.format(**scores)}")


@app.command("eval")
def evaluate(
    model: ModelArgument,
    text: Annotated[
        Path, typer.Option(metavar="FILE", help="The UTF-8 text or JSON Lines to score.")
    ],
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to measure the divergence from.")
    ] = None,
    chunks: Annotated[int, typer.Option(min=1, help="How many chunks to score.")] = 16,
    context: Annotated[int, typer.Option(min=4, help="The tokens in a chunk.")] = 512,
    as_json: Json = False,
) -> None:
    """Measure perplexity, and divergence from a reference."""
    content = read_text(expanded(text), chunks, context)
    lm, original = models.load(model), None if reference is None else models.load(reference)
    with progress_bar("Scoring") as progress:
        scores = models.evaluate(
            lm, content, original, chunks=chunks, context=context, progress=progress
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


@app.command()
def generate(
    context: typer.Context,
    model: ModelArgument,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="A text, or - for standard input.")
    ],
    max_tokens: Annotated[int, typer.Option(min=1, help="The most new tokens.")] = 256,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = None,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the chat template.")] = False,
    top_k: flags.TopK = None,
    top_p: flags.TopP = 1.0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    presence_penalty: flags.PresencePenalty = 0.0,
    frequency_penalty: flags.FrequencyPenalty = 0.0,
    stop: flags.Stop = None,
    system: flags.System = None,
    template_option: flags.TemplateOption = None,
    model_defaults: flags.ModelDefaults = False,
    cache: flags.CacheType = None,
    tools: flags.Tools = None,
    logprobs: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Adds logprobs and the top N to --json.")
    ] = None,
    drafts: flags.Drafts = False,
    as_json: Json = False,
) -> None:
    """Answer a chat prompt, or continue a text."""
    if prompt == "-":
        prompt = "".join(decoded_lines(sys.stdin.buffer, "Standard input")).removesuffix("\n")
    if logprobs is not None and not as_json:
        raise InputError("--logprobs are shown only with --json. Add that.")
    if system is not None and raw:
        raise InputError("--system needs the chat template, which --raw skips. Give only one.")
    options, lm = flags.given_options(context), _load(model)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    pieces = models.stream(
        lm, prompt if system is None else messages, cache=cache, drafts=drafts, **options
    )
    for piece in pieces:
        if not as_json:
            write(piece, end="")
    assert pieces.completion is not None
    show(as_json, dataclasses.asdict(pieces.completion), "")
    if pieces.completion.ended_by == "context":
        note(f"Stopped: the model's context of {lm.config.context} tokens is full.")


@app.command()
def chat(
    context: typer.Context,
    model: ModelArgument,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most in an answer.")] = None,
    temperature: flags.Temperature = 0.0,
    seed: flags.Seed = None,
    top_k: flags.TopK = None,
    top_p: flags.TopP = 1.0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    presence_penalty: flags.PresencePenalty = 0.0,
    frequency_penalty: flags.FrequencyPenalty = 0.0,
    stop: flags.Stop = None,
    system: flags.System = None,
    template_option: flags.TemplateOption = None,
    model_defaults: flags.ModelDefaults = False,
    cache: flags.CacheType = None,
    memory: flags.Memory = 4.0,
    drafts: flags.Drafts = True,
) -> None:
    """Talk with a model, a line at a time."""
    options, lm = flags.given_options(context), _load(model)
    defaults = {"max_tokens": lm.config.context} | (read_defaults(lm) if model_defaults else {})
    converse(lm, Engine.serving(lm, 1, memory * 1e9, cache, drafts), system, defaults | options)


@app.command()
def serve(
    context: typer.Context,
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = 8080,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="BITFOLD_API_KEY", help="What clients must send."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name, if not MODEL.")] = None,
    slots: Annotated[
        int, typer.Option(min=1, max=max(BATCH_SIZES), help="The texts written at once.")
    ] = 4,
    queue: Annotated[int, typer.Option(min=0, help="How many more may wait.")] = 64,
    memory: flags.Memory = 4.0,
    temperature: flags.Temperature = 1.0,
    top_k: flags.TopK = None,
    top_p: flags.TopP = 1.0,
    min_p: flags.MinP = 0.0,
    repetition_penalty: flags.RepetitionPenalty = 1.0,
    presence_penalty: flags.PresencePenalty = 0.0,
    frequency_penalty: flags.FrequencyPenalty = 0.0,
    stop: flags.Stop = None,
    system: flags.System = None,
    template_option: flags.TemplateOption = None,
    model_defaults: flags.ModelDefaults = False,
    cache: flags.CacheType = None,
    drafts: flags.Drafts = True,
) -> None:
    """Serve a model through OpenAI's API."""
    if not all(map(importlib.util.find_spec, ("pydantic", "starlette", "uvicorn"))):
        raise MissingPackageError("The server needs more packages: pip install 'bitfold[serve]'.")
    from bitfold.serving.application import Api, Server

    defaults, loaded = flags.given_options(context), models.load(model)
    _note_slow_formats(w.format for w in loaded.params.values() if isinstance(w, bitfold.QArray))
    defaults |= {"system": system} if system else {}
    if defaults or cache:  # These are for a language model alone.
        lm = unwrap(loaded)
        defaults = (read_defaults(lm) if defaults.pop("model_defaults", False) else {}) | defaults
    api = Api(
        loaded,
        name or model,
        api_key=api_key,
        slots=slots,
        queue=queue,
        memory=memory * 1e9,
        cache=cache,
        drafts=drafts,
        defaults=defaults,
    )
    with contextlib.closing(api):
        server = Server(api, host, port)
        note(f"Serving {api.name} at {server.url}/v1, with a context of {api.context} tokens.")
        server.listen()


@app.command()
def embed(
    model: ModelArgument,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 lines to read, not standard input.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A .npy file to write, not standard output.")
    ] = None,
) -> None:
    """Write a vector for each line of text, as one JSON list on each line."""
    with expanded(text).open("rb") if text else contextlib.nullcontext(sys.stdin.buffer) as file:
        lines = decoded_lines(file, text or "Standard input")
        vectors.write_vectors(model, lines, out and expanded(out))


@app.command()
def bench(
    model: ModelArgument,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The tokens to prefill.")] = 256,
    new_tokens: Annotated[int, typer.Option(min=1, help="The tokens to decode.")] = 64,
    as_json: Json = False,
) -> None:
    """Measure prefill and decoding speed, each from an empty cache."""
    lm = models.load(model)
    with progress_bar("Timing") as progress:
        speed = models.bench(lm, prompt_tokens, new_tokens, progress=progress)
    peak = _peak_memory()
    rows = [
        (f"prefill of {prompt_tokens}", f"{speed.prefill_tokens_per_s:.1f} tokens/s"),
        (f"decoding of {new_tokens}", f"{speed.decode_tokens_per_s:.1f} tokens/s"),
        ("peak memory", size(peak)),
    ]
    show(as_json, dataclasses.asdict(speed) | {"peak_rss_bytes": peak}, table(rows, "<<"))


@app.command()
def inspect(model: ModelArgument, as_json: Json = False) -> None:
    """List a model's tensors, with their formats, sizes and relative errors."""
    lm = Checkpoint(locate(model)).model
    weights, rows = [], [("tensor", "inputs x outputs", "format", "size", "error", "kernel")]
    errors = dict(lm.errors)
    for name, w in lm.params.items():
        packed, error = isinstance(w, bitfold.QArray), errors.get(name)
        format, kernel = (
            (weight_spelling(w.format), ops.kernel_for(w.format)) if packed else (w.dtype.name, "")
        )
        weights.append(
            {"name": name, "shape": w.shape, "format": format, "bytes": w.nbytes, "error": error}
        )
        shape, share = " x ".join(map(str, w.shape)), "" if error is None else f"{error:.1%}"
        rows.append((name, shape, format, size(w.nbytes), share, kernel))
    count = sum(math.prod(w.shape) for w in lm.params.values())
    summary = f"{lm.config.family}, {count:,} weights: {_footprint_text(lm)}"
    show(as_json, _footprint(lm) | {"weights": weights}, f"{table(rows, '<><>><')}\n\n{summary}")


@app.command()
def audit(model: ModelArgument, as_json: Json = False) -> None:
    """Show the types that each product is compiled to. Any finding makes the exit status 1."""
    loaded = models.load(model)
    result = bitfold.audit(loaded, *loaded.example)
    parts = {
        name: [vars(each) | {"source": str(each.source)} for each in items]
        for name, items in vars(result).items()
    }
    show(as_json, parts, str(result))
    raise typer.Exit(1 if result.findings else 0)


@app.command()
def plot(
    model: ModelArgument,
    out: Annotated[Path, typer.Option(metavar="PATH", help="The PNG or SVG file to write.")],
    bits_per_weight: Annotated[
        list[float] | None,
        typer.Option(metavar="B", help="A size to try. Repeat it. The default is 3, 4, 5 and 6."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="UTF-8 text to score, in place of its own.")
    ] = None,
    calibration: CalibrationOption = None,
    as_json: Json = False,
) -> None:
    """Quantize a language model to several sizes, and plot KL divergence against size."""
    budgets = [bitfold.Budget(bits) for bits in sorted(set(bits_per_weight or (3, 4, 5, 6)))]
    out = expanded(out)
    points = plotting.plot(model, budgets, text, calibration, out)
    rows = [("bits a weight", "size", "KL")]
    rows += [(f"{p.bits_per_weight:.2f}", size(p.weight_bytes), f"{p.kl:.4f}") for p in points]
    result = {"path": str(out), "points": [point._asdict() for point in points]}
    show(as_json, result, f"{table(rows, '>>>')}\n\nWrote {out}")


@app.command()
def export(
    model: ModelArgument,
    format: Annotated[ExportFormat, typer.Option(case_sensitive=False, help="The kind of file.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The file or new folder to write.")],
    as_json: Json = False,
) -> None:
    """Write a model for llama.cpp, transformers and vLLM, TensorFlow, or JAX alone."""
    source, out = locate(model), expanded(out)
    with progress_bar("Exporting") as progress:
        match format:
            case ExportFormat.GGUF:
                models.export_gguf(out, source, progress=progress)
            case ExportFormat.COMPRESSED_TENSORS:
                models.export_compressed_tensors(out, source, progress=progress)
            case ExportFormat.SAVEDMODEL:
                os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # It greets on stderr.
                os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
                models.export_savedmodel(out, source)
            case ExportFormat.STABLEHLO:
                models.export_stablehlo(out, source)
    written = sum(file.stat().st_size for file in (out, *out.rglob("*")) if file.is_file())
    show(as_json, {"path": str(out), "bytes": written}, f"Wrote {out}: {format}, {size(written)}")


@app.command()
def info(as_json: Json = False) -> None:
    """Show the versions, and the kernels and threads in use."""
    result = {
        "version": bitfold.__version__,
        "jax": jax.__version__,
        "kernels": ops.kernels(),
        "threads": ops.threads(),
    }
    show(as_json, result, table([(key, str(value)) for key, value in result.items()], "<<"))


def _load(model: str) -> models.LanguageModel:
    lm = unwrap(models.load(model))
    _note_slow_formats(w.format for w in lm.params.values() if isinstance(w, bitfold.QArray))
    return lm


def _note_slow_formats(formats: Iterable[bitfold.Format]) -> None:
    """The library warns only while it compiles, and the commands keep their compiled programs."""
    warnings.filterwarnings("ignore", ".* runs slowly, in plain JAX: the kernels need groups")
    for format in dict.fromkeys(formats):
        if format_obstacle(format):
            note(f"warning: {format} runs slowly, in {ops.kernel_for(format)}.")


def _footprint(lm: base.Model) -> dict[str, object]:
    return {"weight_bytes": lm.weight_bytes, "bits_per_weight": lm.bits_per_weight}


def _footprint_text(lm: base.Model) -> str:
    return f"{size(lm.weight_bytes)}, {lm.bits_per_weight:.2f} bits a weight"


def _peak_memory() -> int:
    if sys.platform == "linux":  # There, `getrusage` can report the peak of the parent process.
        [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return 1024 * int(kilobytes)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
