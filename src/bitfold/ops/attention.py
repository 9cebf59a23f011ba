"""Dot-product attention that reads only the keys each query may see."""

import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.ops import native
from bitfold.ops.batching import batch_all, merge_leading

_MAX_HEAD = 256  # `kMaxHead` in kernels/cpu/kernels.h.
_CACHE_DTYPES = (jnp.float32, jnp.float16, jnp.bfloat16, jnp.int8)


class _Operands(NamedTuple):
    q: jax.Array  # float32 [batch, queries, heads, size]
    k: jax.Array  # [batch, keys, key heads, size]
    v: jax.Array
    key_range: jax.Array  # int32 [batch, queries, 2]
    mask: jax.Array | None  # [batch or 1, heads or 1, queries or 1, keys]
    key_scale: jax.Array | None  # float32 [batch, keys, key heads]
    value_scale: jax.Array | None


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: jax.Array | None = None,
    causal: bool = False,
    *,
    scale: float | jax.Array | None = None,
    key_range: jax.Array | None = None,
    key_scale: jax.Array | None = None,
    value_scale: jax.Array | None = None,
) -> jax.Array:
    """Computes `softmax(scale * q @ k.T) @ v` for each head, in float32.

    Shapes follow `jax.nn.dot_product_attention`, but a query that may see no key gives 0. A key
    that no query may see can hold anything, NaN included. A NaN value that some queries see may
    reach the others too. The derivative builds the whole `[B, N, T, S]` matrix of scores.

    Args:
      q: `[B, T, N, H]`. The result has its shape and dtype. `B` may be left out everywhere.
      k, v: `[B, S, K, H]`, where `K` divides `N`: floats, or int8 with the scales below.
      mask: booleans that broadcast to `[B, N, T, S]`, true where a query may see a key.
      causal: query `t` sees keys 0 to `t` only.
      scale: a scalar, `H ** -0.5` by default.
      key_range: integers that broadcast to `[B, T, 2]`: a query sees keys `start <= s < stop`
        only. Unlike a mask it saves the work, so use it for a partly filled cache or a window.
      key_scale, value_scale: `[B, S, K]`; they multiply an int8 `k` and `v`.
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    shape, dtype = q.shape, q.dtype
    if q.ndim == k.ndim == 3:
        q, k, v, key_scale, value_scale = jax.tree.map(
            lambda x: x[None], (q, k, v, key_scale, value_scale)
        )
    _check(q, k, v, key_scale, value_scale)
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    if k.dtype != v.dtype or k.dtype not in _CACHE_DTYPES:
        k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    if key_scale is not None and value_scale is not None:
        key_scale, value_scale = key_scale.astype(jnp.float32), value_scale.astype(jnp.float32)

    bounds = jnp.asarray([0, keys] if key_range is None else key_range, jnp.int32)
    bounds = jnp.broadcast_to(bounds, (batch, queries, 2))
    if causal:
        bounds = bounds.at[..., 1].min(jnp.arange(1, queries + 1, dtype=jnp.int32)[None])
    if mask is not None:
        mask = _checked_mask(jnp.asarray(mask), (batch, heads, queries, keys))

    target = native.kernels()
    if target != "jax" and size > _MAX_HEAD:
        warnings.warn(f"Heads wider than {_MAX_HEAD} run slowly, in plain JAX.", stacklevel=2)
        target = "jax"
    scale = size**-0.5 if scale is None else scale
    if np.ndim(scale):
        raise ValueError(f"The scale must be a scalar, not of shape {np.shape(scale)}.")
    q = q.astype(jnp.float32)
    if isinstance(scale, jax.Array):  # It may be traced, and the kernels take a constant.
        q, scale = q * scale.astype(jnp.float32), 1.0
    operands = _Operands(q, k, v, bounds, mask, key_scale, value_scale)
    return _attend(target, float(scale), operands).reshape(shape).astype(dtype)


def _check(q: jax.Array, k: jax.Array, v: jax.Array, *scales: jax.Array | None) -> None:
    if (
        not q.ndim == k.ndim == 4
        or k.shape != v.shape
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or 0 in k.shape[2:]
        or q.shape[2] % k.shape[2]
    ):
        raise ValueError(
            "attention needs q [B, T, N, H], and k and v [B, S, K, H] with K dividing N, "
            f"not {q.shape}, {k.shape} and {v.shape}."
        )
    if not jnp.issubdtype(q.dtype, jnp.floating):
        raise TypeError(f"Queries must be floats, not {q.dtype}.")
    shapes = [None if scale is None else scale.shape for scale in scales]
    if k.dtype == v.dtype == jnp.int8:
        if shapes != [k.shape[:3]] * 2:
            raise ValueError(f"int8 k and v need key_scale and value_scale of {k.shape[:3]}.")
    elif shapes != [None] * 2 or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (k, v)):
        raise TypeError(
            f"k and v must be floats without scales, or int8 with them, not {k.dtype}, {v.dtype}."
        )


def _checked_mask(mask: jax.Array, full: tuple[int, ...]) -> jax.Array:
    if mask.dtype != bool:
        raise TypeError(f"A mask must be boolean, not {mask.dtype}.")
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if mask.ndim > 4 or any(n not in (1, whole) for n, whole in zip(shape, full, strict=True)):
        raise ValueError(f"A mask of shape {mask.shape} does not broadcast to {full}.")
    return jnp.broadcast_to(mask, (*shape[:3], full[3]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(target: str, scale: float, operands: _Operands) -> jax.Array:
    return _definition(scale, operands) if target == "jax" else _kernel(target, scale, operands)


@_differentiable.defjvp
def _differentiable_jvp(target: str, scale: float, primals: Any, tangents: Any) -> Any:
    return jax.jvp(functools.partial(_definition, scale), primals, tangents)


_attend = jax.jit(_differentiable, static_argnums=(0, 1))


def _definition(scale: float, operands: _Operands) -> jax.Array:
    q, k, v, key_range, mask, key_scale, value_scale = operands
    k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    if key_scale is not None and value_scale is not None:
        k, v = k * key_scale[..., None], v * value_scale[..., None]
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))

    position = jnp.arange(k.shape[1]).reshape(1, 1, 1, -1)
    seen = (key_range[:, None, :, :1] <= position) & (position < key_range[:, None, :, 1:])
    if mask is not None:
        seen &= mask
    used = seen.any(2).mT[..., None]  # A weight of 0 would not cancel a NaN.
    k, v = jnp.where(used, k, 0), jnp.where(used, v, 0)
    scores = scale * jnp.einsum("btnh,bsnh->bnts", q, k, precision="highest")
    weights = jax.nn.softmax(jnp.where(seen, scores, jnp.finfo(jnp.float32).min))
    return jnp.einsum("bnts,bsnh->btnh", jnp.where(seen, weights, 0), v, precision="highest")


def _kernel(target: str, scale: float, operands: _Operands) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def call(operands: _Operands) -> jax.Array:
        shapes, leaves = [operands.q.shape], jax.tree.leaves(operands)
        return native.call("attention", target, shapes, *leaves, scale=np.float32(scale))[0]

    @call.def_vmap
    def _(size: int, batched: Any, operands: _Operands) -> tuple[jax.Array, bool]:
        operands = batch_all(size, operands, batched[0])
        lead = operands.q.shape[:2]
        merged = jax.tree.map(
            lambda x: merge_leading(jnp.broadcast_to(x, lead + x.shape[2:])), operands
        )
        return call(merged).reshape(operands.q.shape), True

    return call(operands)
