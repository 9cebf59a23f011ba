"""Keeps the quantization of a language model to what an export can hold."""

from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK
from bitfold.io.export_targets import COMPRESSED_TENSORS, GGUF, TARGETS, check_format
from bitfold.models.checkpoint.exchange import compressed_export
from bitfold.models.language_model import LanguageModel
from bitfold.ptq.budget import PLAIN_ERRORS, BitAllocation, Budget, Choices, candidates_of
from bitfold.transform.planning import Plan

_CANDIDATES = {
    GGUF: ("mxfp4", "nl4", "int5", "int8"),  # nl4 beats int4, and the larger Q4_1 too.
    COMPRESSED_TENSORS: tuple(f"int{bits}" for bits in range(2, 9)),
}


def check_model(target: str, lm: LanguageModel) -> None:
    if target not in TARGETS:
        raise InputError(f"Unknown target {target!r}. Use {' or '.join(TARGETS)}.")
    if target == COMPRESSED_TENSORS:
        return compressed_export.check_model(lm)
    # The gguf package is slow to import.
    from bitfold.models.checkpoint.exchange import gguf_export

    gguf_export.check_model(lm)


def check_choices(target: str, lm: LanguageModel, choices: Choices) -> None:
    widened = _widened(target, lm)
    for name, choice in choices.items():
        if isinstance(choice, Format) and name not in widened:
            check_format(target, name, choice, lm.params[name].shape[-2])


def allocate(
    target: str, budget: Budget, lm: LanguageModel, plan: Plan, activations: str | None
) -> BitAllocation:
    config, widened = lm.config, _widened(target, lm)
    small_tables = (name for name in config.embeddings if name not in config.vocabulary_matrices)
    others = *small_tables, *config.float_matrices
    odd = [
        name
        for name, (w, _) in plan.targets.items()
        if w.shape[-2] % BLOCK and name not in (*widened, *others)
    ]
    if odd:
        warn(
            f"{len(odd)} matrices stay in float, such as {odd[0]}: {target} needs their inputs "
            f"to be a multiple of {BLOCK}."
        )
    fixed: dict[str, Format | str] = {name: Format.parse("int8", activations) for name in widened}
    fixed |= dict.fromkeys([*odd, *others], f"{target} holds it only in float")
    errors = {name: PLAIN_ERRORS[name] for name in _CANDIDATES[target]}
    groups = compressed_export.fused(lm.config) if target == COMPRESSED_TENSORS else ()
    return BitAllocation(budget, plan, candidates_of(errors, "", activations), groups, fixed)


def _widened(target: str, lm: LanguageModel) -> list[str]:
    return compressed_export.in_float(lm.config) if target == COMPRESSED_TENSORS else []
