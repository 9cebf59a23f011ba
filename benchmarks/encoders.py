"""Text and image encoders by the default recipe against their float selves: speed and quality."""

import functools
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import scipy.stats

from benchmarks import checkpoints
from benchmarks.measure import Table, race, timed
from bitfold import models
from bitfold.models.encoders import Encoder

TOKENS = (16, 128)  # A sentence and a paragraph.


def spearman(encoder: Encoder, data: Path) -> float:
    first, second, scores = columns(data / "stsb-dev.tsv", "sentence1", "sentence2", "score")
    a, b = np.split(models.embed(encoder, first + second), 2)
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return scipy.stats.spearmanr(cosines, np.array(scores, float)).statistic


def sentiment_accuracy(encoder: Encoder, data: Path) -> float:
    return _accuracy(encoder, *columns(data / "sst2-dev.tsv", "sentence", "label"))


def top1(encoder: Encoder, data: Path) -> float:
    folder = data / "images" / "imagenet"
    names, classes = columns(folder / "labels.tsv", "file", "class_index")
    return _accuracy(encoder, [folder / name for name in names], classes)


TASKS: dict[str, tuple[str, Callable[[Encoder, Path], float]]] = {
    "sentence-transformers/all-MiniLM-L6-v2": ("STS-B Spearman", spearman),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "SST-2 accuracy",
        sentiment_accuracy,
    ),
    "google/vit-base-patch16-224": ("ImageNet top-1", top1),
    "microsoft/resnet-50": ("ImageNet top-1", top1),
}


def compare(data: Path | None, work: Path, rounds: int) -> None:
    title = "Encoders at batch 1, milliseconds"
    table = Table(title, "Model", "Input", "JAX float32", "Quantized", "Speed-up")
    for name in TASKS:
        pair = _load_both(name, work)
        for label, inputs in _inputs(pair[0]).items():
            calls = 3 if isinstance(pair[0], models.ImageEncoder) else 20
            timers = {
                key: timed(functools.partial(_call, encoder, jax.device_put(inputs), calls))
                for key, encoder in zip(("float", "quantized"), pair, strict=True)
            }
            before, after = (1e3 * time / calls for time in race(timers, rounds).values())
            figures = f"{before:.2f}", f"{after:.2f}", f"{before / after:.1f}"
            table.add([checkpoints.short_name(name), label, *figures])
    if data is None:
        return
    headings = "Model", "Measure", "float32", "Quantized", "Change", "MB in float32", "MB quantized"
    table = Table("Encoders, quality", *headings)
    for name, (measure, score) in TASKS.items():
        pair = _load_both(name, work)
        before, after = (score(encoder, data) for encoder in pair)
        figures = f"{before:.4f}", f"{after:.4f}", f"{after - before:+.4f}"
        sizes = (f"{encoder.weight_bytes / 1e6:.1f}" for encoder in pair)
        table.add([checkpoints.short_name(name), measure, *figures, *sizes])


def _load_both(name: str, work: Path) -> tuple[Encoder, Encoder]:
    return models.load(name), models.load(checkpoints.quantized(name, checkpoints.DEFAULT, work))


def _inputs(encoder: Encoder) -> dict[str, tuple[np.ndarray, ...]]:
    if isinstance(encoder, models.TextEncoder):
        text = "A man in a hard hat is dancing on the roof. " * max(TOKENS)
        return {f"{count} tokens": encoder.preprocess([text], count) for count in TOKENS}
    (pixels,) = next(encoder.calibration_batches())
    return {"{} x {} pixels".format(*pixels.shape[1:3]): (pixels[:1],)}


def _call(encoder: Encoder, inputs: tuple[jax.Array, ...], times: int) -> None:
    for _ in range(times):
        encoder(*inputs).block_until_ready()


def _accuracy(encoder: Encoder, inputs: list, classes: list[str]) -> float:
    expected = [encoder.labels[int(index)] for index in classes]
    return np.mean(np.array(models.classify(encoder, inputs)) == expected)


def columns(path: Path, *names: str) -> list[list[str]]:
    header, *rows = (line.split("\t") for line in path.read_text("utf-8").rstrip("\n").split("\n"))
    return [[row[header.index(name)] for row in rows] for name in names]
