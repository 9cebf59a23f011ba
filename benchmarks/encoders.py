"""Text and image encoders against their float selves and ONNX Runtime's int8."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from benchmarks import checkpoints, onnx_encoders
from benchmarks.measure import Table, race, warm
from bitfold import models
from bitfold.models import Encoder
from bitfold.ops.backends.cpu import threads

TOKENS = ((1, 16), (1, 128), (32, 128))  # A sentence, a paragraph and a batch.
# The second has a scale for each column of weights, as ONNX Runtime's has.
RECIPES = (checkpoints.DEFAULT, "int8/row/activations=int8/row")


Run = Callable[..., np.ndarray]  # Takes what an encoder does.


class Task(NamedTuple):
    measure: str
    inputs: Sequence[Any]
    score: Callable[[np.ndarray], float]  # Of the outputs.


def outputs(run: Run, encoder: Encoder, inputs: Sequence[Any]) -> np.ndarray:
    results = []
    for start in range(0, len(inputs), 20):
        batch = encoder.preprocess(inputs[start : start + 20])
        results.append(np.asarray(run(*batch) if isinstance(batch, tuple) else run(batch)))
    return np.concatenate(results)


def similarity(data: Path) -> Task:
    first, second, scores = columns(data / "stsb-dev.tsv", "sentence1", "sentence2", "score")

    def spearman(embeddings: np.ndarray) -> float:
        cosines = np.multiply(*np.split(embeddings, 2)).sum(1)
        return scipy.stats.spearmanr(cosines, np.array(scores, float)).statistic

    return Task("Spearman on STS-B", first + second, spearman)


def imagenet(data: Path) -> Task:
    folder = data / "images" / "imagenet"
    names, classes = columns(folder / "labels.tsv", "file", "class_index")
    paths = [folder / name for name in names]
    return Task("Top-1 on ImageNet images", paths, functools.partial(_accuracy, classes))


TASKS = {
    "sentence-transformers/all-MiniLM-L6-v2": similarity,
    "google/vit-base-patch16-224": imagenet,
    "microsoft/resnet-50": imagenet,
}


def compare_speed(names: Sequence[str], data: Path, work: Path, rounds: int) -> None:
    headings = "JAX float32", "ONNX Runtime int8", "The default", "int8"
    ratios = "The default, to ONNX Runtime", "int8, to ONNX Runtime"
    table = Table("Encoders, milliseconds", "Model", "Input", *headings, *ratios)
    for name in names:
        original, session, *ours = _contenders(name, data, work)
        for label, inputs in _inputs(original).items():
            peer = functools.partial(session, onnx_encoders.feed(inputs))
            calls = [functools.partial(encoder, *inputs) for encoder in (original, *ours)]
            timers = dict(zip(headings, map(warm, [calls[0], peer, *calls[1:]]), strict=True))
            times = list(race(timers, rounds).values())
            figures = (
                *(f"{1e3 * t:.3g}" for t in times),
                *(f"{times[1] / t:.2f}" for t in times[2:]),
            )
            table.add([checkpoints.short_name(name), label, *figures])


def compare_quality(names: Sequence[str], data: Path, work: Path) -> None:
    title = "Encoders: the measure, and the error of the outputs"
    table = Table(
        title, "Model", "Measure", "float32", "ONNX Runtime int8", "The default", "int8", "MB"
    )
    for name in names:
        original, session, *ours = _contenders(name, data, work)
        task = TASKS[name](data)
        peer = lambda *inputs: session(onnx_encoders.feed(inputs))  # noqa: B023, E731
        expected, *others = (outputs(run, original, task.inputs) for run in (original, peer, *ours))
        errors = (np.linalg.norm(y - expected) / np.linalg.norm(expected) for y in others)
        figures = (f"{task.score(y):.4f}, {e:.1%}" for y, e in zip(others, errors, strict=True))
        sizes = ", ".join(f"{encoder.weight_bytes / 1e6:.1f}" for encoder in (original, *ours))
        table.add(
            [
                checkpoints.short_name(name),
                task.measure,
                f"{task.score(expected):.4f}",
                *figures,
                sizes,
            ]
        )


def _contenders(name: str, data: Path, work: Path) -> list[Any]:
    original, images = models.load(name), data / "images" / "imagenet"
    session = onnx_encoders.int8_session(name, original, images, work, threads())
    return [
        original,
        session,
        *(models.load(checkpoints.quantized(name, r, work)) for r in RECIPES),
    ]


def _inputs(encoder: Encoder) -> dict[str, tuple[np.ndarray, ...]]:
    if isinstance(encoder, models.TextEncoder):
        text = "A man in a hard hat is dancing on the roof. " * 20
        return {f"{b} x {t} tokens": encoder.preprocess([text] * b, t) for b, t in TOKENS}
    (pixels,) = next(encoder.calibration_batches())
    return {"{} x {} pixels".format(*pixels.shape[1:3]): (pixels[:1],)}


def _accuracy(classes: Sequence[str], logits: np.ndarray) -> float:
    return np.mean(logits.argmax(1) == np.array(classes, int))


def columns(path: Path, *names: str) -> list[list[str]]:
    header, *rows = (line.split("\t") for line in path.read_text("utf-8").rstrip("\n").split("\n"))
    return [[row[header.index(name)] for row in rows] for name in names]
