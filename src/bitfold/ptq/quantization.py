"""`bitfold.quantize`: checks its arguments, traces the model, and runs the pipeline."""

import os
from collections.abc import Callable
from typing import Any

from bitfold._compat.tracers import fusing
from bitfold.caller import warn
from bitfold.diagnosis.comparison import check_outputs, has_real_values
from bitfold.diagnosis.outputs import Example
from bitfold.errors import InputError, UsageError
from bitfold.formats.format import Format
from bitfold.progress_bars import progress_bar
from bitfold.ptq.budget import Budget
from bitfold.ptq.calibration import WholeModelStatistics
from bitfold.ptq.methods import Method
from bitfold.ptq.pipeline import FormatRule, Recipe, allocate_bits, choose_formats, quantize_plan
from bitfold.ptq.progress import StepCounter
from bitfold.transform.planning import Plan
from bitfold.transform.wrappers import linen
from bitfold.transform.wrappers.quantized import Quantized, report
from bitfold.transform.wrappers.student import Student, convert


def quantize(
    model: Any,
    format: str | Format | FormatRule | Budget | None = None,
    *args: Any,
    method: Method | None = None,
    call: Callable[..., Any] | None = None,
    activations: str | None = None,
    fuse: bool = True,
    **kwargs: Any,
) -> Quantized:
    """Returns a copy of `model` whose weights are packed, and which is called in the same way.

    For a Hugging Face folder or hub name, use `bitfold.models.quantize`.

    Args:
        model: A callable pytree: a Flax NNX or Equinox module, or `partial(f, params)`; or a Keras
            model. A student from `trainable` is packed as it has learned, and takes no other
            argument.
        format: Such as `"int4"`; or a function of a weight's path and array that returns a format,
            or None to leave it in float; or a `Budget`, which needs a `method`.
        *args, **kwargs: Example inputs. Their shapes and dtypes are enough. If they hold real
            values, both models run on them once: a large error gives a warning, and outputs that
            are no longer finite an error. Calibration passes `kwargs` with every batch. A Keras
            Functional model needs no example.
        method: `gptq`, `awq` or `rtn` of calibration batches. Without it no data is used.
        call: Traced as `call(model, *args, **kwargs)`, for when calling the model misses weights.
        activations: How the kernels round activations, in place of the format's own setting.
        fuse: Whether attention, and the bias, norm, residual and activation after a product, may
            run inside the kernels. Those compute in float32, and sum in another order.
    """
    if isinstance(model, Student):
        options = format, method, call, activations
        if args or kwargs or not fuse or any(given is not None for given in options):
            raise UsageError("A student has its formats already. Call quantize(student) alone.")
        return convert(model)
    if isinstance(model, str | os.PathLike):
        raise UsageError("This takes a JAX model. For a checkpoint, use bitfold.models.quantize.")
    if format is None:
        raise UsageError("quantize() needs a format, as in quantize(model, 'int4', x).")
    if not isinstance(method, Method | None):
        raise UsageError(
            f"method must be bitfold.gptq(batches), awq(batches) or rtn(batches), not {method!r}. "
            "If it is the model's own argument, bind it with functools.partial or inside call=."
        )
    if isinstance(format, Budget) and method is None:
        raise InputError(
            "A budget needs data to weigh errors by. Pass method=bitfold.gptq(batches)."
        )
    if not isinstance(format, Budget) and not callable(format):
        format = Format.parse(format, activations)
    plan, name = Plan(model, call, args, kwargs, fuse), method.name if method else "rtn"
    _warn_of_closures(plan)
    recipe: Recipe
    if isinstance(format, Budget):
        recipe = allocate_bits(plan, format, activations)
    else:
        recipe = choose_formats(plan, format, name, activations)
    if method is None:
        (qmodel,) = quantize_plan(plan, [recipe], name, None, StepCounter())
    else:
        with progress_bar("Calibrating") as progress, fusing(fuse):
            steps = StepCounter(progress)
            source = WholeModelStatistics(plan, method, plan.args, kwargs, steps)
            scales = not getattr(model, "_keeps_plain_formats", False)
            (qmodel,) = quantize_plan(plan, [recipe], name, source, steps, scales_outliers=scales)
    if report(qmodel).errors and not plan.has_effects and has_real_values((args, kwargs)):
        check_outputs(qmodel, plan.model({}), Example(plan.call, args, kwargs))
    return qmodel


def quantize_linen(
    module: Any, params: Any, format: str | Format | FormatRule | Budget, *args: Any, **kwargs: Any
) -> tuple[Any, Any]:
    """Returns a `(module, params)` pair for a library that calls `module.apply` by itself.

    The module is of a subclass of the original's type, and its `apply` runs on the packed weights,
    inside the library's own `jit` and loops too. `save` and `load` take the pair as a tuple.

    Args:
        module: A Flax Linen module.
        params: Its variables, as from `init`, or only their `"params"` collection. The result is
            nested in the same way.
        format: As in `quantize`.
        *args, **kwargs: Example inputs of `apply`, and the options of `quantize`.
    """
    if not linen.is_pair((module, params)):
        raise UsageError(
            f"Expected a Linen module and a dict of its parameters, not a {type(module).__name__} "
            f"and a {type(params).__name__}. For any other model, use quantize()."
        )
    qmodel = quantize(linen.joined(module, params), format, *args, **kwargs)
    return linen.split(qmodel.model, report(qmodel), like=(module, params))


def _warn_of_closures(plan: Plan) -> None:
    """Warns if what cannot be packed would be a notable part of the model."""
    hidden = sum(row.bytes for row in plan.closed_over)
    if 10 * hidden > sum(w.nbytes for w in plan.weights.values()):
        warn(
            f"The call closes over {hidden / 1e6:.3g} MB of matrices, such as one of shape "
            f"{plan.closed_over[0].shape}, which stay in float. If they are weights, pass them "
            "with the others, as in partial(f, params)."
        )
