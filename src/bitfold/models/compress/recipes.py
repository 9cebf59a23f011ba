"""`models.quantize`: opens a checkpoint, and gives the pipeline formats and calibration data."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bitfold.caller import warn
from bitfold.defaults import BITS_PER_WEIGHT, SPEECH_BITS_PER_WEIGHT
from bitfold.errors import InputError
from bitfold.formats.format import Format, refuse_fixed_activations
from bitfold.formats.qarray import QArray
from bitfold.io.joined import JoinedArray
from bitfold.io.paths import StrPath, expanded
from bitfold.models.base import Model, keeping_report
from bitfold.models.checkpoint.hub import locate
from bitfold.models.checkpoint.opening import Checkpoint, to_float32
from bitfold.models.compress import corpus, resuming, target_recipes, text_pairs
from bitfold.models.compress.layerwise import layerwise_statistics, widest_input
from bitfold.models.encoder_decoder import EncoderDecoder
from bitfold.models.encoders.decoder_states import DecoderStates
from bitfold.models.encoders.encoder import Encoder, ImageEncoder, TextEncoder
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.language_model import LanguageModel
from bitfold.models.metadata import files
from bitfold.models.speech import calibration as speech_calibration
from bitfold.models.speech.transcription import is_speech_model
from bitfold.ptq.budget import Budget, Choices
from bitfold.ptq.calibration import WholeModelStatistics
from bitfold.ptq.journal import Journal
from bitfold.ptq.methods import METHODS, Method, format_for
from bitfold.ptq.pipeline import (
    TOO_LITTLE,
    FormatRule,
    Recipe,
    StatisticsSource,
    allocate_bits,
    choose_formats,
    quantize_plan,
)
from bitfold.ptq.progress import Progress, StepCounter
from bitfold.ptq.stand_in import stand_in
from bitfold.transform.planning import Plan

DEFAULT_BUDGET = Budget(BITS_PER_WEIGHT)
_ENOUGH_SAMPLES = 64
# An image model's covariances shrink by these shares, since its calibration images are few.
_SHRINKAGE_OF_PHOTOGRAPHS, _SHRINKAGE_OF_INVENTIONS = 0.2, 1.0
_SHRINKAGE_OF_SOURCES = 0.05, 0.2  # An encoder-decoder's, for given and for invented ones.


def quantize(
    model: StrPath,
    format: str | Format | FormatRule | Budget = DEFAULT_BUDGET,
    *,
    method: str | None = None,
    calibration: StrPath | None = None,
    target: str | None = None,
    activations: str | None = None,
    progress: Progress | None = None,
    state: StrPath | None = None,
) -> LanguageModel | TextEncoder | ImageEncoder:
    """Quantizes a folder, GGUF file or hub model. A language model is never held whole in float.

    Args:
        model: Its path or hub name. For a model that is loaded already, use `bitfold.quantize`.
        format: A `Budget`; or one format for all matrices, with the vocabulary in int8; or a
            function of a tensor's name and array that returns a format, or None to leave it in
            float. The function decides for embedding tables too. If none is given, a speech model
            gets 5.5 bits a weight.
        method: "rtn", "awq" or "gptq". By default "gptq" for a budget, and otherwise "rtn", which
            then uses no data unless it is given `calibration`.
        calibration: A file of text, JSON Lines or CSV, or a folder of images or of recordings.
            By default a language model writes its own text, and an encoder gets invented inputs.
        target: "gguf" or "compressed-tensors". A budget keeps to the formats of that export, and
            what it could not hold is refused before any work.
        activations: How the kernels round activations, in place of the formats' own setting.
        progress: Is called with the steps done and their total. Steps take about equally long.
        state: A folder that keeps the work so far, every 30 seconds and on an interrupt. The same
            call resumes from it, and any other starts anew. A short run leaves it alone.
    """
    (quantized,) = quantize_each(
        model, [format], method, calibration, target, activations, progress, state
    )
    return quantized


def quantize_each(
    model: StrPath,
    formats: Sequence[str | Format | FormatRule | Budget],
    method: str | None = None,
    calibration: StrPath | None = None,
    target: str | None = None,
    activations: str | None = None,
    progress: Progress | None = None,
    state: StrPath | None = None,
) -> list[Any]:
    """As `quantize` for each of `formats`, from one calibration."""
    rules = [
        f if isinstance(f, Budget) or callable(f) else Format.parse(f, activations) for f in formats
    ]
    has_budget = any(isinstance(rule, Budget) for rule in rules)
    method = ("gptq" if has_budget else "rtn") if method is None else method
    if method not in METHODS:
        raise InputError(f"Unknown method {method!r}. Use one of {', '.join(METHODS)}.")
    checkpoint = open_float(model)
    rules = [default_budget(checkpoint.model) if f is DEFAULT_BUDGET else f for f in rules]
    original = _with_packed_experts(checkpoint.model, rules, activations)
    plan, steps = _CheckpointPlan(original), StepCounter(progress, checkpoint.release)
    recipes = [_recipe(original, plan, rule, method, target, activations) for rule in rules]

    data = None if calibration is None else expanded(calibration)
    needs_data = has_budget or method != "rtn" or data is not None
    with contextlib.ExitStack() as stack:
        journal = source = None
        if state is not None:
            pairs = zip(rules, recipes, strict=True)  # A function counts by its choices.
            chosen = [rule if isinstance(rule, Budget) else own for rule, own in pairs]
            settings = chosen, method, target, activations
            job = resuming.job_of(locate(model), data, expanded(state), *settings)
            journal = stack.enter_context(resuming.journal_in(expanded(state), job))
        if needs_data:
            source = stack.enter_context(_statistics(original, plan, method, data, steps, journal))
        qmodels = quantize_plan(plan, recipes, method, source, steps, journal=journal)
    return list(map(keeping_report, qmodels))


def default_budget(model: Model) -> Budget:
    return Budget(SPEECH_BITS_PER_WEIGHT) if is_speech_model(model) else DEFAULT_BUDGET


def open_float(model: StrPath) -> Checkpoint:
    checkpoint = Checkpoint(locate(model), float_only=True)
    original = checkpoint.model
    if files.TOKENIZER in original.side_files and not isinstance(original, ImageEncoder):
        original.tokenizer.encode("")  # A damaged one should not wait for its first use.
        original.tokenizer.named_ids("eos_token")
    return checkpoint


def _with_packed_experts(model: Any, rules: Sequence[Any], activations: str | None) -> Any:
    """Experts that a checkpoint holds packed keep their codes, and take only the `activations`."""
    packed = {name: w for name, w in model.params.items() if isinstance(w, QArray)}
    if not packed:
        return model
    warn(f"The experts are packed as {next(iter(packed.values())).format} already, and stay so.")
    asked = {rule.activations for rule in rules if isinstance(rule, Format)}
    activations = activations or (asked.pop() if len(asked) == 1 else None)
    for name, w in packed.items():
        packed[name] = dataclasses.replace(w, format=Format.parse(w.format, activations))
        refuse_fixed_activations(packed[name].format)
    return dataclasses.replace(model, params=model.params | packed)


class _CheckpointPlan(Plan):
    """A language model's matrices stay mapped from disk. What is not packed becomes float32."""

    def __init__(self, model: Model) -> None:
        is_mapped = isinstance(model.config, DecoderFamily | DecoderStates)
        loaded = {name: w for name, w in model.params.items() if w.ndim < 2 or not is_mapped}
        params = model.params | _in_float32(loaded)
        joined = {name: w for name, w in params.items() if isinstance(w, JoinedArray)}
        # Tracing needs only their shapes, so they are not read before they are packed.
        params |= {
            name: np.broadcast_to(np.zeros((), w.dtype), w.shape) for name, w in joined.items()
        }
        super().__init__(dataclasses.replace(model, params=params), None, model.example, {})
        self.weights |= joined
        for name in joined.keys() & self.targets.keys():
            self.targets[name] = self.targets[name]._replace(weight=joined[name])

    def float_bytes(self, path: str) -> int:
        w = self.weights[path]
        return w.nbytes if isinstance(w, QArray) else 4 * w.size

    def _final_uses(self, model: Any) -> Any:
        return self._uses, ()  # The report of a checkpoint is traced when it is asked for.

    def model(self, packed: Mapping[str, Any]) -> Any:
        floats = {path: w for path, w in self.weights.items() if path not in packed}
        return super().model({**_in_float32(floats), **packed})


