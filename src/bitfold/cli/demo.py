"""The first look: one model before and after quantizing, with no data set."""

import statistics
import textwrap
from collections.abc import Callable
from typing import Any

from bitfold import Budget, Format, models
from bitfold.cli.console import size
from bitfold.models.checkpoint.hub import locate
from bitfold.models.compress.recipes import open_float
from bitfold.models.evaluation.quality import sampled_text
from bitfold.models.language_model import unwrap
from bitfold.ops.backends.cpu import threads
from bitfold.ops.backends.table import kernels
from bitfold.printing import table
from bitfold.progress_bars import progress_bar

_QUESTION, _STORY = "Why is the sky blue?", "The sky is blue because"
_PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 256, 32, 3


class Demo:
    """Compares quantized forms of a model with the original. `result` gathers the figures."""

    def __init__(self, model: str) -> None:
        self._folder = locate(model)
        self._stored_bytes = unwrap(open_float(self._folder).model).weight_bytes
        self._original = unwrap(models.load(self._folder))
        self._text = sampled_text(self._original)
        prompt = _QUESTION if self._original.tokenizer.chat_template else _STORY
        self.result: dict[str, Any] = {"prompt": prompt}

    def compare(self, name: str, format: Format | Budget) -> str:
        """Adds the figures under `name`, and returns them as text."""
        with progress_bar("Quantizing") as progress:
            packed = unwrap(models.quantize(self._folder, format, progress=progress))
        with progress_bar("Scoring") as progress:
            scores = models.evaluate(
                packed, reference=self._original, progress=progress, **self._text
            )
        with progress_bar("Timing") as progress:
            before, after = _time([self._original, packed], progress)
        prompt = self.result["prompt"]
        sample = models.generate(packed, prompt, max_tokens=64).text
        before["weight_bytes"] = self._stored_bytes
        after |= {"weight_bytes": packed.weight_bytes, "kl": scores.kl, "top1": scores.top1}
        self.result |= {"float": before, name: after | {"text": sample}}
        return f"{_describe(name, before, after, scores)}\n\n> {prompt}\n{sample}\n"


def _describe(
    name: str, before: dict[str, Any], after: dict[str, Any], scores: models.Evaluation
) -> str:
    def speeds(name: str) -> tuple[str, str, str]:
        old, new = before[f"{name}_tokens_per_s"], after[f"{name}_tokens_per_s"]
        return f"{old:.0f}", f"{new:.0f}", f"{new / old:.1f}x as fast"

    old, new = before["weight_bytes"], after["weight_bytes"]
    rows = [
        ("", "float", name, ""),
        ("Weights on disk", size(old), size(new), f"{old / new:.1f}x smaller"),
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
