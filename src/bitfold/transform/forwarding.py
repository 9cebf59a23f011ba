"""Forwards a model's calls, attributes and items, so that each call can be intercepted."""

import abc
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from bitfold._compat import nnx


class Wrapper(abc.ABC):
    """Stands for `model`. Other attributes have a prefix, so that they hide none of the model's."""

    __slots__ = ("__weakref__",)
    _bitfold_model: Any

    @property
    def model(self) -> Any:
        """The model itself. To its own methods, a child of this name is shown instead."""
        model, caller = self._bitfold_model, sys._getframe(1)
        if _is_method_of(type(model), caller) and hasattr(model, "model"):
            return self._bitfold_part(model.model)
        return model

    @model.setter
    def model(self, model: Any) -> None:
        self._bitfold_hold(model)

    def _bitfold_hold(self, model: Any) -> None:
        self._bitfold_model = model

    @abc.abstractmethod
    def _bitfold_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Calls the model, or a function of it."""

    @abc.abstractmethod
    def _bitfold_part(self, part: Any) -> Any:
        """Wraps a method, submodule or container, if its calls need that."""

    def _bitfold_stand_ins(self) -> Mapping[int, Any]:
        """Returns what to run in place of some of the model's arrays, by their `id`."""
        return {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        result = self._bitfold_call(self._bitfold_model, args, kwargs)
        # A method may return its own module, as those of a builder do.
        return self._bitfold_part(result) if isinstance(result, nnx.object_types()) else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_bitfold_")) or name == "model":
            raise AttributeError(name)
        member: Any = getattr(type(self._bitfold_model), name, None)
        if inspect.isgeneratorfunction(member) or hasattr(member, "drives_calls"):
            return functools.partial(member, self)  # It cannot be traced, but its calls can.
        if nnx.only_sets_attributes(self._bitfold_model, name):
            return getattr(self._bitfold_model, name)
        try:
            return self._bitfold_part(getattr(self._bitfold_model, name))
        except (AttributeError, TypeError):
            if not isinstance(member, property):
                raise
        # The property computes with a weight, which only the replay can do.
        return self._bitfold_call(member.fget, (self._bitfold_model,), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_bitfold_") or name == "model":
            object.__setattr__(self, name, value)
        else:
            own = value._bitfold_model if isinstance(value, Wrapper) else value
            setattr(self._bitfold_model, name, own)

    def __getitem__(self, key: Any) -> Any:
        return self._bitfold_part(self._bitfold_model[key])

    def __iter__(self) -> Iterator[Any]:
        return (self._bitfold_part(item) for item in self._bitfold_model)

    def __len__(self) -> int:
        return len(self._bitfold_model)

    def __bool__(self) -> bool:
        return bool(self._bitfold_model)

    def __dir__(self) -> list[str]:
        return sorted({"model", *dir(self._bitfold_model)})


def _is_method_of(kind: type, frame: FrameType) -> bool:
    name, module = frame.f_code.co_qualname, frame.f_globals.get("__name__")
    return any(
        base.__module__ == module and name.startswith(f"{base.__qualname__}.")
        for base in kind.__mro__
    )
