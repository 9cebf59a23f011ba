"""Takes a model from float to packed: plan, calibrate, choose formats, encode."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from bitfold.formats import Format, packed_bytes
from bitfold.formats.format import weight_spelling
from bitfold.ptq.budget import Allotment, Budget, rotated_ladder
from bitfold.ptq.calibration import calibrate
from bitfold.ptq.encoding import encode_all, sensitivities
from bitfold.ptq.methods import Method, format_for
from bitfold.ptq.threads import serial_blas
from bitfold.transform import Outcome, Plan, Quantized, Student, report
from bitfold.transform.wrappers.student import convert

TOO_LITTLE = "Too little calibration data"

FormatRule = Callable[[str, Any], str | Format | None]


def quantize(
    model: Any,
    format: str | Format | FormatRule | Budget | None = None,
    *args: Any,
    method: Method | None = None,
    call: Callable[..., Any] | None = None,
    activations: str | None = None,
    **kwargs: Any,
) -> Quantized:
    """Returns a copy of `model` whose weights are packed, and which is called in the same way.

    Args:
        model: A callable pytree: a Flax NNX or Equinox module, or `partial(f, params)`. A student
            from `trainable` is packed as it has learned, and takes no other argument.
        format: Such as `"int4"`; or a function of a weight's path and array that returns a format,
            or None to leave it in float; or a `Budget`, which needs a `method`.
        *args, **kwargs: Example inputs. Only the shapes and dtypes of their arrays matter, but
            calibration passes `kwargs` as they are with every batch.
        method: `gptq`, `awq` or `rtn` of calibration batches. Without it no data is used.
        call: Traced as `call(model, *args, **kwargs)`, for when calling the model misses weights.
        activations: How the kernels round activations, in place of the format's own setting.
    """
    if isinstance(model, Student):
        if (
            args
            or kwargs
            or any(given is not None for given in (format, method, call, activations))
        ):
            raise TypeError("A student has its formats already. Call quantize(student) alone.")
        return convert(model)
    if format is None:
        raise TypeError("quantize() needs a format, as in quantize(model, 'int4', x).")
    if not isinstance(method, Method | None):
        raise TypeError(
            f"method must be bitfold.gptq(batches), awq(batches) or rtn(batches), not {method!r}. "
            "If it is the model's own argument, bind it with functools.partial."
        )
    if isinstance(format, Budget) and method is None:
        raise ValueError(
            "A budget needs data to weigh errors by. Pass method=bitfold.gptq(batches)."
        )
    if not isinstance(format, Budget) and not callable(format):
        format = Format.parse(format, activations)
    plan, name = Plan(model, call, args, kwargs), method.name if method else "rtn"

    formats: Mapping[str, Format | None]
    skipped: dict[str, Outcome] = {}
    with serial_blas():
        if isinstance(format, Budget):
            assert method is not None
            allotment = Allotment(format, plan.weights, plan.targets, rotated_ladder(activations))
            found = calibrate(plan, list(plan.targets), method, args, kwargs)
            formats = allotment.choose(sensitivities(plan.targets, name, found))
        else:
            choices = {
                path: choose_format(plan, path, format, name, activations) for path in plan.targets
            }
            formats = {path: c for path, c in choices.items() if isinstance(c, Format)}
            skipped = {
                path: Outcome(None, note=c) for path, c in choices.items() if isinstance(c, str)
            }
            found = calibrate(plan, list(formats), method, args, kwargs) if method else {}
        outcomes = encode_all(plan.targets, formats, name, found) | skipped
    if method and not method.is_ample:
        warn_of_calibration(outcomes)
    qmodel = plan.finish(outcomes)
    if not any(weight.format for weight in report(qmodel).weights):
        warnings.warn("No weight was quantized. Print report(model) to see why.", stacklevel=2)
    return qmodel


def warn_of_calibration(outcomes: Mapping[str, Outcome]) -> None:
    """Warns once of all weights that were packed with a remark."""
    notes = [f"{path}: {o.note}" for path, o in outcomes.items() if o.packed is not None and o.note]
    if notes:
        others = f" ({len(notes) - 1} more have such notes)" if len(notes) > 1 else ""
        warnings.warn(f"{TOO_LITTLE}. {notes[0]}{others}.", stacklevel=3)


def choose_format(
    plan: Plan, path: str, rule: Format | FormatRule, method: str, activations: str | None
) -> Format | str:
    """Returns a target's format, or the reason why it stays float."""
    weight, axes = plan.targets[path]
    choice = rule(path, plan.weights[path]) if callable(rule) else rule
    if choice is None:
        return "left in float by the format function"
    format = format_for(method, Format.parse(choice, activations))
    if packed_bytes(weight.shape, format, axes) >= weight.nbytes:
        return f"no smaller as {weight_spelling(format)}"
    return format
