"""Quantization-aware training: its accuracy beside Brevitas, its learned widths, and its cost."""

import functools
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax
import optax

import bitfold
from benchmarks import checkpoints, cnn
from benchmarks.measure import Table, race, timed
from bitfold import Format, models, qat
from bitfold.qat.surrogates import RULES

SEEDS, FLOAT_EPOCHS, EPOCHS = range(3), 10, 5
FAST_RATE, SHORT_STEPS = 5e-3, 150
BUDGETS = (2.5, 3.0, 4.0)


class Trials:
    """For each seed, a trained float network and the batches that every contender goes on with."""

    def __init__(self, data: Path) -> None:
        path = data / "images" / "fashion-mnist.npz"
        train, self.test = (cnn.Images.load(path, part) for part in ("train", "test"))
        self.runs = []
        adam = cnn.adam(len(train.batches(FLOAT_EPOCHS, 0)))
        for seed in SEEDS:
            start = cnn.train(cnn.Network.random(seed), adam, train.batches(FLOAT_EPOCHS, seed))
            self.runs.append((start, train.batches(EPOCHS, 100 + seed)))

    def score(self, make: Callable[..., Any], *args: Any) -> str:
        return self.summary(make(start, batches, *args) for start, batches in self.runs)

    def summary(self, trained: Iterable[Any]) -> str:
        scores = [self.test.accuracy(model) for model in trained]
        return f"{statistics.fmean(scores):.2f} ± {statistics.stdev(scores):.2f}"


def accuracy(trials: Trials) -> None:
    table = Table("Fashion-MNIST, accuracy in %", "Method", "4 bits", "2 bits")
    in_float = trials.score(lambda *run: jax.jit(_train(*run, FAST_RATE).__call__))
    table.add(["float32, as many steps", in_float, in_float])
    contenders: dict[str, Callable[..., Any]] = {
        "GPTQ, no training": _after_training,
        "`trainable`": lambda start, batches, bits: _student(start, batches, _formats(bits)),
        "Brevitas": functools.partial(cnn.train_in_brevitas, rate=FAST_RATE),
    }
    for name, make in contenders.items():
        table.add([name, *(trials.score(make, bits) for bits in (4, 2))])


def surrogates(trials: Trials) -> None:
    table = Table("Surrogate gradients at 2 bits, with a scale of 0.2", "Rule", "Accuracy, %")
    for rule in (rule for rule in RULES if rule != "off"):
        rounding = functools.partial(qat.round, rule=rule, scale=0.2, key=jax.random.key(0))
        found = (
            _student(start, batches[:SHORT_STEPS], _formats(2), rounding=rounding)
            for start, batches in trials.runs
        )
        table.add([rule, trials.summary(found)])


def widths(trials: Trials) -> None:
    table = Table("Learned widths", "Method", "Budget, bits", "Share of it used", "Accuracy, %")
    for bits in BUDGETS:
        found = [_student(*run, bitfold.Budget(bits), cnn.RATE) for run in trials.runs]
        shares = [bitfold.report(model).bits_per_weight / bits for model in found]
        table.add(["`trainable`", bits, _spread(shares), trials.summary(found)])
    for bits in BUDGETS:
        found, shares = zip(*(_penalized(*run, bits) for run in trials.runs), strict=True)
        table.add(["`StepRange`, penalty", bits, _spread(shares), trials.summary(found)])


