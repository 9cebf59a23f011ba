"""Makes a Keras model a callable pytree of its weights."""

import collections
import copy
import functools
import inspect
import operator
import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat import keras, keras_loops
from bitfold._compat.tracers import is_traced
from bitfold.errors import InputError, UsageError
from bitfold.formats.qarray import QArray

# These would read or write the variables of the weightless copy.
_UNSUPPORTED = re.compile(r"adapt|fit|train_on_batch|[gs]et_weights|(export|load|save)(_\w+)?")


def drives_calls(method: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a method that cannot be traced. It is given the wrapper, whose calls can."""
    vars(method)["drives_calls"] = True
    return method


@jax.tree_util.register_pytree_with_keys_class
class KerasModel:
    """Holds arrays by their Keras paths, and has the attributes of the model that it stands for.

    `_layer` is a copy of the model with no weights, so that the original's can be freed. A call
    runs `_method` of it.
    """

    __slots__ = ("_is_part", "_layer", "_method", "arrays")

    def __init__(self, arrays: dict[str, Any], layer: Any, method: str = "__call__") -> None:
        self.arrays, self._layer, self._method, self._is_part = arrays, layer, method, False

    @staticmethod
    def of(layer: Any) -> "KerasModel":
        keras.check_usable(layer)
        return KerasModel(_by_unique_path(keras.variables(layer)), keras.copied(layer))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = operator.methodcaller(self._method, *args, **kwargs)
        return keras.call_with(self._layer, self.arrays.values(), call)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        part = getattr(self._layer, name)
        if inspect.ismethod(part) and not keras.is_users(part) and _UNSUPPORTED.fullmatch(name):
            raise AttributeError(
                f"A quantized Keras model has no {name}. Use bitfold.save, or bitfold.dequantize "
                "for a Keras model."
            )
        if keras_loops.is_loop(self._layer, name):
            return types.MethodType(_loop(name), self)
        if keras.is_computation(self._layer, name):
            return KerasModel(self.arrays, self._layer, name)
        return _map_layers(functools.partial(_sublayer, self._items()), part)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            return object.__setattr__(self, name, value)
        if self._is_part:
            raise UsageError(f"A layer's {name} cannot be changed. Set it before quantizing.")
        # Other models share the old layer, and compiled programs know it by its identity.
        setattr(layer := keras.copied(self._layer), name, value)
        if [v.path for v in layer.variables] != [v.path for v in self._layer.variables]:
            raise UsageError(f"Setting {name} would change the weights. Set it before quantizing.")
        self._layer = layer

    @drives_calls
    def compile(self, *args: Any, **kwargs: Any) -> None:
        (layer := keras.copied(_held(self)._layer)).compile(*args, **kwargs)
        self._layer = keras.copied(layer)  # Without the optimizer, which would allocate its state.

    def unbound(self) -> tuple[Callable[..., Any], "KerasModel", type]:
        """Returns the Python function that a call runs, its `self`, and the class of that."""
        kind, name = type(self._layer), "call" if self._method == "__call__" else self._method
        return getattr(kind, name), KerasModel(self.arrays, self._layer), kind

    def weightless(self) -> Any:
        """Returns the Keras layer that this stands for, or its method, without the weights."""
        return self._layer if self._method == "__call__" else getattr(self._layer, self._method)

    def example_input(self) -> Any:
        """Returns an abstract input that the model accepts."""
        failure = None
        for example in keras.example_inputs(self._layer):
            try:
                jax.eval_shape(operator.call, self, example)
            except Exception as error:  # Layers refuse a size in any way.
                failure = failure or error
            else:
                return example
        raise UsageError(
            f"The inputs of {self._layer.name} cannot be inferred. Pass an example, as in "
            "quantize(model, 'int4', x)."
        ) from failure

    def _step(self, /, *args: Any, **kwargs: Any) -> Any:
        def run(layer: Any) -> Any:
            return keras_loops.step(layer, *args, **kwargs)

        return keras.call_with(self._layer, self.arrays.values(), run)

    @drives_calls
    def get_layer(self, name: str | None = None, index: int | None = None) -> Any:
        if index is None and name not in (names := [layer.name for layer in self.layers]):
            raise InputError(f"There is no layer {name!r}. The layers are {names}.")
        return self.layers[names.index(name) if index is None else index]

    def as_keras(self) -> Any:
        """Returns a Keras model that holds copies of these arrays, which it may then donate."""
        copies = {key: jnp.array(array) for key, (_, array) in self._items().items()}
        keras.finalize(model := keras.copied(self._layer, copies), lambda variable: variable.value)
        return model

    def frozen_arrays(self) -> list[Any]:
        """Returns the arrays that Keras does not train: frozen weights, statistics and seeds."""
        trained = set(map(id, self._layer.trainable_variables))
        return [array for key, (_, array) in self._items().items() if key not in trained]

    def layer_attributes(self) -> dict[str, Any]:
        """Returns the attributes of every layer, and the list of the layers."""
        layers = keras.sublayers(self._layer)
        return {"layers": list(layers)} | {
            f"{key}.{name}": value
            for key, layer in layers.items()
            for name, value in keras.attributes(layer).items()
        }

    def constants(self) -> dict[str, np.ndarray]:
        """Returns the arrays that layers hold outside variables, such as the results of `adapt`."""
        return {
            path: np.asarray(value)
            for path, value in self.layer_attributes().items()
            if _is_constant(value) or (path.endswith(".bin_boundaries") and value)
        }

    def restore_constants(self, constants: Mapping[str, np.ndarray]) -> None:
        """Brings the layers in line with newly loaded arrays, and gives them saved `constants`."""
        self._layer = keras.copied(self._layer)  # Other models share the old one.
        layers, items = keras.sublayers(self._layer), self._items()

        def value_of(variable: Any) -> jax.Array:
            _, array = items[id(variable)]
            return array.dequantize() if isinstance(array, QArray) else array

        keras.finalize(self._layer, value_of)
        for path, value in constants.items():
            key, _, name = path.partition(".")
            if key in layers:
                own = vars(layers[key])
                convert = np.asarray if isinstance(own.get(name), np.ndarray) else jnp.asarray
                own[name] = value.tolist() if name == "bin_boundaries" else convert(value)

    def adopt_paths(self, paths: Sequence[str]) -> None:
        """Takes these paths, if they differ from its own only as `net/dense_3` from `dense`."""

        def is_alike(*pair: str) -> bool:  # The parents in a path depend on where it was built.
            shorter, longer = sorted(("/" + re.sub(r"_\d+\b", "", path) for path in pair), key=len)
            return longer.endswith(shorter)

        if len(paths) == len(self.arrays) and all(map(is_alike, paths, self.arrays)):
            self.arrays = dict(zip(paths, self.arrays.values(), strict=True))

    def _items(self) -> dict[int, tuple[str, Any]]:
        """Returns each variable's path and array, by the variable's `id`."""
        return dict(zip(map(id, self._layer.variables), self.arrays.items(), strict=True))

    def __deepcopy__(self, memo: dict[int, Any]) -> "KerasModel":
        return KerasModel(copy.deepcopy(self.arrays, memo), self._layer, self._method)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(path), array) for path, array in self.arrays.items()]
        return children, (tuple(self.arrays), self._layer, self._method)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "KerasModel":
        paths, *others = static
        return cls(dict(zip(paths, children, strict=True)), *others)


def keras_model_in(tree: Any) -> KerasModel | None:
    """Returns the Keras model that `tree` is, or is a partial of."""
    while isinstance(tree, functools.partial) and tree.args:
        tree = tree.args[0]
    return tree if isinstance(tree, KerasModel) else None


def _held(model: Any) -> KerasModel:
    """Returns the model itself, in a method that `drives_calls`."""
    return model if isinstance(model, KerasModel) else model._bitfold_model


def _loop(name: str) -> Callable[..., Any]:
    @drives_calls
    def loop(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        driver = keras_loops.driver(_held(model)._layer, model._step)
        return getattr(driver, name)(*args, **kwargs)

    return loop


def _by_unique_path(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    arrays, counts = {}, collections.Counter[str]()
    for path, array in items:
        counts[path] += 1  # Keras lets paths repeat.
        arrays[path if counts[path] == 1 else f"{path}_{counts[path]}"] = array
    return arrays


def _sublayer(items: Mapping[int, tuple[str, Any]], layer: Any) -> Any:
    if keras.is_preprocessor(layer):
        return layer
    part = KerasModel(_by_unique_path(items[id(variable)] for variable in layer.variables), layer)
    part._is_part = True
    return part


def _map_layers(function: Callable[[Any], Any], value: Any) -> Any:
    """Keras's own lists and dicts, which hold a layer's children, are not pytrees."""
    if isinstance(value, dict):
        return {key: _map_layers(function, item) for key, item in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        items = [_map_layers(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value) if keras.is_layer(value) else value


def _is_constant(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not is_traced(value) and not value.is_deleted()
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
