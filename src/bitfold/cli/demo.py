"""The first look: one model before and after int4, with no data set."""

import statistics
import textwrap
from collections.abc import Callable
from typing import Any

from bitfold import models, ops
from bitfold.cli.console import note, progress_bar, size, table
from bitfold.models.checkpoint import Checkpoint
from bitfold.models.hub import locate
from bitfold.models.model import unwrap

_OPENINGS = (
    "The history of the city begins",
    "Once upon a time,",
    "In this tutorial, we will",
    "Scientists have long wondered why",
    "To make a good soup,",
    "The committee met on Tuesday to",
    "def binary_search(items, target):",
    "Dear Ana, I am writing to",
)
_QUESTION, _STORY = "Why is the sky blue?", "The sky is blue because"
_CHUNK, _PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 128, 256, 32, 3


def compare(model: str) -> tuple[dict[str, Any], str]:
    """Returns the figures for `model` in float and in int4, and the same as text."""
    folder = locate(model)
    stored_bytes = unwrap(Checkpoint(folder).model).weight_bytes
    note(f"Quantizing {model} to int4, and comparing it with the original.")
    with progress_bar("Quantizing") as progress:
        packed = unwrap(models.quantize(folder, "int4", progress=progress))
    original = unwrap(models.load(folder))
    with progress_bar("Sampling text from the float model, and scoring it") as progress:
        scores = _score(packed, original, progress)
    with progress_bar("Timing") as progress:
        before, after = _time([original, packed], progress)
    before["weight_bytes"] = stored_bytes
    after |= {"weight_bytes": packed.weight_bytes, "kl": scores.kl, "top1": scores.top1}
    prompt = _QUESTION if packed.tokenizer.chat_template else _STORY
    sample = models.generate(packed, prompt, max_tokens=64).text

    def speeds(name: str) -> tuple[str, str, str]:
        old, new = before[f"{name}_tokens_per_s"], after[f"{name}_tokens_per_s"]
        return f"{old:.0f}", f"{new:.0f}", f"{new / old:.1f}x as fast"

    old, new = before["weight_bytes"], after["weight_bytes"]
    rows = [
        ("", "float", "int4", ""),
        ("Weights on disk", size(old), size(new), f"{old / new:.1f}x smaller"),
        ("Decoding, tokens/s", *speeds("decode")),
        ("Prefill, tokens/s", *speeds("prefill")),
        ("KL divergence, nats", "0", f"{scores.kl:.3f}", ""),
        ("Same top token", "100%", f"{scores.top1:.0%}", ""),
    ]
    method = (
        f"Quality is over {scores.tokens} tokens sampled from the float model. Speed is against "
        f"float32 JAX, with {ops.kernels()} kernels on {ops.threads()} threads."
    )
    text = "\n\n".join([table(rows, "<>><"), textwrap.fill(method, 80), f"> {prompt}\n{sample}"])
    return {"float": before, "int4": after, "prompt": prompt, "text": sample}, text


def _score(
    lm: models.LanguageModel, original: models.LanguageModel, progress: Callable[[int, int], None]
) -> models.Evaluation:
    chunk = min(_CHUNK, lm.config.context)
    prompts = [lm.tokenizer.encode(opening)[: chunk // 4] for opening in _OPENINGS]
    endings = models.generate_batch(
        original, prompts, max_tokens=chunk, temperature=0.8, seed=0, stop_ids=()
    )
    texts = [prompt + ending.ids for prompt, ending in zip(prompts, endings, strict=True)]
    ids = [id for text in texts for id in text[:chunk]]
    return models.evaluate(lm, ids, original, chunks=len(texts), context=chunk, progress=progress)


def _time(
    lms: list[models.LanguageModel], progress: Callable[[int, int], None]
) -> list[dict[str, Any]]:
    """The models take turns, so that a busy moment slows both. The first round compiles."""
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
