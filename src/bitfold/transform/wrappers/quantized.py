"""The wrapper that makes a model with packed weights callable as before."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from bitfold._compat import nnx
from bitfold.transform.forwarding import Wrapper
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.interception import call
from bitfold.transform.pytrees.trees import as_pytree, flatten
from bitfold.transform.reports import Report


class Quantized(Wrapper):
    """A model whose calls, methods and submodules run on packed weights.

    It is a pytree, and forwards attributes and items to `model`, which has the original's type and
    `QArray`s among its leaves.
    """

    __slots__ = ("_bitfold_report", "model")

    def __init__(self, model: Any, report: Report) -> None:
        self.model = model
        self._bitfold_report = report

    def _bitfold_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call(function, args, kwargs, self._bitfold_report)

    def _bitfold_part(self, part: Any) -> Any:
        if isinstance(part, Packed) or nnx.is_variable(part):
            return part
        tree = as_pytree(part)
        if any(isinstance(array, Packed) for array in flatten(tree).arrays):
            return Quantized(tree, self._bitfold_report)
        return part

    def __repr__(self) -> str:
        summary = self._bitfold_report
        return (
            f"<Quantized {type(self.model).__name__}, {summary.bits_per_weight:.2f} bits a weight>"
        )


def report(model: Any) -> Report:
    """Names every weight of a model, with its format, bytes and uses.

    The model is from `bitfold.quantize`, `bitfold.load`, `models.quantize` or `models.load`. A
    weight's note says why it stayed float, or why one of its uses misses the kernel.
    """
    return describe(model)


@functools.singledispatch
def describe(model: Any) -> Report:
    """Other kinds of model register their own way to make a report."""
    if not isinstance(model, Quantized):
        raise TypeError(
            f"Expected a model from quantize() or load(), not a {type(model).__name__}."
        )
    return model._bitfold_report


def unwrapped(model: Any) -> Any:
    """Returns the model inside a `Quantized`, or else `model` itself."""
    return model.model if isinstance(model, Quantized) else model


jax.tree_util.register_pytree_with_keys(
    Quantized,
    lambda q: ([(jax.tree_util.GetAttrKey("model"), q.model)], q._bitfold_report),
    lambda summary, children: Quantized(*children, summary),  # type: ignore[call-arg]
    lambda q: ([q.model], q._bitfold_report),
)
