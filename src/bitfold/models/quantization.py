"""Quantizes a checkpoint a tensor at a time, without ever holding it in float."""

import dataclasses
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from bitfold.formats import Format
from bitfold.models import corpus, files
from bitfold.models.calibration import Calibration
from bitfold.models.checkpoint import Checkpoint, tables, to_float32
from bitfold.models.model import LanguageModel
from bitfold.ptq import Budget
from bitfold.ptq.budget import Allotment
from bitfold.ptq.calibration import stand_in
from bitfold.ptq.encoding import encode, sensitivity
from bitfold.ptq.methods import format_for
from bitfold.ptq.quantization import warn_of_calibration
from bitfold.transform import Outcome, Target

Progress = Callable[[int, int], None]
T = TypeVar("T")

_SURVEYED = 16  # Sequences that a budget's sensitivities are measured on.


def quantize_language_model(
    checkpoint: Checkpoint,
    format: Format | Budget,
    method: str,
    text: str | None,
    progress: Progress | None,
) -> LanguageModel:
    lm = checkpoint.model
    if files.TOKENIZER in lm.tokenizer.files:  # A damaged one should not wait for its first use.
        lm.tokenizer.encode("")
        lm.tokenizer.named_ids("eos_token")
    targets = {name: Target(w, (0,)) for name, w in lm.params.items() if w.ndim == 2}
    formats = None if isinstance(format, Budget) else _plain_formats(lm, format, method)
    targets = {name: targets[name] for name in formats or targets}
    floats = {
        name: jax.device_put(to_float32(name, w))
        for name, w in lm.params.items()
        if name not in targets
    }

    if formats and method == "rtn" and text is None:
        steps = _Steps(checkpoint, progress, len(targets))
        outcomes = {name: encode(name, targets[name], formats[name]) for name in steps(targets)}
    else:
        choice = formats or Allotment(format, lm.params | floats, targets, None)  # type: ignore[arg-type]
        outcomes = _calibrated(checkpoint, floats, targets, choice, method, text, progress)

    def leaf(name: str) -> jax.Array:
        packed = outcomes[name].packed if name in outcomes else floats[name]
        return jax.device_put(to_float32(name, lm.params[name])) if packed is None else packed

    errors = {name: o.error for name, o in outcomes.items() if o.error is not None}
    return dataclasses.replace(lm, params={name: leaf(name) for name in lm.params}, errors=errors)


def _plain_formats(lm: LanguageModel, format: Format, method: str) -> dict[str, Format]:
    """The vocabulary is int8, and positions stay float, as GGUF wants them."""
    vocabulary = Format("int8", activations=format.activations)
    matrices = [name for name, w in lm.params.items() if w.ndim == 2]
    formats = {
        name: format_for(method, format) for name in matrices if name not in tables(lm.config)
    }
    return formats | dict.fromkeys((lm.config.table, lm.config.head), vocabulary)


def _calibrated(
    checkpoint: Checkpoint,
    floats: Mapping[str, jax.Array],
    targets: Mapping[str, Target],
    choice: Mapping[str, Format | None] | Allotment,
    method: str,
    text: str | None,
    progress: Progress | None,
) -> dict[str, Outcome]:
    lm = checkpoint.model
    ids = None if text is None else corpus.from_text(lm, text)
    sweeps = 1 + isinstance(choice, Allotment)
    total = (1 + sweeps) * len(targets) + lm.config.layers + corpus.SEQUENCES * (ids is None)
    steps = _Steps(checkpoint, progress, total)

    params = {**floats, **{name: stand_in(name, targets[name]) for name in steps(targets)}}
    if ids is None:
        batches = corpus.sampled(dataclasses.replace(lm, params=params))
        ids = np.stack(list(steps(row for batch in batches for row in batch)))
    elif ids.size < (needed := 2 * max(lm.config.width, lm.config.mlp_width)):
        warnings.warn(
            f"Too little calibration data: the text gave {ids.size} tokens, and this model wants "
            f"at least {needed}.",
            stacklevel=4,
        )

    with tempfile.TemporaryDirectory(prefix="bitfold-") as folder:
        calibration = Calibration(lm.config, params, ids, Path(folder))
        list(steps(calibration.forward()))
        if isinstance(choice, Allotment):
            survey = steps(calibration.sweep(min(_SURVEYED, len(ids))))
            choice = choice.choose(
                {name: sensitivity(targets[name], method, found) for name, found in survey}
            )
        outcomes = {}
        for name, found in steps(calibration.sweep(len(ids))):
            del params[name]  # The result takes the stand-in's place in memory.
            if format := choice[name]:
                outcomes[name] = encode(name, targets[name], format, method, found)
            else:
                outcomes[name] = Outcome(None)
    if text is None or ids.size >= needed:
        warn_of_calibration(outcomes)
    return outcomes


class _Steps:
    """Counts the items of loops as progress, and lets go of the checkpoint's pages after each."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress | None, total: int) -> None:
        self._checkpoint, self._progress, self._total, self._done = checkpoint, progress, total, 0

    def __call__(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self._checkpoint.release()
            self._done += 1
            if self._progress:
                self._progress(self._done, self._total)
