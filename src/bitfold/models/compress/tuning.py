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
from bitfold.io.paths import StrPath, expanded
from bitfold.io.tensors import read_metadata, read_tensors, write_tensors
from bitfold.models import network
from bitfold.models.compress import corpus, rescaling
from bitfold.models.compress.refitting import can_refit, refit
from bitfold.models.compress.rescaling import ScaleFactors
from bitfold.models.evaluation.quality import evaluate
from bitfold.models.families.building_blocks import Params
from bitfold.models.language_model import AnyModel, LanguageModel, unwrap_decoder
from bitfold.ptq.quantization import quantize
from bitfold.ptq.threads import serial_blas
from bitfold.transform.hooks.hooked import refuse_hooks

StageProgress = Callable[[str, float, float | None], None]

_MAX_SEQUENCES = 4096
_MAX_STATE_BYTES = 1e9  # Both models' hidden states, for the sequences that refitting sees.
_MIN_REFIT_SEQUENCES = 2 * corpus.SEQUENCES
_MAX_PASSES = 2  # Epochs over a user's text. More would overfit it.
_HELD_OUT = 4  # Validation sequences for the refit.
# Rough costs, in forward passes of the original on one sequence. The last two are per sequence.
_REFIT_SETUP_COST, _REFIT_COST, _RESCALE_COST = 700, 6, 7
_REFIT_SHARE = 0.7  # The share of the time that refitting may take.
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
        counts = json.loads((read_metadata(path) or {}).get("tuning", "{}"))
        if counts.get("job") != self.job:
            raise InputError(
                f"{path} is not the work of tuning this model with this reference, text and "
                "length. Repeat the first call, or move that file away."
            )
        tensors, _ = read_tensors(path)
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
        text: Text, JSON Lines or CSV to learn from. By default the original writes its own.
        minutes, steps: When to stop. With `steps`, time does not count and the result repeats.
        state: A file that keeps the work so far. If it exists, the work resumes from it.
        progress: Is called with a stage's name, its share done, and in the last a batch's KL.
    """
    lm, original = unwrap_decoder(lm), unwrap_decoder(original)
    _check_pair(lm, original)
    length = f"{minutes:g} minutes" if steps is None else f"{steps} steps"
    if not (0 < minutes < math.inf if steps is None else steps >= 1):
        raise InputError(f"Cannot tune for {length}. Give a positive number.")
    config, path = lm.config, None if state is None else expanded(state)
    ids = np.zeros((0, corpus.sequence_length(config)), np.int32)
    if text is not None:
        ids = corpus.from_file(lm, expanded(text), _MAX_SEQUENCES)
    job = f"{_digest(lm, original, ids)} for {length}"
    work = _Work(job, lm.params, ScaleFactors.ones(config, lm.params), ids)
    if path and path.is_file():
        work = work.resumed(path)
    started, saved = time.monotonic() - work.seconds, work.seconds

    def report(stage: str, done: float, kl: float | None = None) -> None:
        nonlocal saved
        work.seconds = time.monotonic() - started
        if path and work.seconds > saved + _SAVE_SECONDS:
            work.save(path)
            saved = work.seconds
        if progress:
            progress(stage, done, kl)

    def share_done() -> float:
        taken = int(work.factors.steps)
        read = 0 if text is None else taken * rescaling.BATCH / (_MAX_PASSES * len(ids))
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
            _write_text(work, dataclasses.replace(lm, params=original.params), report)
        if work.layers < config.layers and not work.factors.steps:
            _refit(work, lm, original, report)
        work.seconds_before_steps = work.seconds_before_steps or time.monotonic() - started
        while (done := share_done()) < 1:
            work.factors, kl = work.factors.step(
                config, work.params, original.params, work.ids, done
            )
            report("Tuning scales", share_done(), kl)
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
    limit = max(
        _MIN_REFIT_SEQUENCES, int(_MAX_STATE_BYTES / (8 * length * original.config.hidden_size))
    )
    if steps is not None:
        return min(limit, rescaling.BATCH * steps)
    times, ids = [], np.zeros((rescaling.BATCH, length), np.int32)
    for _ in range(3):
        start = time.monotonic()
        original(ids).block_until_ready()
        times.append((time.monotonic() - start) / len(ids))
    runs = 60 * minutes / min(times)
    count = (_REFIT_SHARE * runs - _REFIT_SETUP_COST) / _REFIT_COST
    if can_refit(original.config):
        if count >= _MIN_REFIT_SEQUENCES:
            return int(min(limit, count))
        limit = _MIN_REFIT_SEQUENCES - 1
    return min(limit, math.ceil(runs / _RESCALE_COST))


def _write_text(work: _Work, original: LanguageModel, report: Callable[..., None]) -> None:
    """Samples the text to learn from. In int8, the original writes several times as fast."""
    writer = quantize(original, "int8", *original.example).model
    while len(work.ids) < work.sequences:
        seed = 1 + len(work.ids) // corpus.SEQUENCES  # Calibration has seen the text of seed 0.
        new = zip(range(len(work.ids), work.sequences), corpus.sampled(writer, seed), strict=False)
        work.ids = np.concatenate([work.ids, [sequence for _, sequence in new]])
        report("Writing text", len(work.ids) / work.sequences)


def _refit(
    work: _Work, lm: LanguageModel, original: LanguageModel, report: Callable[..., None]
) -> None:
    """Refits the layers, and keeps the result only if it is better: after QAT it may not be."""
    ids, layers = work.ids[: work.sequences], lm.config.layers
    if not can_refit(lm.config):
        return warn(f"{lm.config.family} layers cannot be refitted. Only scales will be tuned.")
    if len(ids) < _MIN_REFIT_SEQUENCES:
        return warn(
            f"There is text or time for only {ids.size:,} tokens, and refitting the layers needs "
            f"{_MIN_REFIT_SEQUENCES * ids.shape[1]:,}. Only scales will be tuned."
        )
    held = {"text": ids[:_HELD_OUT].ravel().tolist(), "chunks": _HELD_OUT, "context": ids.shape[1]}

    def divergence(params: Params) -> float:
        return evaluate(dataclasses.replace(lm, params=params), reference=original, **held).kl or 0

    report("Refitting layers", work.layers / layers)
    with serial_blas():
        for params in refit(original, work.params, ids[_HELD_OUT:], work.layers):
            if work.layers + 1 == layers:
                params = min(params, lm.params, key=divergence)
            work.params, work.layers = params, work.layers + 1
            report("Refitting layers", work.layers / layers)
