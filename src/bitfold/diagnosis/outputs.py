"""Runs a model without changing its state, and measures how far its outputs are from others."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import meshes
from bitfold.transform import Quantized, interception, report
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.trees import Skeleton, as_pytree, flatten
from bitfold.transform.wrappers.quantized import unwrapped

Outputs = list[np.ndarray]  # The float ones.


class Example:
    """Calls any model as `call(model, *args, **kwargs)`."""

    def __init__(self, call: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._call, self._args, self._kwargs = as_pytree(call), tuple(args), kwargs

    def bind(self, model: Any) -> Callable[[], list[jax.Array]]:
        """Returns a function that makes one jitted call."""
        summary = report(model) if isinstance(model, Quantized) else None
        args = as_pytree(unwrapped(model)), *self._args
        skeleton, arrays, _ = flatten((self._call, args, self._kwargs))
        arrays = [jnp.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays]
        return lambda: jax.block_until_ready(_run(skeleton, summary, arrays))

    def outputs(self, model: Any) -> Outputs:
        return [meshes.to_host(y).astype(np.float64) for y in self.bind(model)()]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(skeleton: Skeleton, summary: Any, arrays: Sequence[Any]) -> list[jax.Array]:
    call, args, kwargs = skeleton.build(arrays)
    if any(isinstance(array, Packed) for array in arrays):
        result = interception.call(call, args, kwargs, summary)
    else:
        result = call(*args, **kwargs)
    results = (y for y in flatten(result).arrays if not isinstance(y, Packed))
    return [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]


def relative_error(actual: Outputs, expected: Outputs) -> float:
    """Returns the RMS of the differences over that of `expected`, where that is finite."""
    if [y.shape for y in actual] != [y.shape for y in expected]:
        shapes = ([y.shape for y in each] for each in (actual, expected))
        raise ValueError("The models' outputs differ in shape: {} and {}.".format(*shapes))
    pairs = [(a[np.isfinite(b)], b[np.isfinite(b)]) for a, b in zip(actual, expected, strict=True)]
    error = np.sqrt(sum(np.square(a - b).sum() for a, b in pairs))
    size = np.sqrt(sum(np.square(b).sum() for _, b in pairs))
    if error == 0:
        return 0.0
    return float(error / size) if size > 0 and np.isfinite(error) else np.inf
