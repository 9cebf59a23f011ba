"""`bitfold demo`: one model before and after quantizing, with no data set."""

import statistics
import textwrap
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich import filesize

import bitfold
from bitfold.cli.commands.common import Json, ModelArgument
from bitfold.cli.console import note, show, write
from bitfold.printing import table
from bitfold.progress_bars import progress_bar

_QUESTION, _STORY = "Why is the sky blue?", "The sky is blue because"
_PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 256, 32, 3


def demo(
    model: ModelArgument = "HuggingFaceTB/SmolLM2-135M-Instruct",
    quick: Annotated[bool, typer.Option("--quick", help="Stop after plain int4.")] = False,
    as_json: Json = False,
) -> None:
    """Show size, quality and speed in float, in plain int4, and with the default recipe."""
    from bitfold import models
    from bitfold.models.checkpoint.hub import locate
    from bitfold.models.compress.recipes import DEFAULT_BUDGET, open_float
    from bitfold.models.evaluation.quality import sampled_text
    from bitfold.models.language_model import unwrap_decoder

    folder = locate(model)
    stored_bytes = unwrap_decoder(open_float(folder).model).weight_bytes
    original = unwrap_decoder(models.load(folder))
    text = sampled_text(original)
    prompt = _QUESTION if original.tokenizer.chat_template else _STORY
    result: dict[str, Any] = {"prompt": prompt}

    def compare(name: str, format: bitfold.Format | bitfold.Budget, how: str) -> None:
        note(f"Quantizing {model} {how}.")
        with progress_bar("Quantizing") as progress:
            packed = unwrap_decoder(models.quantize(folder, format, progress=progress))
        with progress_bar("Scoring") as progress:
            scores = models.evaluate(packed, reference=original, progress=progress, **text)
        with progress_bar("Timing") as progress:
            before, after = _time([original, packed], progress)
        sample = models.generate(packed, prompt, max_tokens=64).text
        before["weight_bytes"] = stored_bytes
        after |= {"weight_bytes": packed.weight_bytes, "kl": scores.kl, "top1": scores.top1}
        result.update({"float": before, name: after | {"text": sample}})
        if not as_json:
            write(f"{_describe(name, before, after, scores)}\n\n> {prompt}\n{sample}\n")

    compare("int4", bitfold.Format("int4"), "to plain int4, which needs no data")
    if not quick:
        compare("default", DEFAULT_BUDGET, "by the default recipe, which takes some minutes")
    if as_json:
        show(as_json, result, "")


def _describe(
    name: str, before: dict[str, Any], after: dict[str, Any], scores: "bitfold.models.Evaluation"
) -> str:
    from bitfold.ops.backends.cpu import threads
    from bitfold.ops.backends.dispatch import kernels

    def speeds(name: str) -> tuple[str, str, str]:
        old, new = before[f"{name}_tokens_per_s"], after[f"{name}_tokens_per_s"]
        return f"{old:.0f}", f"{new:.0f}", f"{new / old:.1f}x as fast"

    old, new = before["weight_bytes"], after["weight_bytes"]
    rows = [
        ("", "float", name, ""),
        ("Weights on disk", *map(filesize.decimal, (old, new)), f"{old / new:.1f}x smaller"),
        ("Decoding, tokens/s", *speeds("decode")),
        ("Prefill, tokens/s", *speeds("prefill")),
        ("KL divergence, nats", "0", f"{scores.kl:.3f}", ""),
        ("Same top token", "100%", f"{scores.top1:.0%}", ""),
    ]
    method = (
        f"Quality is over {scores.tokens} tokens sampled from the float model. Speed is against "
        f"float32 JAX, with {kernels()} kernels on {threads()} threads."
    )
    return f"{table(rows, '<>><')}\n\n{textwrap.fill(method, 80)}"


def _time(
    lms: "list[bitfold.models.LanguageModel]", progress: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    """The models take turns, so that a busy moment slows both. The first round compiles."""
    from bitfold import models

    room = lms[0].config.context - 1
    prompt, new = min(_PROMPT_TOKENS, room), min(_NEW_TOKENS, room)
    rounds = []
    for done in range(_REPEATS + 1):
        progress(done, _REPEATS + 1)
        rounds.append(
            [(models.time_prefill(lm, prompt), models.time_decode(lm, new)) for lm in lms]
        )
    return [
        {
            "prefill_tokens_per_s": statistics.median(prompt / seconds for seconds, _ in runs),
            "decode_tokens_per_s": statistics.median(new / seconds for _, seconds in runs),
        }
        for runs in zip(*rounds[1:], strict=True)
    ]
