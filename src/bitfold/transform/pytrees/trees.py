"""Takes a model apart into its arrays and a hashable skeleton, and puts it together again."""

import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from bitfold._compat import keras, nnx
from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.transform.hooks.hooked import Hooked, Packed
from bitfold.transform.pytrees.keras_models import KerasModel
from bitfold.transform.pytrees.snapshots import is_configuration, is_editable, snapshot

_ARRAYS = (jax.Array, QArray, Hooked, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref)
OPEN_FLOAT = float, ...  # A skeleton's leaf for a float whose value each call gives.


@dataclasses.dataclass(frozen=True)
class _Link:
    """Stands for an NNX object that was met before, which a pytree would otherwise duplicate."""

    index: int


@dataclasses.dataclass(frozen=True)
class _Unhashable:
    """Lets a value such as a mutable config be static, by comparing a copy of it."""

    value: Any = dataclasses.field(hash=False)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """All of a tree but its arrays."""

    structure: Any
    # None where an array goes. Values come with their types, since 1, 1.0 and True are equal.
    leaves: tuple[tuple[type, Any] | None, ...]
    snapshots: tuple[Hashable, ...] = ()  # Of the static objects that can be edited in place.
    masked: tuple[int, ...] = ()  # The arrays that have a Keras mask. The masks follow all others.

    def with_floats(self, values: Sequence[Any]) -> "Skeleton":
        """Fills its open floats in order. Where the value is None, the float stays open."""
        supply = (OPEN_FLOAT if value is None else (float, value) for value in values)
        leaves = tuple(next(supply) if leaf is OPEN_FLOAT else leaf for leaf in self.leaves)
        return dataclasses.replace(self, leaves=leaves)

    def build(self, arrays: Sequence[Any], known: Sequence[Any] = ()) -> Any:
        """The tree with these arrays in it. `known` is the counterpart of `flatten`'s."""
        supply = iter(arrays)
        leaves = [next(supply) if leaf is None else leaf[1] for leaf in self.leaves]
        for index, mask in zip(self.masked, supply, strict=False):
            keras.attach_mask(arrays[index], mask)
        tree = self.structure.unflatten(
            [leaf.value if isinstance(leaf, _Unhashable) else leaf for leaf in leaves]
        )
        if not any(isinstance(leaf, _Link) for leaf in leaves):
            return tree
        objects = flatten(tree, known).objects
        for node in objects[len(known) :]:
            for name, value in nnx.contents(node).items():
                if (linked := _follow_links(value, objects)) is not value:
                    nnx.assign(node, name, linked)
        return _follow_links(tree, objects)


class Flat(NamedTuple):
    skeleton: Skeleton
    arrays: list[Any]  # A QArray counts as one.
    objects: list[Any]  # Each NNX module and variable, once.


class Place(NamedTuple):
    """Where an array sits in a model."""

    path: str
    is_state: bool  # The array is a cache or a statistic rather than a weight.


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, _ARRAYS)


def are_plain_arrays(values: Sequence[Any]) -> bool:
    """Whether `flatten` would find nothing in these but themselves."""
    return all(isinstance(x, np.ndarray | jax.Array) for x in values) and not keras.masks(values)


def flatten(tree: Any, known: Sequence[Any] = ()) -> Flat:
    """Takes `tree` apart. The NNX objects in `known` are referred to instead of being entered."""
    visitor = _Visitor(known)
    leaves, structure = jax.tree.flatten(tree, visitor.is_leaf)
    arrays = [leaf for leaf in leaves if isinstance(leaf, _ARRAYS)]
    static = tuple(None if isinstance(leaf, _ARRAYS) else visitor.freeze(leaf) for leaf in leaves)
    masks = keras.masks(arrays)
    skeleton = Skeleton(structure, static, tuple(visitor.snapshots), tuple(masks))
    return Flat(skeleton, [*arrays, *masks.values()], visitor.objects)


def places(tree: Any) -> list[Place]:
    """The place of each of `flatten(tree).arrays`. Paths are keys joined by dots."""
    nodes = dict(visited := walk(tree))

    @functools.cache
    def has_one_argument(keys: tuple[Any, ...]) -> bool:
        return sum(bool(flatten(argument).arrays) for argument in nodes[keys].args) == 1

    def place(keys: tuple[Any, ...]) -> Place:
        parents = [nodes.get(keys[:depth]) for depth in range(len(keys))]
        # Leave out keys that are only packaging: a variable's `value`, and the way into a partial.
        hidden = {depth for depth, parent in enumerate(parents) if nnx.is_variable(parent)}
        for depth, parent in enumerate(parents):
            if isinstance(parent, Partial):
                is_only = parents[depth + 1] is parent.args and has_one_argument(keys[:depth])
                hidden |= {depth, depth + 1} if is_only else {depth}
        path = dotted([key for depth, key in enumerate(keys) if depth not in hidden])
        return Place(path or "weight", any(map(nnx.is_state, parents)))

    found = [place(keys) for keys, node in visited if is_array(node)]
    masks = keras.masks([node for _, node in visited if is_array(node)])
    return found + [Place(f"{found[index].path}.mask", is_state=True) for index in masks]