def _in_float32(params: Params) -> Params:
    mapped = {name: w for name, w in params.items() if isinstance(w, np.ndarray | JoinedArray)}
    return {name: jax.device_put(to_float32(name, w)) for name, w in mapped.items()}


def _recipe(
    model: Model,
    plan: Plan,
    rule: Format | FormatRule | Budget,
    method: str,
    target: str | None,
    activations: str | None,
) -> Recipe:
    if target is None:
        if isinstance(rule, Budget):
            # Other models' inputs are invented, or few, and often in one of many languages.
            is_decoder = not isinstance(model, Encoder | EncoderDecoder)
            return allocate_bits(plan, rule, activations, _kept_in_float(model), is_decoder)
        return _choices(model, plan, rule, method, activations)
    if not isinstance(model, LanguageModel) or isinstance(model, EncoderDecoder):
        raise InputError(
            f"Only language models without an encoder are exported as {target}. Give no target."
        )
    target_recipes.check_model(target, model)
    if isinstance(rule, Budget):
        return target_recipes.allocate(target, rule, model, plan, activations)
    choices = _choices(model, plan, rule, method, activations)
    target_recipes.check_choices(target, model, choices)
    return choices


def _choices(
    model: Model, plan: Plan, rule: Format | FormatRule, method: str, activations: str | None
) -> Choices:
    """With one format, the vocabulary is int8 and other embeddings stay float, as GGUF wants."""
    choices = choose_formats(plan, rule, method, activations)
    if not isinstance(rule, Format):
        return choices
    config, int8 = model.config, Format("int8", activations=rule.activations)
    int8 = format_for(method, int8) if isinstance(model, Encoder | EncoderDecoder) else int8
    special: dict[str, Format | str] = dict.fromkeys(config.embeddings, "a small embedding table")
    special |= dict.fromkeys(config.vocabulary_matrices, int8)
    special |= _kept_in_float(model)
    return {path: special.get(path, choice) for path, choice in choices.items()}


