"""Layer norm and RMS norm, which a kernel runs alone or on the rows that it will multiply."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.formats.qarray import widen

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """A layer norm of each row of `x` `[rows, n]`, or without `centers` an RMS norm.

    Two fields matter only where a row's sum of squares overflows. Such a row becomes 0, unless
    `overflow_is_nan`. If the variance is taken `by_moments`, as `E[x**2] - E[x]**2`, it is the
    squares of `x` itself that count, and a mean whose square overflows too gives NaN.
    """

    epsilon: float = dataclasses.field(metadata=_STATIC)
    centers: bool = dataclasses.field(metadata=_STATIC)
    by_moments: bool = dataclasses.field(default=False, metadata=_STATIC)
    overflow_is_nan: bool = dataclasses.field(default=False, metadata=_STATIC)
    scale_offset: float = dataclasses.field(default=0.0, metadata=_STATIC)  # Added to any `scale`.
    scale: jax.Array | None = None  # [n], like the next.
    bias: jax.Array | None = None

    def replace(self, **changes: Any) -> "Norm":
        return dataclasses.replace(self, **changes)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, scale, bias = widen((x, self.scale, self.bias))
        mean = x.mean(1, keepdims=True) if self.centers else jnp.zeros_like(x[:, :1])
        power = jnp.square(x - mean).mean(1, keepdims=True)
        if self.by_moments:
            overflowed = jnp.where(jnp.square(mean) < jnp.inf, jnp.inf, jnp.nan)
            power = jnp.where(jnp.square(x).mean(1, keepdims=True) < jnp.inf, power, overflowed)
        factor = jax.lax.rsqrt(power + self.epsilon)
        if self.overflow_is_nan:
            factor = jnp.where(power < jnp.inf, factor, jnp.nan)
        y = (x - mean) * factor
        y = y if scale is None else y * (self.scale_offset + scale[None])
        return y if bias is None else y + bias[None]
