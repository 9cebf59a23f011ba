"""The wrapper that makes a model with packed weights callable as before."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import jax

from bitfold.formats import QArray
from bitfold.transform import nnx
from bitfold.transform.interception import call
from bitfold.transform.reports import Report
from bitfold.transform.trees import as_pytree, flatten


class Quantized:
    """A model whose calls, methods and submodules run on packed weights.

    It is a pytree, and forwards attributes and items to `model`, which has the original's type and
    `QArray`s among its leaves.
    """

    __slots__ = ("__weakref__", "_bitfold_report", "model")

    def __init__(self, model: Any, report: Report) -> None:
        self.model = model
        self._bitfold_report = report

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = call(self.model, args, kwargs, self._bitfold_report)
        # A method may return its own module, as those of a builder do.
        return _forward(self, result) if isinstance(result, nnx.object_types()) else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Quantized.__slots__:
            raise AttributeError(name)
        member = getattr(type(self.model), name, None)
        if inspect.isgeneratorfunction(member):
            return functools.partial(member, self)  # It cannot be traced, but what it calls can.
        if nnx.only_sets_attributes(self.model, name):
            return getattr(self.model, name)
        try:
            return _forward(self, getattr(self.model, name))
        except (AttributeError, TypeError):
            if not isinstance(member, property):
                raise
        # The property computes with a weight, which only the replay can do.
        return call(member.fget, (self.model,), {}, self._bitfold_report)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Quantized.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self.model, name, value.model if isinstance(value, Quantized) else value)

    def __getitem__(self, key: Any) -> Any:
        return _forward(self, self.model[key])

    def __iter__(self) -> Iterator[Any]:
        return (_forward(self, item) for item in self.model)

    def __len__(self) -> int:
        return len(self.model)

    def __bool__(self) -> bool:
        return bool(self.model)

    def __dir__(self) -> list[str]:
        return sorted({"model", *dir(self.model)})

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


def _forward(owner: Quantized, part: Any) -> Any:
    """Wraps a method, submodule or container if it holds packed weights."""
    if isinstance(part, QArray) or nnx.is_variable(part):
        return part
    tree = as_pytree(part)
    if any(isinstance(array, QArray) for array in flatten(tree).arrays):
        return Quantized(tree, report(owner))
    return part


jax.tree_util.register_pytree_with_keys(
    Quantized,
    lambda q: ([(jax.tree_util.GetAttrKey("model"), q.model)], q._bitfold_report),
    lambda summary, children: Quantized(*children, summary),  # type: ignore[call-arg]
    lambda q: ([q.model], q._bitfold_report),
)
