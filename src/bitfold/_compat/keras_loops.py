"""Runs the loops of a Keras model, such as `evaluate`, around steps that are computed elsewhere.

By Keras's convention, which its libraries follow, a loop calls what `make_NAME_function` returns,
and that is the method `NAME_step` under a jit. All the rest is plain Python, and needs no weights.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

# Keras's own steps are pure functions of the variables. A library's read them from the model.
_STATELESS = ("predict_step", "test_step")


def is_loop(layer: Any, name: str) -> bool:
    step = "test" if name == "evaluate" else name.removesuffix("_on_batch")
    return f"{step}_step" in _steps(layer.__class__)


def driver(layer: Any, run: Callable[..., Any]) -> Any:
    """Returns the model without its variables. Its loops call `run`, in place of `step`.

    It shares the model's metrics, sampler and preprocessor.
    """
    model: Any = object.__new__(_without_variables(layer.__class__))
    own = vars(model)
    # Under the loop's own jit, the weights would be constants.
    own.update(vars(layer), _run_eagerly=True)
    for name in _steps(layer.__class__):
        adapt = _stateless if name in _STATELESS else functools.partial(_stateful, layer)
        own[name] = functools.partial(adapt, run, name)
    return model


def step(layer: Any, name: str, state: list[Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Runs one step, and returns its result and the new state of the metrics or the sampler."""
    if name in _STATELESS:
        groups = layer.trainable_variables, layer.non_trainable_variables
        weights = ([variable.value for variable in group] for group in groups)
        result, after = getattr(layer, name)((*weights, *state), *args, **kwargs)
        return result, list(after[2:])
    helpers = _helper_variables(layer)
    values = [*((v, v.value) for v in layer.variables), *zip(helpers, state, strict=True)]
    with sys.modules["keras"].StatelessScope(values):
        return getattr(layer, name)(*args, **kwargs), [variable.value for variable in helpers]


def _stateless(run: Callable[..., Any], name: str, state: Any, data: Any) -> Any:
    result, metrics = run(name, list(state[2:]), data)
    return result, ([], [], *metrics)


def _stateful(layer: Any, run: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    helpers = _helper_variables(layer)
    result, state = run(name, [variable.value for variable in helpers], *args, **kwargs)
    for variable, value in zip(helpers, state, strict=True):
        variable.assign(value)
    return result


def _helper_variables(layer: Any) -> list[Any]:
    """Returns the variables of objects that the model holds and Keras does not track: a sampler."""
    keras = sys.modules["keras"]
    tracked = keras.Layer, keras.Metric, keras.random.SeedGenerator
    helpers = (x for x in vars(layer).values() if not isinstance(x, tracked))
    return [variable for x in helpers for variable in getattr(x, "variables", ())]


@functools.cache
def _steps(kind: type) -> list[str]:
    names = (
        f"{found[1]}_step" for x in dir(kind) if (found := re.match(r"make_(\w+)_function$", x))
    )
    return [name for name in names if name != "train_step" and hasattr(kind, name)]


@functools.cache
def _without_variables(kind: type) -> type:
    return type(kind.__name__, (kind,), {"trainable_variables": [], "non_trainable_variables": []})
