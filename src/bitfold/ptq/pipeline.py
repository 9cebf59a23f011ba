"""The one pipeline from float weights to packed ones: choose formats, calibrate, and encode.

A user's model and a checkpoint both come here as a `Plan`. They differ only in the source of their
statistics: the whole model at once, or a layer at a time.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Protocol

from bitfold.caller import warn
from bitfold.formats.format import Format, refuse_fixed_activations, weight_spelling
from bitfold.formats.packing import packed_bytes
from bitfold.ptq.budget import (
    ROTATED_ERRORS,
    BitAllocation,
    Budget,
    Choices,
    Sensitivity,
    candidates_of,
)
from bitfold.ptq.channel_scales import suited_to_outliers
from bitfold.ptq.encoding import encode_all, sensitivities
from bitfold.ptq.journal import Journal
from bitfold.ptq.methods import format_for
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.statistics import StackStatistics, statistics_bytes
from bitfold.ptq.threads import serial_blas
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.planning import Outcome, Plan
from bitfold.transform.wrappers.quantized import Quantized

TOO_LITTLE = "Too little calibration data"
# A budget needs every weight's statistics before it can choose. If they are larger than this, it
# chooses from a survey, a first pass over part of the data, and encoding gathers them again.
_MAX_HELD_BYTES = 1e9
_WEIGHTS_A_STEP = 4  # Without calibration. They are encoded side by side.

FormatRule = Callable[[str, Any], str | Format | None]
Recipe = Choices | BitAllocation
Sweep = Iterator[dict[str, StackStatistics]]


class StatisticsSource(Protocol):
    """Runs calibration data through a plan's model.

    Attributes:
      survey_share: The share of the data that a survey reads. None if it can be read only once.
      warns_of_few_rows: Whether a weight that saw little data deserves a warning.
    """

    survey_share: float | None
    warns_of_few_rows: bool

    def sweep(
        self, paths: Sequence[str], is_survey: bool = False, done: Collection[str] = ()
    ) -> Sweep:
        """Yields the statistics of the targets at `paths`, some at a time and each once.

        It may leave out those that are `done`. It expects its steps at once, before it is iterated.
        """


def allocate_bits(
    plan: Plan,
    budget: Budget,
    activations: str | None,
    fixed: Choices | None = None,
    knows_frequencies: bool = True,
) -> BitAllocation:
    candidates = candidates_of(ROTATED_ERRORS, "/rotated", activations)
    return BitAllocation(budget, plan, candidates, fixed=fixed, knows_frequencies=knows_frequencies)


def choose_formats(
    plan: Plan, rule: Format | FormatRule, method: str, activations: str | None
) -> Choices:
    """Returns each target's format, or the reason why it stays in float."""

    def choose(path: str) -> Format | str:
        weight, axes = plan.targets[path]
        choice = rule(path, plan.weights[path]) if callable(rule) else rule
        if choice is None:
            return "left in float by the format function"
        format = format_for(method, Format.parse(choice, activations))
        is_smaller = packed_bytes(weight.shape, format, axes) < plan.float_bytes(path)
        return format if is_smaller else f"no smaller as {weight_spelling(format)}"

    return {path: choose(path) for path in plan.targets}


def quantize_plan(
    plan: Plan,
    recipes: Sequence[Recipe],
    method: str,
    source: StatisticsSource | None,
    steps: StepCounter,
    scales_outliers: bool = False,
    journal: Journal | None = None,
) -> list[Quantized]:
    """Returns the model by each recipe, from one calibration. A budget needs a `source`.

    With `scales_outliers`, a plain format becomes `/scaled` where the activations need that.
    A `journal` is that of a single recipe.
    """
    paths = list(dict.fromkeys(path for recipe in recipes for path in _paths_to_pack(recipe)))
    journal = journal or Journal()
    outcomes = [dict(journal.outcomes) for _ in recipes]
    steps.expect(sum(p not in journal.outcomes for each in recipes for p in _paths_to_pack(each)))
    with serial_blas() if source else contextlib.nullcontext():
        choices, sweep = _choices_and_statistics(plan, recipes, paths, method, source, journal)
        for statistics in sweep:
            for chosen, own in zip(choices, outcomes, strict=True):
                formats = {p: f for p in statistics if not isinstance(f := chosen[p], str)}
                formats = {p: f for p, f in formats.items() if p not in own}
                for path, format in formats.items():
                    if scales_outliers and isinstance(format, Format):
                        formats[path] = suited_to_outliers(
                            format, plan.targets[path], statistics[path]
                        )
                own |= encode_all(plan.targets, formats, method, statistics, steps)
            journal.record({}, outcomes[0])
            statistics.clear()
            steps.tidy()
    steps.finish()
    notes = [f"{path}: {outcome.note}" for path, outcome in outcomes[0].items() if outcome.note]
    if notes and source and source.warns_of_few_rows:
        others = f" ({len(notes) - 1} more have such notes)" if len(notes) > 1 else ""
        warn(f"{TOO_LITTLE}. {notes[0]}{others}.")
    if not any(outcomes) and not any(isinstance(w, Packed) for w in plan.weights.values()):
        warn("No weight was quantized. Print report(model) to see why.")
    for chosen, own in zip(choices, outcomes, strict=True):
        own |= {path: Outcome(None, note=c) for path, c in chosen.items() if isinstance(c, str)}
    return list(map(plan.finish, outcomes))


def _paths_to_pack(recipe: Recipe) -> list[str]:
    if isinstance(recipe, BitAllocation):
        return recipe.paths
    formats = {path: choice for path, choice in recipe.items() if isinstance(choice, Format)}
    for format in formats.values():
        refuse_fixed_activations(format)
    return list(formats)


def _choices_and_statistics(
    plan: Plan,
    recipes: Sequence[Recipe],
    paths: Sequence[str],
    method: str,
    source: StatisticsSource | None,
    journal: Journal,
) -> tuple[list[Choices], Iterable[dict[str, Any]]]:
    """Settles each budget's formats, and returns each weight's statistics (None without data)."""
    budget = next((recipe for recipe in recipes if isinstance(recipe, BitAllocation)), None)
    sweep: Iterable[dict[str, Any]]
    if source is None:
        starts = range(0, len(paths), _WEIGHTS_A_STEP)
        sweep = (dict.fromkeys(paths[start : start + _WEIGHTS_A_STEP]) for start in starts)
    else:
        sweep = source.sweep(paths, done=set(journal.outcomes))
    if source and budget and journal.costs.keys() != set(paths):

        def costs(statistics: dict[str, Any], share: float) -> dict[str, Sensitivity]:
            return sensitivities(plan.targets, method, statistics, share, budget.channels)

        held_bytes = sum(statistics_bytes(plan.targets[path]) for path in paths)
        if (share := source.survey_share) and held_bytes > _MAX_HELD_BYTES:
            for statistics in source.sweep(paths, is_survey=True, done=set(journal.costs)):
                journal.record(costs(statistics, share), {})
                statistics.clear()
        else:
            sweep = list(sweep)
            journal.record({p: cost for each in sweep for p, cost in costs(each, 1).items()}, {})
    return [r.choose(journal.costs) if isinstance(r, BitAllocation) else r for r in recipes], sweep
