"""Forwards a model's calls, attributes and items, so that each call can be intercepted."""

import abc
import dataclasses
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from types import FrameType
from typing import Any

import jax
from jax.tree_util import Partial

from bitfold._compat import nnx
from bitfold.caller import warn
from bitfold.errors import UsageError
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.keras_models import KerasModel

# These must take a `_Self` for the pytree that it is.
_FRAMEWORKS = ("bitfold", "equinox", "flax", "jax", "keras")


class UntraceableError(UsageError):
    """A call needs the value of an array in Python."""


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
        try:
            result = self._bitfold_call(self._bitfold_model, args, kwargs)
        except UntraceableError:
            if (method := _in_python(self)) is None:
                raise
        else:
            # A method may return its own module, as those of a builder do.
            return self._bitfold_part(result) if isinstance(result, nnx.object_types()) else result
        return method(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_bitfold_")) or name == "model":
            raise AttributeError(name)
        kind = type(_subject(self._bitfold_model))
        if inspect.isgeneratorfunction(generator := getattr(kind, name, None)):
            owner = self._bitfold_owner if isinstance(self, _Self) else self
            return functools.partial(generator, _Self(owner, _Run(kind)))  # Its calls are traced.
        member: Any = getattr(type(self._bitfold_model), name, None)
        if nnx.only_sets_attributes(self._bitfold_model, name):
            return getattr(self._bitfold_model, name)
        try:
            part = getattr(self._bitfold_model, name)
            if inspect.ismethod(part) and hasattr(part, "drives_calls"):
                return functools.partial(part.__func__, self)
            return self._bitfold_part(part)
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
            setattr(model := self._bitfold_model, name, own)
            if model is not self._bitfold_model:  # A student builds its model for each use.
                self._bitfold_hold(model)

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


@dataclasses.dataclass
class _Run:
    """One call of a method of `kind` in Python, and what it has been given for each part, by id."""

    kind: type
    floats: dict[int, Any] = dataclasses.field(default_factory=dict)
    parts: MutableMapping[int, Any] = dataclasses.field(default_factory=weakref.WeakValueDictionary)


class _Self(Wrapper):
    """The `self` of a method that runs in Python. Each call that it makes is traced separately."""

    __slots__ = ("_bitfold_owner", "_bitfold_run", "_bitfold_subject")

    def __init__(self, owner: Wrapper, run: _Run) -> None:
        self._bitfold_owner, self._bitfold_run = owner, run
        self._bitfold_subject = _subject(owner._bitfold_model)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To `super()` and `isinstance` in the model's code, this is the part that it wraps."""
        caller = sys._getframe(1)
        while caller.f_back and caller.f_code.co_name == "__instancecheck__":
            caller = caller.f_back
        is_framework = caller.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORKS
        is_shown = not is_framework or _is_method_of(self._bitfold_run.kind, caller)
        return type(self._bitfold_subject) if is_shown else _Self

    @property
    def _bitfold_model(self) -> Any:
        return self._bitfold_owner._bitfold_model

    def _bitfold_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._bitfold_owner._bitfold_call(function, args, kwargs)

    def _bitfold_part(self, part: Any) -> Any:
        if nnx.is_variable(part) and isinstance(weight := nnx.values(part), Packed):
            return jax.tree.map(self._bitfold_float, part, is_leaf=lambda node: node is weight)
        part = self._bitfold_owner._bitfold_part(part)
        if isinstance(part, Wrapper):  # The method may ask `layer is self.layers[-1]`.
            proxy = _Self(part, self._bitfold_run)
            return self._bitfold_run.parts.setdefault(id(proxy._bitfold_subject), proxy)
        return self._bitfold_float(part) if isinstance(part, Packed) else part

    def _bitfold_stand_ins(self) -> Mapping[int, Any]:
        return self._bitfold_owner._bitfold_stand_ins()

    def _bitfold_float(self, weight: Packed) -> jax.Array:
        if id(weight) not in (floats := self._bitfold_run.floats):
            warn(
                f"A method that branches in Python dequantizes a weight {weight.shape} at every "
                "call, since it reads the weight itself. Move that step into a method of its own."
            )
            floats[id(weight)] = weight, weight.dequantize()
        return floats[id(weight)][1]

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "items", "values") and isinstance(self._bitfold_model, Mapping):
            return getattr({key: self[key] for key in self._bitfold_model}, name)
        return Wrapper.__getattr__(self, name)


jax.tree_util.register_pytree_node(
    _Self, lambda proxy: ([proxy._bitfold_owner], None), lambda _, children: children[0]
)


def _subject(model: Any) -> Any:
    """Returns the user's own kind of object, for a model or a part of one."""
    return model.weightless() if isinstance(model, KerasModel) else model


def _in_python(wrapper: Wrapper) -> Callable[..., Any] | None:
    """Returns the method that calling `wrapper` runs, bound to a `_Self`, if there is one."""
    model = wrapper._bitfold_model
    if isinstance(model, KerasModel):
        function, owner, kind = model.unbound()
    elif isinstance(model, Partial) and len(model.args) == 1 and not model.keywords:
        function, (owner,), kind = model.func, model.args, type(model.args[0])
        is_own = any(function in vars(base).values() for base in kind.__mro__)
        if not is_own or kind is KerasModel:
            return None
    elif hasattr(model, "__func__"):  # A bound method that is a pytree itself, as Equinox's are.
        function, owner, kind = model.__func__, model.__self__, type(model.__self__)
    else:
        function, owner, kind = type(model).__call__, model, type(model)
    if not inspect.isfunction(function):
        return None
    if isinstance(wrapper, _Self):
        wrapper = wrapper._bitfold_owner
    part = wrapper if owner is model else wrapper._bitfold_part(owner)
    if not isinstance(part, Wrapper):
        return functools.partial(function, part)
    return functools.partial(function, _Self(part, _Run(kind)))


def _is_method_of(kind: type, frame: FrameType) -> bool:
    name, module = frame.f_code.co_qualname, frame.f_globals.get("__name__")
    return any(
        base.__module__ == module and name.startswith(f"{base.__qualname__}.")
        for base in kind.__mro__
    )