def _kept_in_float(model: Model) -> dict[str, Format | str]:
    return dict.fromkeys(model.config.float_matrices, "small, and its errors would cost much")


@contextlib.contextmanager
def _statistics(
    model: LanguageModel | Encoder,
    plan: Plan,
    method: str,
    data: Path | None,
    steps: StepCounter,
    journal: Journal | None,
) -> Iterator[StatisticsSource]:
    if isinstance(model, Encoder):
        batches = list(model.calibration_batches(data))
        is_ample = sum(len(batch[0]) for batch in batches) >= _ENOUGH_SAMPLES
        shrinkage = _SHRINKAGE_OF_INVENTIONS if data is None else _SHRINKAGE_OF_PHOTOGRAPHS
        shrinkage = shrinkage if isinstance(model, ImageEncoder) else 0.0
        on_samples = Method(method, batches, None, model.gives_logits, shrinkage, is_ample)
        yield WholeModelStatistics(plan, on_samples, model.example, {}, steps)
        return
    if isinstance(model, EncoderDecoder):
        packed = plan.model({path: stand_in(path, each) for path, each in plan.targets.items()})
        maker = speech_calibration if is_speech_model(model) else text_pairs
        pairs, masks = zip(*maker.batches(packed, data), strict=True)
        del packed
        shrinkage = _SHRINKAGE_OF_SOURCES[data is None]
        is_babble = maker is speech_calibration and data is None
        emphasis = speech_calibration.emphasis(plan.targets) if is_babble else {}
        on_pairs = Method(method, pairs, masks, True, shrinkage, True, emphasis)
        yield WholeModelStatistics(plan, on_pairs, model.example, {}, steps)
        return
    ids = None if data is None else corpus.from_file(model, data)
    with layerwise_statistics(plan, model.config, ids, steps, journal) as source:
        if ids is not None and ids.size < (wanted := 2 * widest_input(model.config)):
            source.warns_of_few_rows = False  # One warning replaces those of each weight.
            warn(
                f"{TOO_LITTLE}: the text gave {ids.size} tokens, and this model wants at least "
                f"{wanted}."
            )
        yield source
