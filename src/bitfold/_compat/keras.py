"""Runs Keras 3 layers on arrays that they do not hold, and copies them without their weights.

Keras is never imported here. If the user has not imported it, no model can be one of its layers.
"""

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.errors import UsageError

# What `compile`, `fit` and `predict` leave on a model. Each refers to its original variables.
_TRAINING_STATE = ("optimizer", "_compile_config", "_jax_state")
# To try for a length or a side that a model's inputs leave open. Tables of positions set an upper
# limit, and convolutions a lower one.
_OPEN_SIZES = (64, 8, 4096)
# Public attributes of a layer that have no effect on its outputs.
_BOOKKEEPING = {
    *("built", "call_signature_parameters", "name", "output_names", "seed", "supports_jit"),
    *("compiled", "history", "loss", "steps_per_execution"),
    *("stop_evaluating", "stop_predicting", "stop_training"),
}
_MASKING, _GLOBALS = "keras.src.backend.common.masking", "keras.src.backend.common.global_state"
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, set)


def is_layer(node: Any) -> bool:
    keras = sys.modules.get("keras")
    return isinstance(node, getattr(keras, "Layer", ()))


def is_keras_object(x: Any) -> bool:
    return any(kind.__module__.startswith("keras") for kind in type(x).__mro__)


def check_usable(layer: Any) -> None:
    if (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise UsageError(
            f"This Keras model runs on {backend}, and bitfold needs JAX. Set KERAS_BACKEND=jax "
            "before importing Keras, and build or load the model again."
        )
    if not layer.built:
        raise UsageError(f"{layer.name} has no weights yet. Build it, or call it once.")


def is_users(method: Callable[..., Any]) -> bool:
    return not method.__module__.startswith("keras")


def masks(arrays: Sequence[Any]) -> dict[int, Any]:
    """Returns the masks that Keras has attached to some of these arrays, by index."""
    if (masking := sys.modules.get(_MASKING)) is None:
        return {}
    # Every call comes here with every weight, and `get_keras_mask` is slow to find nothing.
    held = sys.modules[_GLOBALS].get_global_attribute("_keras_mask_dict")
    found = (i for i, x in enumerate(arrays) if held or hasattr(x, "_keras_mask"))
    return {i: mask for i in found if (mask := masking.get_keras_mask(arrays[i])) is not None}


def attach_mask(array: Any, mask: Any) -> None:
    sys.modules[_MASKING].set_keras_mask(array, mask)


def variables(layer: Any) -> list[tuple[str, Any]]:
    """Returns each variable's path, and the value that the layer computes with."""
    used = {  # `set_weights` changes a Normalization's variables, but not the statistics in use.
        id(variable): value.reshape(variable.shape).astype(variable.dtype)
        for each in _normalizations(layer)
        for variable, value in [(each.adapt_mean, each.mean), (each.adapt_variance, each.variance)]
    }
    return [(variable.path, used.get(id(variable), variable.value)) for variable in layer.variables]


def _normalizations(layer: Any) -> list[Any]:
    return [each for each in layer._flatten_layers() if hasattr(each, "adapt_mean")]


def call_with(layer: Any, values: Iterable[Any], function: Callable[[Any], Any]) -> Any:
    """Calls `function(layer)` while the variables have these values, and refuses any update."""
    if _normalizations(layer):  # They derive their statistics anew, and so will hold tracers.
        layer = copied(layer)
    scope = sys.modules["keras"].StatelessScope(list(zip(layer.variables, values, strict=True)))
    state, metrics = sys.modules[_GLOBALS], set(map(id, layer.metrics_variables))
    cells = (each for each in layer._flatten_layers() if hasattr(each, "get_dropout_mask"))
    cell_seeds = {id(seed.state) for cell in cells for seed in cell._seed_generators}

    def check_update(update: tuple[Any, Any]) -> None:
        variable, context = update[0], state.get_global_attribute("current_call_ctx")
        # An RNN draws its dropout masks in inference mode too, and then does not use them.
        is_unused = id(variable) in cell_seeds and context and not getattr(context, "training", 0)
        if not is_unused and id(variable) not in metrics:
            changed.append(variable.path)

    changed: list[str] = []
    scope.add_update = check_update  # An RNN's state is not among `layer.variables`.
    # A trace is cached, so it must not inherit `training` from a Keras layer that is calling it.
    outer = state.get_global_attribute("current_call_ctx")
    state.set_global_attribute("current_call_ctx", None)
    try:
        with scope:
            for each in _normalizations(layer):
                each.finalize_state()
            result = function(layer)
    finally:
        state.set_global_attribute("current_call_ctx", outer)
    if changed:
        raise UsageError(
            f"The call changes {changed[0]}, but bitfold cannot update Keras variables. Call the "
            "model with training=False. In place of a stateful RNN, use initial_state= and "
            "return_state=True."
        )
    return result


def is_preprocessor(layer: Any) -> bool:
    """Whether a layer has no weights and takes raw data, as a tokenizer does."""
    return layer._allow_non_tensor_positional_args and not layer.variables


def is_computation(layer: Any, name: str) -> bool:
    """Whether this is a method that may read weights, and not one of Keras's own utilities."""
    if not isinstance(method := getattr(layer, name), types.MethodType):
        return False
    is_keras = name in _keras_methods() and not is_users(method)
    return name == "call" or (method.__self__ is layer and not is_keras)


@functools.cache
def _keras_methods() -> frozenset[str]:
    keras = sys.modules["keras"]
    return frozenset([*dir(keras.Model), *dir(keras.Sequential), *dir(keras.Function)])


def example_inputs(layer: Any) -> list[Any]:
    """Returns shapes and dtypes that fit a Functional model's inputs. Other models have none."""
    functional = getattr(layer, "_functional", layer)  # A Sequential model holds one.
    if (inputs := getattr(functional, "_inputs_struct", None)) is None:
        return []

    def abstract(open_size: int, x: Any) -> jax.ShapeDtypeStruct:
        shape = [size or (open_size if axis else 1) for axis, size in enumerate(x.shape)]
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype))

    tree = sys.modules["keras"].tree
    if any(x.dtype == "string" for x in tree.flatten(inputs)):
        return []
    return [tree.map_structure(functools.partial(abstract, n), inputs) for n in _OPEN_SIZES]


