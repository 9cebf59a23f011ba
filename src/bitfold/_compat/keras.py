"""Runs Keras 3 layers on arrays that they do not hold, and copies them without their weights.

Keras is never imported here. If the user has not imported it, no model can be one of its layers.
"""

import collections
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bitfold.errors import UsageError

# What `compile`, `fit` and `predict` leave on a model. Each refers to its original variables.
_TRAINING_STATE = ("optimizer", "train_function", "test_function", "predict_function", "_jax_state")
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, set)


def is_layer(node: Any) -> bool:
    keras = sys.modules.get("keras")
    return isinstance(node, getattr(keras, "Layer", ()))


def check_usable(layer: Any) -> None:
    if (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise UsageError(
            f"This Keras model runs on {backend}. Set KERAS_BACKEND=jax before importing Keras."
        )
    if not layer.built:
        raise UsageError(f"{layer.name} has no weights yet. Build it, or call it once.")


def call_with(values: Sequence[tuple[Any, Any]], function: Callable[[], Any]) -> Any:
    """Calls `function` while each variable has the value that it is paired with."""
    with sys.modules["keras"].StatelessScope(values) as scope:
        before = dict(scope.state_mapping)
        result = function()
    for variable, _ in values:
        if scope.get_current_value(variable) is not before[id(variable)]:
            raise UsageError(
                f"The call changes {variable.path}, as training and stateful layers do. A "
                "quantized Keras model keeps no state: call it with training=False."
            )
    return result


def with_own_loop(function: Callable[[Any], Any]) -> Any:
    """Returns a Keras model without weights, whose `predict` calls `function`."""
    keras = sys.modules["keras"]

    class Driver(keras.Model):  # type: ignore[name-defined]
        def call(self, inputs: Any) -> Any:
            return function(inputs)

    driver = Driver()
    driver.built, driver.run_eagerly = True, True  # Under its own jit, weights would be constants.
    return driver


def copied(layer: Any, values: Mapping[int, Any] | None = None) -> Any:
    """Copies a layer, and gives its variables these values, by their `id`, or else none.

    Keras's own ways of copying go through a config, which many layers lack or leave state out of.
    """
    copies: dict[int, Any] = {}
    unfilled: list[Any] = []

    def copy(x: Any) -> Any:
        if id(x) in copies:
            return copies[id(x)]
        if isinstance(x, types.MethodType):
            return types.MethodType(x.__func__, copy(x.__self__))
        if isinstance(x, tuple):
            return tuple.__new__(type(x), map(copy, x))
        is_own = any(kind.__module__.startswith("keras") for kind in type(x).__mro__)
        if not (isinstance(x, _CONTAINERS) or (is_own and hasattr(x, "__dict__"))):
            return x
        # It is filled later, or a deep network would overflow the stack.
        base: Any = next((kind for kind in _CONTAINERS if isinstance(x, kind)), object)
        copies[id(x)] = base.__new__(type(x))
        unfilled.append((x, base))
        return copies[id(x)]

    result = copy(layer)
    while unfilled:
        x, base = unfilled.pop()
        own, attributes = copies[id(x)], dict(getattr(x, "__dict__", {}))
        if is_layer(x):
            attributes.pop("build", None)  # A wrapper of the original's method.
            attributes |= dict.fromkeys(attributes.keys() & _TRAINING_STATE)
            attributes |= dict.fromkeys(attributes.keys() & {"compiled"}, False)
        getattr(own, "__dict__", {}).update({name: copy(a) for name, a in attributes.items()})
        if base is collections.defaultdict:
            own.default_factory = x.default_factory
        if isinstance(x, dict):
            for key, value in x.items():
                base.__setitem__(own, copy(key), copy(value))
        elif base is not object:
            base.__init__(own, map(copy, x))

    for variable in layer.variables:
        own = copies[id(variable)]
        own._value, own._initializer = values and values[id(variable)], _refuse
    for own in filter(is_layer, copies.values()):
        if nodes := vars(own).get("_nodes"):  # Their names hold the ids of their operations.
            parts = (name.partition("_") for name in nodes)
            vars(own)["_nodes"] = {f"{id(copies[int(old)])}_{rest}" for old, _, rest in parts}
    return result


def _refuse(*_: Any, **__: Any) -> Any:
    raise UsageError(
        "This layer's weights are packed. Call the quantized model, or use bitfold.dequantize."
    )
