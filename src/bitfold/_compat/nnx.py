"""What Flax NNX needs beyond pytrees: its modules and variables are shared and mutable objects.

Flax is never imported here. If the user has not imported it, no model can hold its objects.
"""

import sys
from collections.abc import Sequence
from typing import Any

import jax

from bitfold._compat.tracers import is_traced

Changes = dict[tuple[int, str], Any]
"""New contents, by the index of an object and the name of its attribute."""

_VALUE = ""  # Stands for the attribute that holds a variable's value.


class _Deleted:
    """Marks an attribute that a call removed."""


def object_types() -> tuple[type, ...]:
    nnx = sys.modules.get("flax.nnx")
    return (nnx.Variable, nnx.Pytree) if nnx else ()


def is_variable(node: Any) -> bool:
    return _is_instance(node, "Variable")


def is_state(node: Any) -> bool:
    """Whether this is a variable that holds something other than a weight."""
    return _is_instance(node, "Cache", "BatchStat", "Intermediate", "Perturbation", "RngState")


def is_bookkeeping(node: Any) -> bool:
    """Whether this is one of Flax's own records in a module, which no result depends on alone."""
    kind = type(node)
    is_record = kind.__name__ in ("HashableMapping", "PytreeState", "TraceState")
    return is_record and kind.__module__.startswith("flax.")


def as_parameters(tree: Any) -> Any:
    """Makes a `Param` of each leaf, so that NNX's optimizers and transformations train it."""
    return jax.tree.map(sys.modules["flax.nnx"].Param, tree)


def values(tree: Any) -> Any:
    """Replaces each variable by its value."""
    return jax.tree.map(
        lambda x: x.get_raw_value() if is_variable(x) else x, tree, is_leaf=is_variable
    )


def only_sets_attributes(node: Any, method: str) -> bool:
    return _is_instance(node, "Module") and method in ("train", "eval", "set_attributes")


def contents(node: Any) -> dict[str, Any]:
    """A variable's value, or a module's attributes without Flax's own book-keeping."""
    if is_variable(node):
        return {_VALUE: node.get_raw_value()}
    return {name: value for name, value in vars(node).items() if not name.startswith("_pytree__")}


def assign(node: Any, name: str, value: Any) -> None:
    if name == _VALUE:
        node.set_raw_value(value)
    elif value is _Deleted:
        delattr(node, name)
    else:
        leaves, _ = _fingerprint(value)
        is_data = any(isinstance(leaf, (jax.Array, *object_types())) for leaf in leaves)
        setattr(node, name, sys.modules["flax.nnx"].data(value) if is_data else value)


def expose_tracers(nodes: Sequence[Any]) -> None:
    """`nnx.eval_shape` leaves a module's bare arrays as static tracers. This makes them leaves."""
    for node in nodes:
        for name, value in contents(node).items():
            if any(map(is_traced, _fingerprint(value)[0])):
                assign(node, name, value)


class Watch:
    """Notices what a call does to the contents of NNX objects."""

    def __init__(self, nodes: Sequence[Any]) -> None:
        self._nodes = nodes
        self._before = {key: _fingerprint(value) for key, value in self._contents().items()}

    def changes(self) -> Changes:
        after = self._contents()
        deleted = dict.fromkeys(self._before.keys() - after.keys(), _Deleted)
        return deleted | {key: value for key, value in after.items() if self._differs(key, value)}

    def overwritten(self, changes: Changes) -> list[Any]:
        """The leaves that variables held before these changes."""
        keys = (key for key in changes if key[1] == _VALUE)
        return [leaf for key in keys for leaf in self._before[key][0]]

    def _contents(self) -> Changes:
        return {
            (index, name): value
            for index, node in enumerate(self._nodes)
            for name, value in contents(node).items()
        }

    def _differs(self, key: tuple[int, str], value: Any) -> bool:
        if key not in self._before:
            return True
        (old, old_structure), (new, structure) = self._before[key], _fingerprint(value)
        return structure != old_structure or any(a is not b for a, b in zip(old, new, strict=True))


def _fingerprint(value: Any) -> tuple[list[Any], Any]:
    types = object_types()
    return jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, types))


def _is_instance(node: Any, *names: str) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, tuple(getattr(nnx, name) for name in names))
