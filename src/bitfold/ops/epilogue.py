"""What a kernel does to its results before they leave the cache."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bitfold.formats.qarray import widen

# Functions of `x`, `a` and `b`, in the order of `Activation::Kind` in kernels/steps.h.
ACTIVATION_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "none": lambda x, a, b: x,
    "clamp": jnp.clip,
    "leaky_relu": lambda x, a, b: jax.nn.leaky_relu(x, a),
    "sigmoid": lambda x, a, b: jax.nn.sigmoid(x),
    "swish": lambda x, a, b: x * jax.nn.sigmoid(a * x),
    "hard_swish": lambda x, a, b: jax.nn.hard_swish(x),
    "gelu": lambda x, a, b: jax.nn.gelu(x, approximate=False),
    "tanh_gelu": lambda x, a, b: jax.nn.gelu(x, approximate=True),
}
MAX_EARLIER = 3  # `kMaxEarlier` there.


class Affine(NamedTuple):
    """`y * scale + bias`, with an entry of each for a column."""

    scale: jax.Array | None = None
    bias: jax.Array | None = None

    def __call__(self, y: jax.Array) -> jax.Array:
        y = y if self.scale is None else y * self.scale[None]
        return y if self.bias is None else y + self.bias[None]


class Activation(NamedTuple):
    kind: str = "none"
    a: float = 0.0
    b: float = 0.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Epilogue:
    """Turns `y` `[rows, columns]` into `activation(y * scale + bias + residual)`, in float32.

    The `earlier` maps come first, in order. Folded into one, they could overflow, or give 0 * inf.

    If `y` is a part of a wider product, a scale or bias that is as wide is read from `start` on.
    """

    scale: jax.Array | None = None  # [columns], like the next.
    bias: jax.Array | None = None
    residual: jax.Array | None = None  # [rows, columns]
    activation: Activation = dataclasses.field(default=Activation(), metadata={"static": True})
    earlier: tuple[Affine, ...] = ()
    start: int = dataclasses.field(default=0, metadata={"static": True})

    def narrowed(self, columns: int) -> "Epilogue":
        """Returns the same epilogue, with no scale or bias wider than `y`."""

        def own(array: jax.Array) -> jax.Array:
            return array[self.start : self.start + columns] if array.shape[-1] > columns else array

        return dataclasses.replace(jax.tree.map(own, self), start=0)

    def __call__(self, y: jax.Array) -> jax.Array:
        own, y = widen((self.narrowed(y.shape[1]), y))
        for affine in (*own.earlier, Affine(own.scale, own.bias)):
            y = affine(y)
        y = y if own.residual is None else y + own.residual
        kind, a, b = self.activation
        return ACTIVATION_FUNCTIONS[kind](y, a, b)
