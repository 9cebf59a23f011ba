"""Finds the range that a quantizer should cover, from a sample."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bitfold.errors import InputError
from bitfold.qat.surrogates import as_floats

METHODS = ("max", "gaussian", "percentile", "mean")


def find_range(
    x: ArrayLike,
    method: str = "max",
    axes: int | Sequence[int] | None = None,
    *,
    bits: int = 8,
    percentile: float = 99.9,
) -> jax.Array:
    """Returns a positive float32 scalar, or with `axes` an array that has size 1 along them.

    "max" is the largest magnitude, "gaussian" `abs(mean) + 3 * std`, "percentile" that of the
    magnitudes, and "mean" twice their mean, as LSQ starts from. A sample of zeros gives `2**-bits`,
    and any other range of zero becomes 1. It has no gradient.
    """
    check_method(method, percentile)
    x = jax.lax.stop_gradient(as_floats(x)).astype(jnp.float32)
    if not x.size:
        raise InputError(f"Cannot calibrate on an empty array of shape {x.shape}. Give a sample.")
    size, keep = jnp.abs(x), axes is not None
    axis = tuple(axes) if isinstance(axes, Sequence) else axes
    if method == "gaussian":
        found = jnp.abs(x.mean(axis, keepdims=keep)) + 3 * x.std(axis, keepdims=keep)
    elif method == "percentile":
        found = jnp.percentile(size, percentile, axis, keepdims=keep)
    elif method == "max":
        found = size.max(axis, keepdims=keep)
    else:
        found = 2 * size.mean(axis, keepdims=keep)
    return jnp.where(size.max() == 0, 2.0**-bits, jnp.where(found == 0, 1, found))


def check_method(method: str | None, percentile: float) -> None:
    if method not in METHODS:
        raise InputError(f"Unknown calibration {method!r}. Use one of {', '.join(METHODS)}.")
    if not 0 <= percentile <= 100:
        raise InputError(f"A percentile is from 0 to 100, not {percentile!r}.")