def cost(name: str, work: Path, rounds: int) -> None:
    columns = "Model", "float32", "int4 student", "Ratio"
    table = Table("A step of weight-only training with Adam, milliseconds", *columns)
    key = jax.random.key(0)
    pixels = jax.random.uniform(key, (cnn.BATCH, 28, 28, 1))
    lm = models.load(checkpoints.source(name, work))
    ids = jax.random.randint(key, (1, 513), 0, lm.config.vocabulary)
    jobs = {
        f"The CNN, batch {cnn.BATCH}": (
            cnn.Network.random(0),
            pixels,
            ids[0, : cnn.BATCH] % 10,
            20,
        ),
        f"{checkpoints.short_name(name)}, 512 tokens": (lm, ids[:, :-1], ids[:, 1:], 1),
    }
    for label, (model, x, labels, steps) in jobs.items():
        pair = {"float": model, "student": bitfold.trainable(model, "int4", x)}
        timers = {k: timed(_stepper(m, cnn.Images(x, labels), steps)) for k, m in pair.items()}
        before, after = (1e3 * seconds / steps for seconds in race(timers, rounds).values())
        table.add([label, f"{before:.1f}", f"{after:.1f}", f"{after / before:.2f}"])


def tuning(name: str, text: str, work: Path) -> None:
    original, (folder,) = models.load(name), checkpoints.budgeted(name, [3.0], work)
    table = Table(f"{checkpoints.short_name(name)} at 3 bits a weight", "Weights", "KL")
    with tempfile.TemporaryDirectory() as out:
        command = "tune", folder, "--reference", name, "--out", out
        subprocess.run(
            [sys.executable, "-m", "bitfold.cli", *command], check=True, stdout=sys.stderr
        )
        lm, tuned = models.load(folder), models.load(out)
    for label, model in {"Calibrated": lm, "Tuned": tuned}.items():
        table.add([label, f"{models.evaluate(model, text, original).kl:.4f}"])


def _train(model: Any, batches: list[cnn.Images], rate: float) -> Any:
    return cnn.train(model, cnn.adam(len(batches), rate), batches)


def _student(
    start: Any, batches: list[cnn.Images], format: Any, rate: float = FAST_RATE, **options: Any
) -> Any:
    student = bitfold.trainable(start, format, batches[0].pixels, **options)
    return bitfold.quantize(_train(student, batches, rate))


def _formats(bits: int) -> Callable[[str, Any], Format]:
    """A scale for each output, as the peer has. As is usual, the outer layers have 8 bits."""
    inner = Format(f"int{bits}", None, activations=f"int{bits}")
    outer = Format("int8", None, activations="int8/fixed")
    return lambda path, _: outer if any(name in path for name in cnn.OUTER) else inner


def _after_training(start: cnn.Network, batches: list[cnn.Images], bits: int) -> Any:
    pixels = [batch.pixels for batch in batches[:8]]
    method = bitfold.gptq(pixels, logits=True)
    packed = bitfold.quantize(start, _formats(bits), pixels[0], method=method, activations="float")
    return bitfold.quantize(bitfold.trainable(packed, _formats(bits), pixels[0]))


def _penalized(start: cnn.Network, batches: list[cnn.Images], bits: float) -> tuple[Any, float]:
    """Returns a network whose layers learned their widths, and its share of the budget."""
    scheme = qat.Scheme(weight=qat.StepRange(calibration="max"), bits=6, backward="quantized")
    schemes = {name: scheme.calibrate(None, own["w"]) for name, own in start.params.items()}
    model = cnn.Network(start.params, schemes)
    budget = bits * sum(own["w"].size for own in start.params.values())
    penalty = qat.penalize_size(model, weight_budget=budget / 8000, weight_lambda=0.1)
    model = cnn.train(
        model, optax.chain(penalty, qat.constrain(cnn.adam(len(batches)), model)), batches
    )
    return jax.jit(model.__call__), float(qat.sizes(model)[0].sum() / budget)


def _stepper(model: Any, batch: cnn.Images, steps: int) -> Callable[[], None]:
    adam = optax.adam(1e-5)
    step = jax.jit(functools.partial(cnn.step, adam), donate_argnums=(0, 1))
    carry = [jax.tree.map(jax.numpy.copy, model), adam.init(model)]

    def run() -> None:
        for _ in range(steps):
            carry[:] = step(*carry, batch)
        jax.block_until_ready(carry)

    return run


def _spread(shares: Iterable[float]) -> str:
    return ", ".join(f"{share:.1%}" for share in shares)
