"""Text and image encoders against their float selves, and ONNX Runtime's and OpenVINO's int8."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.stats

from benchmarks import checkpoints, onnx_encoders, openvino_encoders
from benchmarks.measure import Table, race, warm
from benchmarks.onnx_encoders import Inputs, Session
from bitfold import models
from bitfold.models import Encoder
from bitfold.ops.backends.cpu import threads

TOKENS = ((1, 16), (1, 128), (32, 128))  # A sentence, a paragraph and a batch.
# The second has a scale for each column of weights, as the peers' have.
RECIPES = {"The default": checkpoints.DEFAULT, "int8": "int8/row/activations=int8/row"}
PEERS = {"ONNX Runtime": onnx_encoders.int8_session, "OpenVINO": openvino_encoders.int8_session}
CALIBRATION_SAMPLES = 64


Run = Callable[..., np.ndarray]  # Takes what an encoder does.


class Task(NamedTuple):
    measure: str
    inputs: Sequence[Any]
    score: Callable[[np.ndarray], float]  # Of the outputs.


def outputs(run: Run, encoder: Encoder, inputs: Sequence[Any]) -> np.ndarray:
    return np.concatenate([run(*batch) for batch in _batches(encoder, inputs, 20)])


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
    ratios = "The default, to the faster peer", *(f"int8, to {peer}" for peer in PEERS)
    columns = "JAX float32", *(f"{peer} int8" for peer in PEERS), *RECIPES, *ratios
    table = Table("Encoders, milliseconds", "Model", "Input", *columns)
    for name in names:
        original, peers, ours = contenders(name, data, work)
        for label, inputs in _inputs(original).items():
            feed = onnx_encoders.feed(inputs)
            calls = {"float32": functools.partial(original, *inputs)}
            calls |= {who: functools.partial(session, feed) for who, session in peers.items()}
            calls |= {who: functools.partial(encoder, *inputs) for who, encoder in ours.items()}
            times = race({who: warm(call) for who, call in calls.items()}, rounds)
            default, int8 = (times[recipe] for recipe in RECIPES)
            theirs = [times[peer] for peer in PEERS]
            speedups = min(theirs) / default, *(time / int8 for time in theirs)
            figures = *(f"{1e3 * t:.3g}" for t in times.values()), *(f"{s:.2f}" for s in speedups)
            table.add([checkpoints.short_name(name), label, *figures])


def compare_quality(names: Sequence[str], data: Path, work: Path) -> None:
    title = "Encoders: the measure, and the error of the outputs"
    columns = "float32", *(f"{peer} int8" for peer in PEERS), *RECIPES, "MB"
    table = Table(title, "Model", "Measure", *columns)
    for name in names:
        original, peers, ours = contenders(name, data, work)
        task = TASKS[name](data)
        runs = original, *map(_as_encoder, peers.values()), *ours.values()
        expected, *others = (outputs(run, original, task.inputs) for run in runs)
        errors = (np.linalg.norm(y - expected) / np.linalg.norm(expected) for y in others)
        figures = [f"{task.score(expected):.4f}"]
        figures += (f"{task.score(y):.4f}, {e:.1%}" for y, e in zip(others, errors, strict=True))
        sizes = ", ".join(f"{each.weight_bytes / 1e6:.1f}" for each in (original, *ours.values()))
        table.add([checkpoints.short_name(name), task.measure, *figures, sizes])


def contenders(
    name: str, data: Path, work: Path
) -> tuple[Encoder, dict[str, Session], dict[str, Encoder]]:
    """Returns the float model, the peers' and ours. The peers calibrate on the task's inputs."""
    original, inputs = models.load(name), TASKS[name](data).inputs
    samples = inputs[:: max(1, len(inputs) // CALIBRATION_SAMPLES)]
    peers = {
        who: int8_session(name, original, _batches(original, samples, 4), work, threads())
        for who, int8_session in PEERS.items()
    }
    ours = {who: models.load(checkpoints.quantized(name, r, work)) for who, r in RECIPES.items()}
    return original, peers, ours


def _as_encoder(session: Session) -> Run:
    return lambda *inputs: session(onnx_encoders.feed(inputs))


def _batches(encoder: Encoder, inputs: Sequence[Any], size: int) -> Iterator[Inputs]:
    for start in range(0, len(inputs), size):
        batch = encoder.preprocess(inputs[start : start + size])
        yield batch if isinstance(batch, tuple) else (batch,)


def _inputs(encoder: Encoder) -> dict[str, Inputs]:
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
