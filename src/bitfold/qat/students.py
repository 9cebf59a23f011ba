"""Makes any model trainable as it will run when packed."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.caller import warn
from bitfold.errors import UsageError
from bitfold.formats import shards
from bitfold.formats.format import Format
from bitfold.formats.packing import pack
from bitfold.formats.qarray import QArray
from bitfold.formats.tiers import Tiered
from bitfold.ops.backends.dispatch import activation_mode
from bitfold.ptq.budget import Budget, Choices
from bitfold.ptq.pipeline import FormatRule, choose_formats
from bitfold.qat import surrogates
from bitfold.qat.activation_steps import calibrate_inputs
from bitfold.qat.bit_widths import BitWidths
from bitfold.qat.step_sizes import WeightSteps
from bitfold.transform.hooks.hooked import refuse_hooks
from bitfold.transform.hooks.training import Rounding, TrainingWeight
from bitfold.transform.planning import Outcome, Plan, Target, naming
from bitfold.transform.pytrees.trees import as_pytree, map_arrays, unshared
from bitfold.transform.wrappers.quantized import report, unwrapped
from bitfold.transform.wrappers.student import Student, frozen_ids

_LEARNED_WIDTH = Format("int4", 128)  # A learned width starts from this format's scales.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ModelSteps:
    """The `LearnedSteps` of a `Student`."""

    weights: dict[str, WeightSteps]
    widths: BitWidths | None

    def stand_ins(self, weights: Mapping[str, jax.Array]) -> dict[str, Any]:
        bits = self._bits()
        return {p: _stand_in(self.weights[p], w, bits.get(p)) for p, w in weights.items()}

    def pack(self, weights: Mapping[str, jax.Array]) -> dict[str, QArray]:
        bits, packed = {path: int(width) for path, width in self._bits().items()}, {}
        for path, w in weights.items():
            with naming(path):
                whole = WeightSteps.pack(*meshes.gathered((self.weights[path], w)), bits.get(path))
                packed[path] = shards.put(whole, meshes.sharding_of(w))
        return packed

    def _bits(self) -> dict[str, jax.Array]:
        if self.widths is None:
            return {}
        return dict(zip(sorted(self.weights), self.widths(), strict=True))


def _stand_in(steps: WeightSteps, w: jax.Array, bits: jax.Array | None) -> Any:
    def specs(found: Any) -> Any:
        sharding = meshes.sharding_of(w)
        if sharding is None or not isinstance(found, TrainingWeight):
            return PartitionSpec() if sharding is None else sharding.spec
        packed = shards.specs_without_padding(found.weight, sharding)
        return dataclasses.replace(jax.tree.map(lambda _: PartitionSpec(), found), weight=packed)

    return meshes.automatically(WeightSteps.stand_in, specs, steps, w, bits)


def _straight_through(x: jax.Array) -> jax.Array:
    return surrogates.round(x, "ste")


def trainable(
    model: Any,
    format: str | Format | FormatRule | Budget | None,
    *args: Any,
    activations: str | None = None,
    rounding: Rounding = _straight_through,
    call: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Student:
    """Returns a student: a copy of `model` that rounds as it will when packed, and has gradients.

    Train it as a pytree, and then `quantize(student)` packs exactly what it computed with. Its
    weights are kept in float32, and each group of them learns a step. Keras variables that are not
    trainable stay as they are, and the weights among them are packed at once.

    Args:
        model: As for `quantize`, or a result of it, whose codes and scales are then the start.
        format: As for `quantize`. None keeps the formats of a quantized model, and with a `Budget`
            each weight learns its width, from 2 to 8 bits.
        *args, **kwargs: Example inputs. Learned activation steps start from their values.
        activations: "int8" and "int8/row" round them as the kernels do. "int2" to "int7" and
            "int8/fixed" learn a step for each matrix. "auto" differs from one device to another:
            here it means "float", or for a quantized start what that did on this device.
        rounding: The surrogate gradient, such as `functools.partial(qat.round, rule="ewgs")`.
            Weights on uneven grids, such as nl4, pass theirs straight through.
        call: As for `quantize`.
    """
    model, starts = _unpacked(model, keeps_tiers=format is None)
    if format is None and not starts:
        raise UsageError(
            "A float model needs a format, as in trainable(model, 'int4', x). "
            "So does one whose packed weights all have tiers."
        )
    jax.eval_shape(rounding, jnp.zeros(1))  # A rule that lacks a key should fail now.
    plan = Plan(model, call, args, kwargs)
    plan.targets |= {
        path: Target(meshes.gathered(plan.weights[path]), w.axes) for path, w in starts.items()
    }
    choices = _choose(plan, format, starts, activations)
    formats = {path: choice for path, choice in choices.items() if isinstance(choice, Format)}
    if not formats:
        warn("No weight will be quantized. Print report(quantize(student)).")
    packed = {p: _start(p, plan.targets[p], f, starts.get(p)) for p, f in formats.items()}
    inputs = _known_inputs(starts, formats)
    bits = {p: f.fixed_bits for p, f in formats.items() if f.fixed_bits and p not in inputs}
    inputs |= calibrate_inputs(plan, packed, bits, args, kwargs) if bits else {}

    steps = {p: WeightSteps.of(w, formats[p], inputs.get(p), rounding) for p, w in packed.items()}
    masters = {p: w.dequantize("f4") for p, w in starts.items() if p in formats}
    masters |= {p: jnp.array(plan.weights[p], "f4") for p in formats if p not in starts}

    def model_steps(paths: Collection[str], fixed: Mapping[str, QArray]) -> _ModelSteps:
        widths = None
        if isinstance(format, Budget) and paths:
            own = {path: formats[path] for path in paths}
            widths = BitWidths.of(format, plan.weights | dict(fixed), plan.targets, own)
        return _ModelSteps({path: steps[path] for path in paths}, widths)

    ids = frozen_ids(model)
    to_freeze = {path: w for path, w in masters.items() if id(plan.weights[path]) in ids}
    frozen = model_steps(formats, {}).pack(to_freeze) if to_freeze else {}
    outcomes = {path: Outcome(None, note=c) for path, c in choices.items() if isinstance(c, str)}
    outcomes |= {path: Outcome(w) for path, w in (packed | frozen).items()}
    learned = model_steps([path for path in formats if path not in frozen], frozen)
    return Student(unshared(plan.model(masters | frozen)), learned, report(plan.finish(outcomes)))


def _unpacked(model: Any, keeps_tiers: bool) -> tuple[Any, dict[str, QArray]]:
    """Returns the model in float, and the weights that were packed, by their first paths.

    Training has one format for a matrix, so one with tiers can keep them only by staying packed.
    """
    if isinstance(model, Student):
        raise UsageError("This model is a student already. Pass its .model, or quantize(student).")
    packed: dict[str, QArray] = {}

    def unpack(path: str, w: Any) -> Any:
        if isinstance(w, Tiered):
            return w if keeps_tiers else w.dequantize()
        return packed.setdefault(path, w).dequantize() if isinstance(w, QArray) else w

    refuse_hooks(model := as_pytree(unwrapped(model)))
    return map_arrays(unpack, model), packed


def _choose(
    plan: Plan, rule: Any, starts: Mapping[str, QArray], activations: str | None
) -> Choices:
    def kept(path: str) -> Format | str:
        if path not in starts:
            return "float in the quantized model"
        format = Format.parse(starts[path].format, activations)
        is_auto = format.activations == "auto"
        return Format.parse(format, activation_mode(format)) if is_auto else format

    def for_training(path: str, choice: Any) -> Format | str:
        if isinstance(choice, str):
            return choice
        has_no_input = choice.fixed_bits and path not in starts and not plan.is_multiplied(path)
        is_float = choice.activations == "auto" or has_no_input
        return Format.parse(choice, "float") if is_float else choice

    choices: Choices
    if rule is None:
        choices = {path: kept(path) for path in plan.targets}
    else:
        rule = _LEARNED_WIDTH if isinstance(rule, Budget) else rule
        choices = choose_formats(plan, rule, "rtn", activations)
    return {path: for_training(path, choice) for path, choice in choices.items()}


def _start(path: str, target: Target, format: Format, known: QArray | None) -> QArray:
    """Returns the weight as training starts, without rounding of activations."""
    format = dataclasses.replace(format, activations="float")
    if known is not None and Format.parse(known.format, "float") == format:
        return dataclasses.replace(meshes.gathered(known), format=format, input_grid=None)
    with naming(path):
        return pack(target.weight, format, target.axes)


def _known_inputs(starts: Mapping[str, QArray], formats: Mapping[str, Format]) -> dict[str, Any]:
    return {
        path: tuple(meshes.to_host(w.input_grid).reshape(-1, 2).T)
        for path, w in starts.items()
        if path in formats and w.format.fixed_bits
        if w.format.activations == formats[path].activations
    }
