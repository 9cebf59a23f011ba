"""`bitfold.quantize`: checks its arguments, traces the model, and runs the pipeline."""

import os
from collections.abc import Callable
from typing import Any

from bitfold.formats import Format
from bitfold.ptq.budget import Budget
from bitfold.ptq.calibration import WholeModelStatistics
from bitfold.ptq.methods import Method
from bitfold.ptq.pipeline import FormatRule, make_recipe, quantize_plan
from bitfold.ptq.progress import StepCounter
from bitfold.transform import Plan, Quantized, Student
from bitfold.transform.wrappers.student import convert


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

    For a Hugging Face folder or hub name, use `bitfold.models.quantize`.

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
    if isinstance(model, str | os.PathLike):
        raise TypeError("This takes a JAX model. For a checkpoint, use bitfold.models.quantize.")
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
    recipe = make_recipe(plan, format, name, activations)
    source = WholeModelStatistics(plan, method, args, kwargs) if method else None
    return quantize_plan(plan, [recipe], name, source, StepCounter())[0]
