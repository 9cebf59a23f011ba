"""Records what a mutable configuration holds, so that a call is compiled again after an edit."""

import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

_MOST_VALUES = 4096  # Every call takes a snapshot, so a huge object is followed only so far.
_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes])
_CODE = type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType
# The objects of these packages keep caches and counters, which change with no effect on a result.
_LIBRARIES = (sys.stdlib_module_names - {"builtins"}) | {
    "bitfold",
    "flax",
    "jax",
    "jaxlib",
    "numpy",
}


def snapshot(value: Any) -> Any:
    """Returns a hashable record, which equals an earlier one only if `value` has not changed."""
    seen: set[int] = set()
    budget = _MOST_VALUES

    def record(value: Any) -> Any:
        nonlocal budget
        if (kind := type(value)) in _PLAIN:
            return kind, value
        if isinstance(value, np.ndarray) and value.size <= _MOST_VALUES:
            return value.dtype, value.shape, value.tobytes()
        # An object that is compared by identity is kept, so that no other can take its address.
        name = value if kind.__hash__ is object.__hash__ else kind
        if id(value) in seen or (parts := _parts(value)) is None or len(parts) > budget:
            return _itself(value)
        seen.add(id(value))
        budget -= len(parts)
        kinds = tuple(map(type, parts))
        recorded = name, kinds, tuple(parts if _PLAIN.issuperset(kinds) else map(record, parts))
        seen.remove(id(value))
        return recorded

    return record(value)


@functools.cache
def is_configuration(kind: type) -> bool:
    """Whether objects of this type are a user's, with attributes that could be edited."""
    if kind in _PLAIN or issubclass(kind, _CODE):
        return False
    is_own = str(kind.__module__).partition(".")[0] not in _LIBRARIES
    has_attributes = bool(kind.__dictoffset__ or getattr(kind, "__slots__", ()))
    return has_attributes and (is_own or kind.__name__ in ("SimpleNamespace", "Namespace"))


def _parts(value: Any) -> Any:
    """Returns what an object holds, or None if that cannot be edited or is not the user's."""
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    kind: Any = type(value)
    # This is an object's __dict__, paired with its slots if it has any.
    state = [object.__getstate__(value)] if is_configuration(kind) else []
    if isinstance(value, Mapping | list | tuple | set) and len(value) <= _MOST_VALUES:
        return [*value, *(value.values() if isinstance(value, Mapping) else ()), *state]
    return state or None


def _itself(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
