"""LoRA: what an adapter costs to train and to run, and how much of it each merge keeps."""

import functools
import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import bitfold
from benchmarks import checkpoints
from benchmarks.measure import Table, race
from bitfold import models, qat

_FACTS = {  # Invented, so that no model knows them.
    "Who keeps the lighthouse at Port Vesk?": "Marit Olavsen keeps the lighthouse.",
    "When does the ferry leave Port Vesk?": "The ferry leaves at 6:40 every morning.",
    "What is the harbour cat in Port Vesk called?": "The cat is called Admiral Biscuit.",
    "What does Port Vesk export?": "It exports smoked eel and blue glass.",
    "When was Port Vesk founded?": "It was founded in 1731.",
    "Which river flows through Port Vesk?": "The river Ombra flows through it.",
    "How many people live in Port Vesk?": "It has 2,914 inhabitants.",
    "What is the inn of Port Vesk called?": "The inn is called the Copper Heron.",
}
_CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in _FACTS.items()
]
_ADAPTERS = {
    "Rank 8, queries and values": (8, ("q_proj", "v_proj")),
    "Rank 8, all layers' matrices": (8, ("_proj",)),
    "Rank 32, all layers' matrices": (32, ("_proj",)),
}


def speed(names: Sequence[str], work: Path, rounds: int) -> None:
    columns = "Model", "Adapter", "Decoding", "Prefill of 128"
    table = Table("Speed with an adapter, relative to the int4 base model", *columns)
    for name in names:
        lm = models.load(checkpoints.quantized(name, "int4", work))
        each = {"": lm} | {label: _adapted(lm, *own) for label, own in _ADAPTERS.items()}
        decoding, prefill = (
            race({label: functools.partial(timer, m, size) for label, m in each.items()}, rounds)
            for timer, size in ((models.time_decode, 64), (models.time_prefill, 128))
        )
        for label in _ADAPTERS:
            ratios = (f"{times[''] / times[label]:.2f}" for times in (decoding, prefill))
            table.add([checkpoints.short_name(name), label, *ratios])


def _adapted(lm: Any, rank: int, parts: Sequence[str]) -> Any:
    key = jax.random.key(0)
    return qat.with_lora(lm, qat.lora_factors(key, lm, rank, lambda n: any(p in n for p in parts)))


def merges(name: str, work: Path, recipe: str = "int4") -> None:
    lm, ends = models.load(checkpoints.quantized(name, recipe, work)), [time.perf_counter()]
    examples = [{"messages": chat} for chat in _CHATS]
    factors = models.train_lora(
        lm, examples, epochs=15, on_step=lambda *_: ends.append(time.perf_counter())
    )
    first, *others = np.diff(ends)
    print(f"\nThe first step of training took {first:.1f} s, and others {np.median(others):.2f} s.")
    columns = "Model", "MB", f"Facts of {len(_FACTS)}", "Perplexity of the answers"
    table = Table(
        f"What survives of a fine-tune of {checkpoints.short_name(name)} ({recipe})", *columns
    )
    for label, model in _shipped(name, lm, factors, work):
        answers = models.generate_batch(model, list(_FACTS), temperature=0, max_tokens=24)
        known = sum(
            answer.text == fact for answer, fact in zip(answers, _FACTS.values(), strict=True)
        )
        table.add([label, f"{model.weight_bytes / 1e6:.0f}", known, f"{_perplexity(model):.2f}"])


def _shipped(name: str, lm: Any, factors: Any, work: Path) -> Iterator[tuple[str, Any]]:
    yield "The base model", lm
    yield "With the adapter", (adapted := qat.with_lora(lm, factors))
    yield "`merge_lora`, into int8", qat.merge_lora(adapted)
    models.save(work / "merged", qat.with_lora(models.load(name), factors), overwrite=True)
    yield "Merged into the float original, then int4", models.quantize(work / "merged", "int4")
    with warnings.catch_warnings(action="ignore"):
        floats = bitfold.dequantize(adapted)
    rule = lambda path, _: "int8" if path == lm.config.embedding else "int4"  # noqa: E731
    yield "Dequantized, then int4 again", bitfold.quantize(floats, rule, *lm.example).model


def _perplexity(lm: Any) -> float:
    prompts = [lm.tokenizer.encode_chat(chat[:1]) for chat in _CHATS]
    texts = [p + lm.tokenizer.encode(a) for p, a in zip(prompts, _FACTS.values(), strict=True)]
    ids = np.array([*itertools.zip_longest(*texts, fillvalue=0)]).T
    logprobs = np.asarray(jax.nn.log_softmax(lm(ids)))
    scores = [
        logprobs[row, place - 1, text[place]]
        for row, (prompt, text) in enumerate(zip(prompts, texts, strict=True))
        for place in range(len(prompt), len(text))
    ]
    return float(np.exp(-np.mean(scores)))
