"""The float layers that families are built from. Matrices are `[inputs, outputs]`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.ops.attention import attention
from bitfold.ops.lookup import lookup

Params = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]


def _gelu(x: jax.Array) -> jax.Array:
    """`jax.nn.gelu` uses erfc for accuracy in the far tail, and takes three times as long."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": _gelu,
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def scope(params: Params, prefix: str) -> Params:
    """Returns the tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): w for name, w in params.items() if name.startswith(prefix)}


def with_biases(modules: Shapes) -> Shapes:
    """Returns the shapes of each module's weight, as given, and of its bias."""
    tensors: Shapes = {}
    for name, shape in modules.items():
        tensors |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return tensors


def embed(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns the columns `ids` of an embedding table `[features, entries]`.

    A table lies like any other matrix, so a tied one serves as the head with no transposed copy.
    """
    return lookup(table.astype(jnp.float32).T, ids)


def full_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, bias: Any, mask: Any, scale: float | None = None
) -> jax.Array:
    """Attention that is not causal. `bias` and `mask` may be None."""
    if bias is None:
        return attention(q, k, v, mask, scale=scale)
    # The replay finds this one too, and gives it to the kernel.
    return jax.nn.dot_product_attention(q, k, v, bias, mask, scale=scale)


def linear(params: Params, name: str, x: jax.Array) -> jax.Array:
    """Multiplies `x` by `<name>.weight`, and adds `<name>.bias` if `params` has one."""
    return _with_bias(params, name, x @ params[f"{name}.weight"].astype(jnp.float32))


def _with_bias(params: Params, name: str, y: jax.Array) -> jax.Array:
    bias = params.get(f"{name}.bias")
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def convolve(
    params: Params, name: str, x: jax.Array, strides: tuple[int, int], *, padded: bool
) -> jax.Array:
    """Convolves `[batch, height, width, inputs]`, if `padded` with half a kernel of zeros."""
    w, bias = params[f"{name}.weight"].astype(jnp.float32), params.get(f"{name}.bias")
    margins = [(padded * (taps // 2),) * 2 for taps in w.shape[:2]]
    layout = "NHWC", "HWIO", "NHWC"
    y = jax.lax.conv_general_dilated(x, w, strides, margins, dimension_numbers=layout)
    return y if bias is None else y + bias.reshape(1, 1, 1, -1)


def rms_norm(params: Params, name: str, x: jax.Array, epsilon: float) -> jax.Array:
    """Normalizes the last axis of `x` `[B, T, ...]`, and multiplies by `<name>.weight`."""
    weight = jnp.broadcast_to(params[f"{name}.weight"], x.shape)
    return unit_rms(x, epsilon) * weight


def unit_rms(x: jax.Array, epsilon: float) -> jax.Array:
    """As `rms_norm`, with no weight."""
    power = jnp.mean(x * x, axis=-1, keepdims=True)
    # Squares that overflow would give zeros, which later steps could not tell from a result.
    return x * jnp.where(power < jnp.inf, jax.lax.rsqrt(power + epsilon), jnp.nan)


def layer_norm(params: Params, name: str, x: jax.Array, epsilon: float) -> jax.Array:
    """As `rms_norm` of `x` less its mean, and adds `<name>.bias` if `params` has one."""
    centered = x - jnp.mean(x, axis=-1, keepdims=True)
    return _with_bias(params, name, rms_norm(params, name, centered, epsilon))


def positions_of(x: jax.Array) -> jax.Array:
    """Returns the positions `[B, T]` of whole sequences `[B, T, ...]`."""
    return jax.lax.broadcasted_iota(jnp.int32, x.shape[:2], 1)


def relative_bias(table: jax.Array, positions: jax.Array, keys: int, axis: int = 0) -> jax.Array:
    """Returns the bias `[heads, keys]` of the query at each of `positions`, stacked along `axis`.

    `table` is `[heads, 2 * reach + 1]`, for keys from `reach` or more behind to as many ahead.
    """
    reach = table.shape[1] // 2
    line = jnp.pad(table, [(0, 0), (keys, keys)], mode="edge")

    def of_query(position: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(line, keys + reach - position, keys, axis=1)

    return jax.vmap(of_query, out_axes=axis)(positions)