def sublayers(layer: Any) -> dict[str, Any]:
    """Returns the layer and all within it, by class and position. Keras's names vary by run."""
    inputs = sys.modules["keras"].layers.InputLayer
    found = (each for each in layer._flatten_layers() if not isinstance(each, inputs))
    return {f"{type(each).__name__}[{index}]": each for index, each in enumerate(found)}


def attributes(layer: Any) -> dict[str, Any]:
    """Returns the attributes that may affect a layer's outputs."""
    own = {name: x for name, x in vars(layer).items() if name not in _BOOKKEEPING}
    return own | {"dtype_policy": layer.dtype_policy.name}


def finalize(model: Any, value_of: Callable[[Any], Any]) -> None:
    """Recomputes the state that layers derive from their variables, as `load_weights` does."""
    for layer in model._flatten_layers():
        derives = hasattr(layer, "finalize_state") or is_users(layer.load_own_variables)
        if derives and layer.variables:
            with sys.modules["keras"].StatelessScope([(v, value_of(v)) for v in layer.variables]):
                store: dict[str, Any] = {}
                layer.save_own_variables(store)
                layer.load_own_variables(store)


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
        if not (isinstance(x, _CONTAINERS) or (is_keras_object(x) and hasattr(x, "__dict__"))):
            return x
        # It is filled later, or a deep network would overflow the stack.
        base: Any = next((kind for kind in _CONTAINERS if isinstance(x, kind)), object)
        copies[id(x)] = base.__new__(type(x))
        unfilled.append((x, base))
        return copies[id(x)]

    result = copy(layer)
    while unfilled:
        x, base = unfilled.pop()
        own, fields = copies[id(x)], dict(getattr(x, "__dict__", {}))
        if is_layer(x):
            fields = {name: a for name, a in fields.items() if not _is_wrapper(name, a)}
            jitted = (name for name in fields if _is_jitted_step(x, name))
            fields |= dict.fromkeys([*jitted, *fields.keys() & _TRAINING_STATE])
            if values and "compiled" in fields:  # Without values it is evaluated, never trained.
                fields["compiled"] = False
        getattr(own, "__dict__", {}).update({name: copy(a) for name, a in fields.items()})
        if base is collections.defaultdict:
            own.default_factory = x.default_factory
        if isinstance(x, dict):
            for key, value in x.items():
                base.__setitem__(own, copy(key), copy(value))
        elif base is not object:
            base.__init__(own, map(copy, x))

    for variable in layer.variables:
        own = copies[id(variable)]
        own._value, own._initializer = values and values[id(variable)], _placeholder
    for own in filter(is_layer, copies.values()):
        if nodes := vars(own).get("_nodes"):  # Their names hold the ids of their operations.
            parts = (name.partition("_") for name in nodes)
            vars(own)["_nodes"] = {f"{id(copies[int(old)])}_{rest}" for old, _, rest in parts}
    return result


def _is_wrapper(name: str, value: Any) -> bool:
    """Keras wraps `build`, and before 3.16 `quantize`, in closures that hold the original."""
    return name in ("build", "quantize") and hasattr(value, "__wrapped__")


def _is_jitted_step(layer: Any, name: str) -> bool:
    return name.endswith("_function") and hasattr(type(layer), f"make_{name}")


def _placeholder(shape: Sequence[int], dtype: Any) -> jax.Array:
    """Gives a variable that has no value one for Keras to infer shapes with, and no other."""
    if sys.modules[_GLOBALS].get_global_attribute("symbolic_scope"):
        return jnp.zeros(shape, dtype)
    raise UsageError(
        "This layer's weights are packed. Call the quantized model, or use bitfold.dequantize."
    )
