"""Flan-T5 beside CTranslate2's int8. Both decode greedily, and write the same number of tokens."""

import functools
from pathlib import Path
from typing import Any

from benchmarks import checkpoints
from benchmarks.measure import Table, race, timed
from bitfold import models
from bitfold.ops.backends.cpu import threads

MODEL = "google/flan-t5-base"
_JOBS = (1, 24, 32), (1, 400, 64), (8, 100, 32)  # Prompts, the tokens of each, and new tokens.


def compare(text: str, work: Path, rounds: int) -> None:
    import ctranslate2
    import transformers

    peer = ctranslate2.Translator(checkpoints.for_ctranslate2(MODEL, work), intra_threads=threads())
    recipes = "int8", checkpoints.DEFAULT
    packed = [models.load(checkpoints.quantized(MODEL, each, work)) for each in recipes]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text[:20_000], add_special_tokens=False, verbose=False).input_ids
    columns = "Prompts x tokens", "New tokens", "CTranslate2 int8", "int8", "Default recipe"
    table = Table("Flan-T5-base, milliseconds", *columns, "Their speed-ups")
    for count, length, new in _JOBS:
        prompts = [[*ids[i * length :][: length - 1], tokenizer.eos_token_id] for i in range(count)]
        tokens = list(map(tokenizer.convert_ids_to_tokens, prompts))
        lengths = {"min_decoding_length": new, "max_decoding_length": new}
        calls = [functools.partial(peer.translate_batch, tokens, beam_size=1, **lengths)]
        calls += [functools.partial(_generate, model, prompts, new) for model in packed]
        times = list(race(dict(enumerate(map(timed, calls))), rounds).values())
        speedups = ", ".join(f"{times[0] / each:.2f}" for each in times[1:])
        table.add([f"{count} x {length}", new, *(f"{1e3 * each:.0f}" for each in times), speedups])

    table = Table("Its quality, on the second halves of 16 chunks", "Recipe", "MB", "KL")
    for recipe, model in zip(recipes, packed, strict=True):
        kl = models.evaluate(model, text, models.load(MODEL), chunks=16, context=256).kl
        table.add([recipe, f"{model.weight_bytes / 1e6:.0f}", f"{kl:.4f}"])


def _generate(model: Any, prompts: list[list[int]], new: int) -> None:
    bias = dict.fromkeys(model.tokenizer.named_ids("eos_token"), -100)
    answers = models.generate_batch(model, prompts, max_tokens=new, logit_bias=bias)
    assert all(len(answer.ids) == new for answer in answers)
