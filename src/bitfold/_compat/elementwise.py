"""The primitives that treat each element alone, by name, with NumPy functions that do the same."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_AS_IN_NUMPY = "abs", "add", "exp", "exp2", "log", "log1p", "real", "sign", "sqrt", "square", "tanh"
_PLAIN: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY},
    **dict.fromkeys(("convert_element_type", "copy", "name", "stop_gradient"), np.asarray),
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "div": lambda x, y: x / y if np.asarray(x).dtype.kind == "f" else np.trunc(x / y).astype(int),
    "eq": np.equal,
    "erf": math.erf,
    "erfc": math.erfc,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sub": np.subtract,
}


def in_numpy(name: str, params: dict[str, Any]) -> Callable[..., Any] | None:
    """Returns a function of NumPy scalars, or None if the primitive is not elementwise.

    The caller converts the result to the equation's type.
    """
    if name == "integer_pow":
        return lambda x: x ** params["y"]
    return _PLAIN.get(name)
