"""The wrapper that makes a model train as it will run once its weights are packed."""

import dataclasses
import inspect
from collections.abc import Container, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.tree_util import GetAttrKey

from bitfold._compat import nnx
from bitfold._compat.tracers import is_traced
from bitfold.errors import UsageError
from bitfold.formats.qarray import QArray
from bitfold.transform.forwarding import Wrapper
from bitfold.transform.interception import call
from bitfold.transform.pytrees.keras_models import keras_model_in
from bitfold.transform.pytrees.trees import (
    as_pytree,
    by_path,
    flatten,
    is_array,
    map_arrays,
    unshared,
)
from bitfold.transform.reports import Report, Weight
from bitfold.transform.wrappers.quantized import Quantized


class LearnedSteps(Protocol):
    """A pytree of all that a student learns beside its model. Weights are passed by path."""

    def stand_ins(self, weights: Mapping[str, jax.Array]) -> Mapping[str, Any]:
        """Returns the arrays or `QArray`s to run in place of these weights."""

    def pack(self, weights: Mapping[str, jax.Array]) -> Mapping[str, QArray]: ...


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """Hides a leaf that is no array, such as an activation function, from `jax.grad`."""

    value: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Frozen:
    """Hides an array that must not train. A zero gradient would not stop weight decay."""

    value: Any

    def __deepcopy__(self, memo: Any) -> "_Frozen":
        return self  # It is compared by identity, and copies of a student must match.


class Student(Wrapper):
    """A model that computes with rounded weights, and passes gradients to the float ones.

    It is a pytree of the float `model` and of learned steps, and forwards attributes and items.
    """

    __slots__ = ("_bitfold_report", "_bitfold_steps", "_bitfold_tree")

    def __init__(self, model: Any, steps: LearnedSteps, report: Report) -> None:
        self.model, self._bitfold_report = model, report
        self._bitfold_steps = nnx.as_parameters(steps) if flatten(model).objects else steps

    @property
    def _bitfold_model(self) -> Any:
        tree = self._bitfold_tree
        return _map_leaves(lambda x: x.value if isinstance(x, _Static | _Frozen) else x, tree)

    @_bitfold_model.setter
    def _bitfold_model(self, model: Any) -> None:
        frozen = frozen_ids(model)

        def hide(leaf: Any) -> Any:
            if id(leaf) in frozen:
                return _Frozen(leaf)
            return leaf if is_array(leaf) or isinstance(leaf, nnx.object_types()) else _Static(leaf)

        self._bitfold_tree = _map_leaves(hide, model)

    def _bitfold_stand_ins(self, only: Any = None) -> Mapping[int, Any]:
        """With `only`, returns just the stand-in for that array, if it has one."""
        rows = _trained_rows(self, arrays := by_path(self.model))
        if only is not None:
            rows = [r for r in rows if any(arrays[path] is only for path in (r.path, *r.aliases))]
        found = nnx.values(self._bitfold_steps).stand_ins({r.path: arrays[r.path] for r in rows})
        # Copies of a tied weight drift apart in training, so only the first counts.
        return {id(arrays[path]): found[r.path] for r in rows for path in (r.path, *r.aliases)}

    def _bitfold_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return call(function, args, kwargs, self._bitfold_report, self._bitfold_stand_ins())

    def _bitfold_part(self, part: Any) -> Any:
        """Never returns a float weight, which would train without its rounding."""
        if is_array(part):
            return self._bitfold_stand_ins(part).get(id(part), part)
        is_variable = nnx.is_variable(part)
        is_weight = is_variable and self._bitfold_stand_ins(nnx.values(part))
        if is_weight or (inspect.isbuiltin(part) and flatten(part.__self__).arrays):
            raise UsageError(
                "This would bypass the student's rounding. Compute with "
                "bitfold.intercept(function)(student, ...), or read student.model."
            )
        if is_variable or not flatten(as_pytree(part)).arrays:
            return part
        return _Part(as_pytree(part), self)

    def __contains__(self, key: Any) -> bool:  # Flax's TrainState calls this.
        return isinstance(self.model, Container) and key in self.model

    def __repr__(self) -> str:
        return f"<Student {type(self.model).__name__}>"


class _Part(Wrapper):
    """A method or submodule of a student."""

    __slots__ = ("_bitfold_model", "_bitfold_owner")

    def __init__(self, model: Any, owner: Student) -> None:
        self.model, self._bitfold_owner = model, owner

    def _bitfold_stand_ins(self) -> Mapping[int, Any]:
        return self._bitfold_owner._bitfold_stand_ins()

    def _bitfold_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._bitfold_owner._bitfold_call(function, args, kwargs)

    def _bitfold_part(self, part: Any) -> Any:
        return self._bitfold_owner._bitfold_part(part)


def convert(student: Student) -> Quantized:
    """Returns a copy of the student's model with its weights packed, as it last ran them."""
    rows = _trained_rows(student, arrays := by_path(student.model))
    if any(is_traced(array) for array in arrays.values()):
        raise UsageError("quantize() needs the weights' values. Call it outside jit.")
    packed = dict(nnx.values(student._bitfold_steps).pack({r.path: arrays[r.path] for r in rows}))
    packed |= {alias: packed[row.path] for row in rows for alias in row.aliases}

    def update(row: Weight) -> Weight:
        w = packed.get(row.path)
        return row if w is None else dataclasses.replace(row, format=w.format, bytes=w.nbytes)

    model = unshared(map_arrays(packed.get, student.model))
    weights = tuple(map(update, student._bitfold_report.weights))
    return Quantized(model, dataclasses.replace(student._bitfold_report, weights=weights))


def frozen_ids(model: Any) -> set[int]:
    """Returns the `id` of each array that the model's framework marks as not trainable."""
    keras_model = keras_model_in(model)
    return set(map(id, keras_model.frozen_arrays() if keras_model else ()))


def _trained_rows(student: Student, arrays: Mapping[str, Any]) -> list[Weight]:
    """Returns the weights that are rounded at each call. Frozen ones are packed already."""
    rows = student._bitfold_report.weights
    return [row for row in rows if row.format and not isinstance(arrays[row.path], QArray)]


def _map_leaves(function: Any, tree: Any) -> Any:
    """NNX objects are left whole, since copies would not see changes to their state."""
    types = (_Static, _Frozen, QArray, *nnx.object_types())
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, types))


def _unflatten(summary: Report, children: Any) -> Student:
    student = object.__new__(Student)
    student._bitfold_tree, student._bitfold_steps = children
    student._bitfold_report = summary
    return student


def _flatten(student: Student) -> tuple[list[tuple[Any, Any]], Report]:
    model, steps = student._bitfold_tree, student._bitfold_steps
    return [(GetAttrKey("model"), model), (GetAttrKey("steps"), steps)], student._bitfold_report


jax.tree_util.register_pytree_with_keys(Student, _flatten, _unflatten)
