"""The wrapper that makes a model with packed weights callable as before."""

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


def report(model: Quantized) -> Report:
    """Names every weight of a quantized model, with its format, bytes and uses.

    A weight's note says why it stayed float, or why one of its uses misses the kernel.
    """
    if not isinstance(model, Quantized):
        raise TypeError(
            f"Expected a model from quantize() or load(), not a {type(model).__name__}."
        )
    return model._bitfold_report


jax.tree_util.register_pytree_with_keys(
    Quantized,
    lambda q: ([(jax.tree_util.GetAttrKey("model"), q.model)], q._bitfold_report),
    lambda summary, children: Quantized(*children, summary),  # type: ignore[call-arg]
    lambda q: ([q.model], q._bitfold_report),
)
