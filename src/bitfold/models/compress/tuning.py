"""Distils a quantized language model against its float original, in stages that can be resumed."""

import dataclasses
import hashlib
import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.io import read_tensors, write_tensors
from bitfold.io.paths import StrPath, expanded
from bitfold.models import network
from bitfold.models.compress import corpus, rescaling
from bitfold.models.compress.refitting import refit
from bitfold.models.compress.rescaling import ScaleFactors
from bitfold.models.evaluation.quality import evaluate
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.capabilities import SupportsRefitting
from bitfold.models.language_model import AnyModel, LanguageModel, unwrap
from bitfold.ptq import quantize
from bitfold.ptq.threads import serial_blas
from bitfold.transform.hooks.hooked import refuse_hooks

StageProgress = Callable[[str, float, float | None], None]

_MOST_SEQUENCES = 4096
_MOST_STATE_BYTES = 1e9  # Of both models, for the sequences that refitting sees.
_LEAST_TO_REFIT = 2 * corpus.SEQUENCES
_MOST_PASSES = 2  # Over a user's text. More would learn it by heart.
_HELD_OUT = 4  # Sequences that judge the refit.
# Rough costs, in runs of the original on one sequence.
_TO_REFIT, _TO_REFIT_ON_ONE, _TO_RESCALE_ON_ONE = 700, 6, 7
_REFIT_SHARE = 0.7  # Of the time.
_SAVE_SECONDS = 30


@dataclasses.dataclass
class _Work:
    """The state of a tuning run, from which it can resume."""

    job: str  # A digest of the models and the text, and the length asked for.
    params: Params
    factors: ScaleFactors
    ids: np.ndarray
    sequences: int = 0  # How many to learn from, or 0 until that is planned.
    layers: int = 0  # How many are refitted so far.
    seconds: float = 0.0
    seconds_before_steps: float = 0.0

    def save(self, path: Path) -> None:
        counts = {name: x for name, x in vars(self).items() if isinstance(x, str | int | float)}
        tensors = {**self.params, **self.factors._asdict(), "ids": self.ids}
        write_tensors(path, tensors, {"tuning": json.dumps(counts)})

    def resumed(self, path: Path) -> "_Work":
        tensors, metadata = read_tensors(path)
        counts = json.loads(metadata.get("tuning", "{}"))
        if counts.get("job") != self.job:
            raise InputError(
                f"{path} is not the work of tuning this model with this reference, text and "
                "length. Repeat the first call, or move that file away."
            )
        factors, ids = ScaleFactors(*map(tensors.pop, ScaleFactors._fields)), tensors.pop("ids")
        params = {name: jax.device_put(tensors[name]) for name in self.params}
        return _Work(**counts, params=params, factors=factors, ids=ids)


def tune(
    lm: AnyModel,
    original: AnyModel,
    *,
    text: StrPath | None = None,
    minutes: float = 20.0,
    steps: int | None = None,
    state: StrPath | None = None,
    progress: StageProgress | None = None,
) -> LanguageModel:
    """Returns `lm` with a lower KL divergence from `original`, in the same formats and size.

    Args:
        text: UTF-8 text or JSON Lines to learn from. By default the original writes its own.
        minutes, steps: When to stop. With `steps`, time does not count and the result repeats.
        state: A file that keeps the work so far. If it exists, the work resumes from it.
        progress: Is called with a stage's name, its share done, and in the last a batch's KL.
    """
    lm, original = unwrap(lm), unwrap(original)
    _check_pair(lm, original)
    length = f"{minutes:g} minutes" if steps is None else f"{steps} steps"
    if not (0 < minutes < math.inf if steps is None else steps >= 1):
        raise InputError(f"Cannot tune for {length}. Give a positive number.")
    config, path = lm.config, None if state is None else expanded(state)
    ids = np.zeros((0, corpus.sequence_length(config)), np.int32)
    if text is not None:
        ids = corpus.from_file(lm, expanded(text), _MOST_SEQUENCES)
    job = f"{_digest(lm, original, ids)} for {length}"
    work = _Work(job, lm.params, ScaleFactors.ones(config, lm.params), ids)
    if path and path.exists():
        work = work.resumed(path)
    started, saved = time.monotonic() - work.seconds, work.seconds

    def note(stage: str, done: float, kl: float | None = None) -> None:
        nonlocal saved
        work.seconds = time.monotonic() - started
        if path and work.seconds > saved + _SAVE_SECONDS:
            work.save(path)
            saved = work.seconds
        if progress:
            progress(stage, done, kl)

    def share_done() -> float:
        taken = int(work.factors.steps)
        read = 0 if text is None else taken * rescaling.BATCH / (_MOST_PASSES * len(ids))
        if steps is not None:
            return min(1.0, max(read, taken / steps))
        left = 60 * minutes - (time.monotonic() - started)
        spent = 1 - left / (60 * minutes - work.seconds_before_steps) if left > 0 else 1.0
        return min(1.0, max(read, spent))

    if path:
        work.save(path)  # A file that cannot be written should waste no work.
    try:
        work.sequences = work.sequences or _plan(original, minutes, steps)
        if text is None:
            _write_text(work, dataclasses.replace(lm, params=original.params), note)
        if work.layers < config.layers and not work.factors.steps:
            _refit(work, lm, original, note)
        work.seconds_before_steps = work.seconds_before_steps or time.monotonic() - started
        while (done := share_done()) < 1:
            work.factors, kl = work.factors.step(
                config, work.params, original.params, work.ids, done
            )
            note("Tuning scales", share_done(), kl)
    finally:
        if path:
            work.save(path)
    return dataclasses.replace(lm, params=work.factors.folded(config, work.params), errors=())


