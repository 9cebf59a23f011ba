"""Tells that a model is still as it was, in a fraction of the time that flattening it takes."""

import collections
import dataclasses
import functools
import gc
import itertools
import operator
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax

from bitfold._compat import nnx
from bitfold.transform.hooks.hooked import Hooked
from bitfold.transform.pytrees.keras_models import KerasModel
from bitfold.transform.pytrees.snapshots import has_checksum, is_configuration
from bitfold.transform.pytrees.trees import Flat, is_array

_HOLDERS = Mapping, list, tuple, set, collections.deque, functools.partial, types.MethodType
_END = (object(),)  # Follows each node, so that an item cannot move to the next one unseen.


class Guard:
    """Holds while every object in a model refers to the very objects that it referred to before.

    The garbage collector lists those references, of all the objects in one call, whether they are
    items, attributes or slots. It leaves out only a dict's string keys.
    """

    def __init__(self, model: Any) -> None:
        nodes, self._ends = _reach(model)
        self._model = model
        self._nodes = [each for node in nodes if type(node) is not tuple for each in (node, _END)]
        self._dicts = [node for node in nodes if isinstance(node, dict) and node]
        self._references = gc.get_referents(*self._nodes)
        self._keys = list(itertools.chain(*self._dicts))

    def holds(self, model: Any) -> bool:
        references = gc.get_referents(*self._nodes)
        return (
            model is self._model
            and len(references) == len(self._references)
            and all(map(operator.is_, references, self._references))
            and list(itertools.chain(*self._dicts)) == self._keys
        )

    def covers(self, flat: Flat) -> bool:
        """Whether `flat`, which is the model's, can only change if a reference does."""
        reached = set(map(id, itertools.chain(self._nodes, self._ends)))
        # An unhashable leaf is compared by its value, which may lie in a buffer.
        kinds = {kind for kind, _ in filter(None, flat.skeleton.leaves)}
        static = {kind for kind in kinds if not issubclass(kind, Hashable)}
        return (
            reached.issuperset(map(id, flat.arrays))
            and static.isdisjoint(map(type, self._ends))
            and not any(map(has_checksum, flat.skeleton.snapshots))
            and not any(map(_has_own_flatten, self._nodes))
        )


def _reach(model: Any) -> tuple[list[Any], list[Any]]:
    """Returns the objects whose contents `flatten` may read, and those at which it stops."""
    nodes, ends, queue, seen = [], [], [model], set()
    for item in queue:
        if id(item) in seen:
            continue
        seen.add(id(item))
        if not _is_node(item):
            ends.append(item)
            continue
        nodes.append(item)
        if isinstance(item, KerasModel):  # Its layers are static, and are many.
            queue.append(item.arrays)
            continue
        queue += [vars(item)] if type(item).__dictoffset__ else []
        queue += gc.get_referents(item)
    return nodes, ends


def _is_node(value: Any) -> bool:
    kind: Any = type(value)
    if is_array(value) or nnx.is_bookkeeping(value):
        return isinstance(value, Hooked)
    is_branch = jax.tree_util.is_tree_node(kind) and value is not None
    return is_branch or isinstance(value, _HOLDERS) or is_configuration(kind)


def _has_own_flatten(node: Any) -> bool:
    """A user's own function could read anything, such as an attribute of the class."""
    kind: Any = type(node)
    is_standard = dataclasses.is_dataclass(kind) or isinstance(node, (tuple, *nnx.object_types()))
    return jax.tree_util.is_tree_node(kind) and is_configuration(kind) and not is_standard
