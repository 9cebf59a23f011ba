"""Warns, once, of a call that keeps compiling, and names what changes."""

import collections
import dataclasses
import reprlib
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from bitfold._compat.tracers import is_traced
from bitfold.caller import warn
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.trees import dotted, flatten, is_array, walk

_MAX_QUIET = 6  # A few batch sizes or modes are no fault.
_MODEL = "the model"


class _Part(NamedTuple):
    """Holds no object of the user's, which could then not be freed."""

    key: int
    text: str = ""
    remedy: str = ""


@dataclasses.dataclass
class _History:
    last: Mapping[str, _Part]
    changes: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    has_warned: bool = False


_histories: dict[Any, _History] = {}  # Each lasts as long as its model's first packed weight.


def record(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Any) -> None:
    """Notes that this call has been compiled. `traced` has the floats that were no cause."""
    weights = (x for x in flatten((function, args, kwargs)).arrays if isinstance(x, Packed))
    if (weight := next(weights, None)) is None:
        return
    codes, inner = jax.tree.leaves(weight)[0], getattr(function, "func", function)
    if is_traced(codes):
        return
    inner = getattr(inner, "__func__", inner)
    key = id(codes), getattr(inner, "__code__", type(inner))
    parts = _parts(function, args, kwargs, traced)
    if (history := _histories.get(key)) is None:
        _histories[key] = _History(parts)
        weakref.finalize(codes, _histories.pop, key, None)
        return
    before, history.last = history.last, parts
    for name in (name for name in parts if name in before and parts[name] != before[name]):
        history.changes[name] += 1
        if history.changes[name] >= _MAX_QUIET and not history.has_warned:
            history.has_warned, (_, new, remedy), old = True, parts[name], before[name].text
            change = f", last from {old} to {new}" if old != new else ""
            warn(f"This call keeps compiling, because {name} keeps changing{change}. {remedy}")


def _parts(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], traced: Any
) -> dict[str, _Part]:
    """Returns all that a compiled program is specific to, by the name that a user knows it by."""
    remedy = "Keep what changes in an array or pass it as an argument, and reuse functions."
    parts = {_MODEL: _Part(hash(flatten(function).skeleton), remedy=remedy)}
    for name, argument in (*enumerate(args), *kwargs.items()):
        remedy = "Keep its containers the same size, and hold what changes in arrays."
        structure = flatten(argument).skeleton.structure
        parts[f"the structure of argument {name}"] = _Part(_hash_of(structure), remedy=remedy)
        for keys, node in walk(argument):
            is_leaf = is_array(node) or not jax.tree_util.is_tree_node(type(node))
            if is_leaf and not any(node is value for value in traced):
                parts[f"argument {name}.{dotted(keys)}".rstrip(".")] = _leaf(node)
    return parts


def _hash_of(structure: Any) -> int:
    """JAX's own hash leaves out the static fields of a node."""
    return hash(str(structure))


def _leaf(leaf: Any) -> _Part:
    if is_array(leaf):
        text = f"{leaf.dtype}{list(leaf.shape)}"
        return _Part(0, text, "Pad it to a few fixed shapes.")
    remedy = "Arguments that are not arrays are static. Pass an array, or reuse a few values."
    if isinstance(leaf, float):
        remedy = "The model needs this float's value in Python. Compute with it in jax.numpy."
    return _Part(hash(flatten(leaf).skeleton), reprlib.repr(leaf), remedy)
