"""Runs a model without changing its state, and measures how far its outputs are from others."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import meshes
from bitfold.errors import InputError
from bitfold.transform import interception
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.trees import Skeleton, as_pytree, flatten
from bitfold.transform.reports import Report
from bitfold.transform.wrappers.quantized import Quantized, is_callable_packed, report, unwrapped

Outputs = list[np.ndarray | None]  # None for one that is no float array, or is a packed weight.


class Example:
    """Calls any model as `call(model, *args, **kwargs)`."""

    def __init__(self, call: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call, self._args, self._kwargs = as_pytree(call), tuple(args), kwargs

    def bind(self, model: Any) -> Callable[[], list[jax.Array | None]]:
        """Returns a function that makes one jitted call."""
        skeleton, summary, arrays = self._flatten(model)
        return lambda: jax.block_until_ready(_run(skeleton, summary, arrays))

    def bind_as_called(self, qmodel: Any) -> Callable[[], Any]:
        """Returns a function that calls a copy of a quantized model as its user does."""
        skeleton, summary, arrays = self._flatten(qmodel)
        call, (model, *args), kwargs = skeleton.build(arrays)
        if call is operator.call and is_callable_packed(qmodel):
            own = model if summary is None else Quantized(model, summary)
            return lambda: jax.block_until_ready(own(*args, **kwargs))
        args = [model, *args]
        return lambda: jax.block_until_ready(interception.call(call, args, kwargs, summary))

    def outputs(self, model: Any) -> Outputs:
        return jax.tree.map(lambda y: meshes.to_host(y).astype(np.float64), self.bind(model)())

    def _flatten(self, model: Any) -> tuple[Skeleton, Report | None, list[Any]]:
        summary = report(model) if isinstance(model, Quantized) else None
        args = as_pytree(unwrapped(model)), *self._args
        skeleton, arrays, _ = flatten((self._call, args, self._kwargs))
        arrays = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]
        arrays = [jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in arrays]
        return skeleton, summary, arrays


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(skeleton: Skeleton, summary: Any, arrays: Sequence[Any]) -> list[jax.Array | None]:
    call, args, kwargs = skeleton.build(arrays)
    if any(isinstance(array, Packed) for array in arrays):
        result = interception.call(call, args, kwargs, summary)
    else:
        result = call(*args, **kwargs)
    return [
        y if not isinstance(y, Packed) and jnp.issubdtype(y.dtype, jnp.floating) else None
        for y in flatten(result).arrays
    ]


def paired(actual: Outputs, expected: Outputs) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns the outputs that are floats in both."""
    pairs = [
        (a, b) for a, b in zip(actual, expected, strict=False) if a is not None and b is not None
    ]
    if len(actual) != len(expected) or any(a.shape != b.shape for a, b in pairs):
        shapes = ([y.shape for y in each if y is not None] for each in (actual, expected))
        raise InputError("The models' outputs differ in shape: {} and {}.".format(*shapes))
    return [(a, b) for a, b in pairs if a.size]


def relative_error(actual: Outputs, expected: Outputs) -> float:
    """Returns the RMS of the differences over that of `expected`, where that is finite."""
    pairs = [(a[np.isfinite(b)], b[np.isfinite(b)]) for a, b in paired(actual, expected)]
    error = np.sqrt(sum(np.square(a - b).sum() for a, b in pairs))
    size = np.sqrt(sum(np.square(b).sum() for _, b in pairs))
    if error == 0:
        return 0.0
    return float(error / size) if size > 0 and np.isfinite(error) else np.inf
