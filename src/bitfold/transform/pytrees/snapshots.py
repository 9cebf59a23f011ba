"""Records what a mutable configuration holds, so that a call is compiled again after an edit."""

import collections
import functools
import sys
import types
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

_PLAIN = frozenset([type(None), bool, int, float, complex, str, bytes])
_CODE = type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType
# The objects of these packages keep caches and counters, which change with no effect on a result.
_LIBRARIES = {*sys.stdlib_module_names, "bitfold", "flax", "jax", "jaxlib", "numpy"} - {"builtins"}


class _Checksum(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    crc: int


def snapshot(value: Any) -> Any:
    """Returns a hashable record, which equals an earlier one only if `value` has not changed."""
    records: list[Any] = []
    seen: dict[int, int] = {}
    queue = [value]  # It grows, and keeps its objects alive so that their ids stay distinct.
    for item in queue:
        if (kind := type(item)) in _PLAIN:
            records.append(item)
        elif (first := seen.setdefault(id(item), len(records))) < len(records):
            records.append(first)
        elif isinstance(item, np.ndarray):
            records.append(_Checksum(item.dtype, item.shape, zlib.crc32(item.tobytes())))
        elif (parts := _parts(item)) is None:
            records.append(_itself(item))
        else:
            # An object that is compared by identity is kept, so that no other can take its address.
            name = item if kind.__hash__ is object.__hash__ else kind
            kinds = tuple(map(type, parts))
            is_plain = _PLAIN.issuperset(kinds)
            records.append((name, kinds, tuple(parts) if is_plain else None))
            queue += () if is_plain else parts
    return tuple(records)


def has_checksum(records: Any) -> bool:
    """Whether a snapshot holds a NumPy array, which changes with no object being replaced."""
    return any(isinstance(record, _Checksum) for record in records)


def is_editable(value: Any) -> bool:
    """Whether a leaf or a module's field can change in place, unseen by JAX's caches."""
    kind: Any = type(value)
    # A container of arrays or modules is part of the pytree, and is visited in its turn.
    return _is_plain(value) if kind in (list, dict) else _is_editable_type(kind)


def _is_plain(value: Any) -> bool:
    if (kind := type(value)) in (list, tuple, dict):
        return all(map(_is_plain, value.values() if kind is dict else value))
    return kind in _PLAIN


@functools.cache
def _is_editable_type(kind: type) -> bool:
    holds_one = kind in (types.MethodType, functools.partial, set)
    return (holds_one or is_configuration(kind)) and not jax.tree_util.is_tree_node(kind)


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
    if isinstance(value, Mapping | list | tuple | set | collections.deque):
        return [*value, *(value.values() if isinstance(value, Mapping) else ()), *state]
    return state or None


def _itself(value: Any) -> Any:
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
