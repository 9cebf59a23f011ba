"""Forwards a model's calls, attributes and items, so that each call can be intercepted."""

import abc
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bitfold._compat import nnx


class Wrapper(abc.ABC):
    """Stands for `model`. Other attributes have a prefix, so that they hide none of the model's."""

    __slots__ = ("__weakref__",)
    model: Any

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
        result = self._bitfold_call(self.model, args, kwargs)
        # A method may return its own module, as those of a builder do.
        return self._bitfold_part(result) if isinstance(result, nnx.object_types()) else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_bitfold_")) or name == "model":
            raise AttributeError(name)
        member = getattr(type(self.model), name, None)
        if inspect.isgeneratorfunction(member):
            return functools.partial(member, self)  # A generator cannot be traced; its calls can.
        if nnx.only_sets_attributes(self.model, name):
            return getattr(self.model, name)
        try:
            return self._bitfold_part(getattr(self.model, name))
        except (AttributeError, TypeError):
            if not isinstance(member, property):
                raise
        # The property computes with a weight, which only the replay can do.
        return self._bitfold_call(member.fget, (self.model,), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_bitfold_") or name == "model":
            object.__setattr__(self, name, value)
        else:
            setattr(self.model, name, value.model if isinstance(value, Wrapper) else value)

    def __getitem__(self, key: Any) -> Any:
        return self._bitfold_part(self.model[key])

    def __iter__(self) -> Iterator[Any]:
        return (self._bitfold_part(item) for item in self.model)

    def __len__(self) -> int:
        return len(self.model)

    def __bool__(self) -> bool:
        return bool(self.model)

    def __dir__(self) -> list[str]:
        return sorted({"model", *dir(self.model)})