def _check_pair(lm: LanguageModel, original: LanguageModel) -> None:
    if not network.is_packed(lm.params):
        raise InputError("This model has no quantized weights. Quantize it before tuning it.")
    refuse_hooks(lm)
    # Stacks of experts may be packed: gpt-oss has no other original.
    if network.is_packed({name: w for name, w in original.params.items() if w.ndim == 2}):
        raise InputError("The reference is quantized. Give the model's float original.")
    if lm.config != original.config:
        raise InputError("The reference has another architecture. Give the model's float original.")


def _digest(lm: LanguageModel, original: LanguageModel, ids: np.ndarray) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves((lm.params, original.params, ids)):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _plan(original: LanguageModel, minutes: float, steps: int | None) -> int:
    """Returns how many sequences there is time for. If they are few, there will be no refit."""
    length = corpus.sequence_length(original.config)
    most = max(_LEAST_TO_REFIT, int(_MOST_STATE_BYTES / (8 * length * original.config.hidden_size)))
    if steps is not None:
        return min(most, rescaling.BATCH * steps)
    times, ids = [], np.zeros((rescaling.BATCH, length), np.int32)
    for _ in range(3):
        start = time.monotonic()
        original(ids).block_until_ready()
        times.append((time.monotonic() - start) / len(ids))
    runs = 60 * minutes / min(times)
    count = (_REFIT_SHARE * runs - _TO_REFIT) / _TO_REFIT_ON_ONE
    if not isinstance(original.config, SupportsRefitting):
        return min(most, math.ceil(runs / _TO_RESCALE_ON_ONE))
    if count >= _LEAST_TO_REFIT:
        return int(min(most, count))
    return min(_LEAST_TO_REFIT - 1, math.ceil(runs / _TO_RESCALE_ON_ONE))


def _write_text(work: _Work, original: LanguageModel, note: Callable[..., None]) -> None:
    """Samples the text to learn from. In int8, the original writes several times as fast."""
    writer = quantize(original, "int8", *original.example).model
    while len(work.ids) < work.sequences:
        seed = 1 + len(work.ids) // corpus.SEQUENCES  # Calibration has seen the text of seed 0.
        new = zip(range(len(work.ids), work.sequences), corpus.sampled(writer, seed), strict=False)
        work.ids = np.concatenate([work.ids, [sequence for _, sequence in new]])
        note("Writing text", len(work.ids) / work.sequences)


def _refit(
    work: _Work, lm: LanguageModel, original: LanguageModel, note: Callable[..., None]
) -> None:
    """Refits the layers, and keeps the result only if it is better: after QAT it may not be."""
    ids, layers = work.ids[: work.sequences], lm.config.layers
    if not isinstance(lm.config, SupportsRefitting):
        message = f"{lm.config.family} layers cannot be refitted. Only scales will be tuned."
        return warn(message)
    if len(ids) < _LEAST_TO_REFIT:
        warn(
            f"There is text or time for only {ids.size:,} tokens, and refitting the layers needs "
            f"{_LEAST_TO_REFIT * ids.shape[1]:,}. Only scales will be tuned."
        )
        return
    held = {"text": ids[:_HELD_OUT].ravel().tolist(), "chunks": _HELD_OUT, "context": ids.shape[1]}

    def divergence(params: Params) -> float:
        return evaluate(dataclasses.replace(lm, params=params), reference=original, **held).kl or 0

    note("Refitting layers", work.layers / layers)
    with serial_blas():
        for params in refit(original, work.params, ids[_HELD_OUT:], work.layers):
            if work.layers + 1 == layers:
                params = min(params, lm.params, key=divergence)
            work.params, work.layers = params, work.layers + 1
            note("Refitting layers", work.layers / layers)
