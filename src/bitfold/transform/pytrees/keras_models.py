"""Makes a Keras model a callable pytree of its weights."""

import collections
import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold._compat import keras


@dataclasses.dataclass(frozen=True, eq=False)
class _Network:
    """A copy of a model with no weights, so that the original's can be freed."""

    layer: Any
    variables: Sequence[Any]


def drives_calls(method: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a method that cannot be traced. It is given the wrapper, whose calls can."""
    vars(method)["drives_calls"] = True
    return method


@jax.tree_util.register_pytree_with_keys_class
class KerasModel:
    """Holds arrays by their Keras paths, and has the attributes of the model that it stands for."""

    __slots__ = ("_network", "_part", "arrays")

    def __init__(self, arrays: dict[str, Any], network: _Network, part: Any) -> None:
        self.arrays, self._network, self._part = arrays, network, part

    @staticmethod
    def of(layer: Any) -> "KerasModel":
        keras.check_usable(layer)
        arrays, counts = {}, collections.Counter[str]()
        for variable in layer.variables:
            counts[path := variable.path] += 1  # Keras lets paths repeat.
            arrays[path if counts[path] == 1 else f"{path}_{counts[path]}"] = variable.value
        bare = keras.copied(layer)
        return KerasModel(arrays, _Network(bare, bare.variables), bare)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = list(zip(self._network.variables, self.arrays.values(), strict=True))
        return keras.call_with(values, lambda: self._part(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("compile", "evaluate", "export", "fit", "get_weights", "save", "save_weights"):
            raise AttributeError(
                f"A quantized Keras model has no {name}. Use bitfold.save, or bitfold.dequantize "
                "for a Keras model."
            )
        part = getattr(self._part, name)
        is_users = inspect.ismethod(part) and not part.__module__.startswith("keras")
        computes = is_users or keras.is_layer(part) or name == "call"
        return KerasModel(self.arrays, self._network, part) if computes else part

    @drives_calls
    def predict(self, *args: Any, **kwargs: Any) -> Any:
        return keras.with_own_loop(self).predict(*args, **kwargs)

    @drives_calls
    def predict_on_batch(self, x: Any) -> Any:
        return keras.with_own_loop(self).predict_on_batch(x)

    def as_keras(self) -> Any:
        """Returns a Keras model that holds copies of these arrays, which it may then donate."""
        ids, copies = map(id, self._network.variables), map(jnp.array, self.arrays.values())
        return keras.copied(self._network.layer, dict(zip(ids, copies, strict=True)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "KerasModel":
        return KerasModel(copy.deepcopy(self.arrays, memo), self._network, self._part)

    def named_as(self, names: Sequence[str]) -> "KerasModel":
        """Takes these paths, if they differ from its own only as `dense_3` does from `dense`."""

        def bare(paths: Any) -> list[str]:
            return [re.sub(r"_\d+\b", "", path) for path in paths]

        if bare(names) != bare(self.arrays):
            return self
        arrays = dict(zip(names, self.arrays.values(), strict=True))
        return KerasModel(arrays, self._network, self._part)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(path), array) for path, array in self.arrays.items()]
        return children, (tuple(self.arrays), self._network, self._part)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "KerasModel":
        paths, *others = static
        return cls(dict(zip(paths, children, strict=True)), *others)