def walk(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Every node and leaf of a tree, after the keys that lead to it."""
    visitor, found = _Visitor(()), []

    def is_leaf(keys: tuple[Any, ...], node: Any) -> bool:
        found.append((keys, node))
        return visitor.is_leaf(node)

    jax.tree.flatten_with_path(tree, is_leaf, is_leaf_takes_path=True)
    return found


def dotted(keys: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(keys), simple=True, separator=".")


def by_path(tree: Any) -> dict[str, Any]:
    """Each of `flatten(tree).arrays` by its path."""
    found = {}
    for (path, _), array in zip(places(tree), flatten(tree).arrays, strict=True):
        if path in found:
            raise InputError(f"Two arrays have the path {path}. Rename the keys that lead there.")
        found[path] = array
    return found


def map_arrays(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """Copies a tree, with `function(path, array)` for each array. Tied ones use the first path."""
    (skeleton, arrays, _), where = flatten(tree), places(tree)
    firsts = first_occurrences(arrays)
    new = {first: function(where[first].path, arrays[first]) for first in dict.fromkeys(firsts)}
    return skeleton.build([new[first] for first in firsts])


def first_occurrences(arrays: Sequence[Any]) -> list[int]:
    """For each array, the index of the first that is the very same one, as tied weights are."""
    seen: dict[Hashable, int] = {}
    # A QArray is a new object after each pass through a pytree function, but its parts are not.
    identities = (tuple(map(id, jax.tree.leaves(array))) for array in arrays)
    return [seen.setdefault(identity, index) for index, identity in enumerate(identities)]


def unshared(model: Any) -> Any:
    """Copies a model's plain arrays and keeps their ties, so that buffers can be donated."""
    return map_arrays(lambda _, x: x.copy() if isinstance(x, jax.Array) else x, model)


def as_pytree(function: Any) -> Any:
    """Exposes the arrays that a `functools.partial`, a bound method or a Keras model holds."""
    if keras.is_layer(function) and _is_opaque(function):
        return KerasModel.of(function)
    if inspect.ismethod(function) and not _is_opaque(function.__self__):
        return Partial(function.__func__, function.__self__)
    if type(function) is not functools.partial:
        return function
    inner = as_pytree(function.func)
    head = (inner,) if _is_opaque(inner) else (operator.call, inner)
    return Partial(*head, *function.args, **function.keywords)


class _Visitor:
    """Collects NNX objects and snapshots while a tree is flattened. It enters each object once."""

    def __init__(self, known: Sequence[Any]) -> None:
        self.objects = list(known)
        self._indices = {id(node): index for index, node in enumerate(known)}
        self._types = nnx.object_types()
        self.snapshots: list[Hashable] = []

    def is_leaf(self, node: Any) -> bool:
        kind: Any = type(node)
        # Static fields are not among the leaves.
        if is_configuration(kind) and not _is_opaque(node):
            self._record(getattr(node, "__dict__", {}).values())
        if not isinstance(node, self._types):
            return isinstance(node, Packed)
        if id(node) in self._indices:
            return True
        if jax.tree_util.is_tree_node(type(node)):
            self._indices[id(node)] = len(self.objects)
            self.objects.append(node)
        return False

    def freeze(self, leaf: Any) -> tuple[type, Any]:
        if id(leaf) in self._indices:
            return _Link, _Link(self._indices[id(leaf)])
        self._record([leaf])
        try:
            hash(leaf)
        except TypeError:
            return type(leaf), _Unhashable(copy.copy(leaf))
        return type(leaf), leaf

    def _record(self, values: Collection[Any]) -> None:
        self.snapshots += map(snapshot, filter(is_editable, values))


def _follow_links(tree: Any, objects: Sequence[Any]) -> Any:
    kinds = (QArray, Hooked, *nnx.object_types())
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, kinds))
    if not any(isinstance(leaf, _Link) for leaf in leaves):
        return tree
    leaves = [objects[leaf.index] if isinstance(leaf, _Link) else leaf for leaf in leaves]
    return jax.tree.unflatten(structure, leaves)


def _is_opaque(node: Any) -> bool:
    return not jax.tree_util.is_tree_node(type(node))
