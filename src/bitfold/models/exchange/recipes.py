"""Keeps the quantization of a language model to what an export can hold."""

import warnings
from collections.abc import Mapping

from bitfold.formats import BLOCK, Format
from bitfold.io.export_targets import COMPRESSED_TENSORS, GGUF, TARGETS, check_format
from bitfold.models.checkpoint import tables
from bitfold.models.exchange import compressed_export
from bitfold.models.model import LanguageModel
from bitfold.ptq import Budget
from bitfold.ptq.budget import PLAIN_ERRORS, Allotment
from bitfold.transform import Target

_LADDERS = {
    GGUF: ("mxfp4", "nl4", "int5", "int8"),  # nl4 beats int4, and the larger Q4_1 too.
    COMPRESSED_TENSORS: tuple(f"int{bits}" for bits in range(2, 9)),
}


def check_model(target: str, lm: LanguageModel) -> None:
    if target not in TARGETS:
        raise ValueError(f"Unknown target {target!r}. Use {' or '.join(TARGETS)}.")
    if target == COMPRESSED_TENSORS:
        return compressed_export.check_model(lm)
    from bitfold.models.exchange import gguf_export  # The gguf package is slow to import.

    gguf_export.check_model(lm)


def check_formats(target: str, lm: LanguageModel, formats: Mapping[str, Format]) -> None:
    for name, format in formats.items():
        if name not in _widened(target, lm):
            check_format(target, name, format, lm.params[name].shape[0])


def packable(target: str, lm: LanguageModel) -> list[str]:
    """Names the matrices that a budget may pack."""
    positions = tables(lm.config)[2:]
    matrices = [name for name, w in lm.params.items() if w.ndim == 2 and name not in positions]
    fitting = [n for n in matrices if n in _widened(target, lm) or not len(lm.params[n]) % BLOCK]
    if left := [name for name in matrices if name not in fitting]:
        warnings.warn(
            f"{len(left)} matrices stay in float, such as {left[0]}: {target} needs their inputs "
            f"to be a multiple of {BLOCK}.",
            stacklevel=4,
        )
    return fitting


def allot(
    target: str, budget: Budget, lm: LanguageModel, targets: Mapping[str, Target]
) -> Allotment:
    ladder = {Format(level_set): PLAIN_ERRORS[level_set] for level_set in _LADDERS[target]}
    bundles = compressed_export.fused(lm.config) if target == COMPRESSED_TENSORS else ()
    fixed = dict.fromkeys(_widened(target, lm), Format("int8"))
    return Allotment(budget, lm.params, targets, ladder, bundles, fixed)


def _widened(target: str, lm: LanguageModel) -> list[str]:
    """Names the matrices that go out in float, whatever their format."""
    return tables(lm.config) if target == COMPRESSED_TENSORS else []
