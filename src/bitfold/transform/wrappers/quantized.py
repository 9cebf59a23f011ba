"""The wrapper that makes a model with packed weights callable as before."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.tree_util import Partial

from bitfold._compat import nnx
from bitfold.caller import warn
from bitfold.errors import UsageError
from bitfold.transform.forwarding import Wrapper
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.low_rank import LowRank
from bitfold.transform.interception import Caller, call
from bitfold.transform.pytrees.keras_models import KerasModel
from bitfold.transform.pytrees.trees import as_pytree, flatten, map_arrays
from bitfold.transform.reports import Report
from bitfold.transform.wrappers import linen


class Quantized(Wrapper):
    """A model whose calls, methods and submodules run on packed weights.

    It is a pytree, and forwards attributes and items to `model`, which has the original's type and
    `QArray`s among its leaves.
    """

    __slots__ = ("_bitfold_caller", "_bitfold_methods", "_bitfold_model", "_bitfold_report")

    def __init__(self, model: Any, report: Report) -> None:
        self._bitfold_report = report
        self.model = model

    def _bitfold_hold(self, model: Any) -> None:
        """What is known from calls of an earlier model would keep its weights alive."""
        self._bitfold_model, self._bitfold_caller = model, Caller(self._bitfold_report)
        self._bitfold_methods: dict[Any, Quantized] = {}  # Kept for the sake of their callers.

    def _bitfold_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not callable(function):
            raise UsageError(
                f"A {type(function).__name__} of weights cannot be called. "
                "Run bitfold.intercept(apply)(qmodel.model, x), or start from "
                "functools.partial(apply, weights)."
            )
        if function is self._bitfold_model:
            return self._bitfold_caller(function, args, kwargs)
        return call(function, args, kwargs, self._bitfold_report)

    def _bitfold_part(self, part: Any) -> Any:
        is_own_method = inspect.ismethod(part) and part.__self__ is self._bitfold_model
        if is_own_method and part.__func__ in self._bitfold_methods:
            return self._bitfold_methods[part.__func__]
        if isinstance(part, Packed) or nnx.is_variable(part):
            return part
        tree = as_pytree(part)
        if not any(isinstance(array, Packed) for array in flatten(tree).arrays):
            return part
        wrapped = Quantized(tree, self._bitfold_report)
        if is_own_method:
            self._bitfold_methods[part.__func__] = wrapped
        return wrapped

    def __getstate__(self) -> Any:  # A copy starts with no record of earlier calls.
        return None, {name: getattr(self, name) for name in ("_bitfold_model", "_bitfold_report")}

    def __setstate__(self, state: Any) -> None:
        _, slots = state
        Quantized.__init__(self, slots["_bitfold_model"], slots["_bitfold_report"])

    def __repr__(self) -> str:
        bits = self._bitfold_report.bits_per_weight
        return f"<Quantized {type(self.model).__name__}, {bits:.2f} bits a weight>"


def report(model: Any) -> Report:
    """Names every weight of a model, with its format, bytes and uses.

    The model is from `quantize`, `quantize_linen`, `load`, `models.quantize` or `models.load`. A
    weight's note says why it stayed float, or why one of its uses misses the kernel.
    """
    return describe(model)


@functools.singledispatch
def describe(model: Any) -> Report:
    """Other kinds of model register their own way to make a report."""
    if (summary := linen.report_of(model[0] if linen.is_pair(model) else model)) is not None:
        return summary
    if not isinstance(model, Quantized):
        raise UsageError(
            f"Expected a model from quantize() or load(), not a {type(model).__name__}."
        )
    return model._bitfold_report


def is_callable_packed(model: Any) -> bool:
    """Whether a model sends its own calls through the replay, as all that have a report do."""
    kinds = (Quantized, *(describe.registry.keys() - {object}))
    return isinstance(model, kinds)


def unwrapped(model: Any) -> Any:
    """Returns the model inside a `Quantized`, or else `model` itself."""
    return model.model if isinstance(model, Quantized) else model


def dequantize(model: Any) -> Any:
    """Returns a float model of the original's type, with the values that the packed weights have.

    It takes a quantized model, a `QArray`, or any pytree that holds some. Tied weights stay tied.
    """
    if isinstance(model, Wrapper) and not isinstance(model, Quantized):
        raise UsageError(
            "A student's weights are float. For their rounded values, quantize it first."
        )
    is_params = isinstance(model, Mapping) or linen.is_pair(model)
    tree = as_pytree(linen.packed_weights(model) if is_params else unwrapped(model))
    if any(isinstance(w, LowRank) for w in flatten(tree).arrays):
        warn(
            "This merges LoRA factors into weights that were rounded already. Quantizing them "
            "to their format would round the fine-tune away. Use qat.merge_lora, which checks."
        )
    result = map_arrays(lambda _, w: w.dequantize() if isinstance(w, Packed) else w, tree)
    return result.as_keras() if isinstance(result, KerasModel) else result


class _BarePartial(Partial):
    """Flattens without its arguments or its keywords if they are empty, as Orbax needs."""


def _children(qmodel: Quantized) -> tuple[list[Any], Report]:
    model = qmodel._bitfold_model
    if type(model) is Partial:
        model = _BarePartial(model.func, *model.args, **model.keywords)
    return [model], qmodel._bitfold_report


def _keyed_children(qmodel: Quantized) -> tuple[list[tuple[Any, Any]], Report]:
    (model,), summary = _children(qmodel)
    return [(jax.tree_util.GetAttrKey("model"), model)], summary


def _from_children(summary: Report, children: Any) -> Quantized:
    (model,) = children
    if isinstance(model, _BarePartial):
        model = Partial(model.func, *model.args, **model.keywords)
    return Quantized(model, summary)


def _parts(bare: _BarePartial) -> tuple[list[Any], Any]:
    return [part for part in (bare.args, bare.keywords) if part], (bare.func, bool(bare.args))


def _from_parts(static: Any, parts: Any) -> _BarePartial:
    function, has_args = static
    args, *keywords = parts if has_args else ((), *parts)
    return _BarePartial(function, *args, **dict(*keywords))


jax.tree_util.register_pytree_with_keys(Quantized, _keyed_children, _from_children, _children)
jax.tree_util.register_pytree_node(_BarePartial, _parts, _from_parts)
