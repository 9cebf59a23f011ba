"""Rounding, with a gradient that training can follow.

The rules are those of Clemens JS Schaefer's SNNQuantPrune, at the University of Notre Dame.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bitfold.errors import InputError, UsageError
from bitfold.transform.hooks.hooked import with_derivative


def _error(x: jax.Array) -> jax.Array:
    return x - jnp.round(x)


def _bell(x: jax.Array, mean: float, deviation: float) -> jax.Array:
    """A normal density of the distance from where rounding jumps."""
    z = (3 * _error(x + 0.5) - mean) / deviation
    return jnp.exp(-0.5 * z * z) / (deviation * math.sqrt(2 * math.pi))


# A gradient `g` becomes `g + scale * shape(x) * g`...
_LINEAR: dict[str, Callable[[jax.Array], jax.Array]] = {
    "psgd": lambda x: jnp.abs(_error(x)),
    "sine": lambda x: 0.5 * jnp.sin(math.pi * _error(x)),
}
# ...or `g + scale * shape(x) * abs(g)`, which has no forward mode.
_SIGNED: dict[str, Callable[[jax.Array], jax.Array]] = {
    "ewgs": _error,
    "tanh": lambda x: 0.5 * jnp.tanh(4 * _error(x)),
    "atanh": lambda x: 0.5 * jnp.arctanh(1.9 * _error(x)) / math.atanh(0.95),
    "fast_sigmoid": lambda x: 1 / jnp.square(1 + 2 * jnp.abs(_error(x + 0.5))),
    "gaussian": lambda x: _bell(x, 0, 0.5),
    "multi_gaussian": lambda x: (
        1.15 * _bell(x, 0, 0.5) - 0.15 * _bell(x, 0.5, 3) - 0.15 * _bell(x, -0.5, 3)
    ),
}
_NOISE: dict[str, Callable[[jax.Array, tuple[int, ...]], jax.Array]] = {
    "normal_noise": jax.random.normal,
    "uniform_noise": lambda key, shape: jax.random.uniform(key, shape) - 0.5,
}
RULES = ("ste", *_LINEAR, *_SIGNED, *_NOISE, "off")


def round(
    x: ArrayLike,
    rule: str = "ewgs",
    scale: ArrayLike = 0.005,
    alpha: float = 1.0,
    *,
    key: jax.Array | None = None,
) -> jax.Array:
    """Rounds to the nearest integer, ties to even, and passes gradients back by `rule`.

    Args:
        rule: "ste" passes them unchanged. "ewgs" (Lee et al., 2021), "psgd" (Kim et al., 2020),
            "sine", "tanh", "atanh", "fast_sigmoid", "gaussian" and "multi_gaussian" scale each by
            where `x` lies between two integers, and "normal_noise" and "uniform_noise" at random.
            "off" does not round.
        scale: How far a rule departs from "ste". It gets no gradient.
        alpha: Blends "tanh" or "atanh", at 1, with "ewgs", at 0.
        key: For the noise rules.
    """
    check_rule(rule)
    x = as_floats(x)
    if rule == "off":
        return x
    if rule in _NOISE and key is None:
        raise InputError(f"The {rule} rule draws random numbers. Pass key=jax.random.key(...).")
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    fixed = jax.lax.stop_gradient(wide)
    whole = jnp.round(fixed)
    whole = jnp.where(whole == 0, 0, whole)  # No code decodes to -0.
    if rule == "ste" or (isinstance(scale, int | float) and scale == 0):
        return with_derivative(whole, wide).astype(x.dtype)
    if key is not None and rule in _NOISE:
        shape = _NOISE[rule](key, x.shape)
    else:
        shape = (_LINEAR | _SIGNED)[rule](fixed)
    if rule in ("tanh", "atanh"):
        shape = alpha * shape + (1 - alpha) * _error(fixed)
    slope = jax.lax.stop_gradient(scale * shape).astype(wide.dtype)
    surrogate = _add_by_size(wide, slope) if rule in _SIGNED else wide * (1 + slope)
    return with_derivative(whole, surrogate).astype(x.dtype)


def check_rule(rule: str) -> None:
    if rule not in RULES:
        raise InputError(f"Unknown rounding rule {rule!r}. Use one of {', '.join(RULES)}.")


def as_floats(x: ArrayLike) -> jax.Array:
    array = jnp.asarray(x)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise UsageError(f"Only floats can be quantized, not {array.dtype}. Cast them first.")
    return array


@jax.custom_vjp
def _add_by_size(x: jax.Array, slope: jax.Array) -> jax.Array:
    return x


def _backward(slope: jax.Array, gradient: jax.Array) -> tuple[Any, None]:
    return gradient + slope * jnp.abs(gradient), None


_add_by_size.defvjp(lambda x, slope: (x, slope), _backward)
