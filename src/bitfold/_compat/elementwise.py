"""The primitives that treat each element alone, by name, with NumPy functions that do the same."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_PLAIN: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert_element_type": np.asarray,
    "copy": np.asarray,
    "div": lambda x, y: x / y if np.asarray(x).dtype.kind == "f" else np.trunc(x / y).astype(int),
    "eq": np.equal,
    "erf": lambda x: np.vectorize(math.erf, [x.dtype])(x),
    "erfc": lambda x: np.vectorize(math.erfc, [x.dtype])(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "name": np.asarray,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "real": np.real,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "tanh": np.tanh,
}


def in_numpy(name: str, params: dict[str, Any]) -> Callable[..., Any] | None:
    """Returns a function of NumPy arrays, or None if the primitive is not elementwise.

    The caller converts the result to the equation's type.
    """
    if name == "integer_pow":
        return lambda x: x ** params["y"]
    return _PLAIN.get(name)
