"""Dot-product attention that reads only the keys each query may see."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import partitioned
from bitfold._compat.tracers import rounding
from bitfold.errors import InputError, UsageError
from bitfold.ops.backends import cpu, cudnn, reference, xla_attention
from bitfold.ops.backends.dispatch import ACCELERATORS, Backend, Op, cpu_kernel, current, xla
from bitfold.ops.backends.reference import AttentionOperands, AttentionOptions
from bitfold.ops.batching import over_sequences
from bitfold.ops.scores import ScoreEdit

ATTENTION = Op(
    cpu_kernel(cpu.attention, cpu.attention_obstacle),
    xla(cudnn.attention, cudnn.attention_obstacle, on=("cuda",)),
    xla(xla_attention.in_blocks, xla_attention.blocks_obstacle, on=ACCELERATORS),
    reference=reference.attention,
)
_KEY_DTYPES = "float32", "float16", "bfloat16", "int8"
_CAUSAL_PARTS, _MIN_PART = 3, 64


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
    sinks: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    keep: jax.Array | None = None,
) -> jax.Array:
    """Computes `softmax(scale * q @ k.T) @ v` for each head, with sums in float32.

    Shapes follow `jax.nn.dot_product_attention`, but a query that may see no key gives 0. A key
    that no query may see can hold anything, NaN included. A NaN value that some queries see may
    reach the others too. Neither pass holds the scores of a long sequence all at once.

    For bfloat16 queries, and inside a quantized model that rounds its activations, an x86 CPU may
    multiply in int16, which is about as exact as float16.

    Args:
      q: `[B, T, N, H]`. The result has its shape and dtype. `B` may be left out everywhere.
      k, v: `[B, S, K, H]`, where `K` divides `N`: floats, or int8 with the scales below.
      mask: booleans that broadcast to `[B, N, T, S]`, true where a query may see a key.
      causal: query `t` sees keys 0 to `t` only.
      scale: a scalar, `H ** -0.5` by default.
      key_range: integers that broadcast to `[B, T, 2]`: a query sees keys `start <= s < stop`
        only. Unlike a mask it saves the work, so use it for a partly filled cache or a window.
      key_scale, value_scale: `[B, S, K]`; they multiply an int8 `k` and `v`.
      sinks: `[N]`: for each head one more score in the softmax, as of a key whose value is 0.
      dropout_rate: This share of the weights is dropped after the softmax, and the rest grow to
        make up for it. They are drawn from `dropout_key`, or given by `keep`, which is shaped as a
        mask. With dropout, the forward pass runs in XLA as the backward pass does.
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    shape, dtype = q.shape, q.dtype
    if q.ndim == k.ndim == 3:
        q, k, v, key_scale, value_scale = jax.tree.map(
            lambda x: x[None], (q, k, v, key_scale, value_scale)
        )
    _check(q, k, v, key_scale, value_scale)
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    if k.dtype != v.dtype or k.dtype not in _KEY_DTYPES:
        k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    if key_scale is not None and value_scale is not None:
        key_scale, value_scale = key_scale.astype(jnp.float32), value_scale.astype(jnp.float32)

    bounds = jnp.asarray([0, keys] if key_range is None else key_range, jnp.int32)
    bounds = jnp.broadcast_to(bounds, (batch, queries, 2))
    if causal:
        limits = jnp.stack(
            [jnp.full(queries, keys, jnp.int32), jnp.arange(queries, dtype="i4") + 1], -1
        )
        bounds = jnp.minimum(bounds, limits[None])
    if mask is not None:
        mask = _checked_mask("mask", mask, (batch, heads, queries, keys))
    if sinks is not None:
        if np.shape(sinks) != (heads,):
            raise InputError(
                f"sinks needs a score for each of {heads} heads, not {np.shape(sinks)}."
            )
        sinks = jnp.broadcast_to(jnp.asarray(sinks, jnp.float32), (batch, heads))
    check_dropout_rate(dropout_rate)
    if keep is not None:
        keep = _checked_mask("keep", keep, (batch, heads, queries, keys))
    elif dropout_rate and dropout_key is None:
        raise InputError("dropout_rate needs a dropout_key, such as jax.random.key(0).")

    scale = size**-0.5 if scale is None else scale
    if np.ndim(scale):
        raise InputError(f"The scale must be a scalar, not of shape {np.shape(scale)}.")
    if isinstance(scale, jax.Array):  # An array may be traced, and the kernels take a constant.
        q, scale = q.astype(jnp.float32) * scale.astype(jnp.float32), 1.0
    pattern = None if key_range is not None else "causal" if causal else "full"
    rounds = rounding.value or dtype == jnp.bfloat16
    options = AttentionOptions(float(scale), pattern=pattern, rounds=rounds)
    drops = () if keep is None else (ScoreEdit("drop", operand=keep),)
    operands = AttentionOperands(q, k, v, bounds, mask, key_scale, value_scale, sinks, drops)
    spec = PartitionSpec(*meshes.axes_of(q))
    if dropout_rate or drops:
        run = functools.partial(_with_dropout, options, float(dropout_rate))
        y = meshes.automatically(run, spec, operands, None if drops else dropout_key)
    else:
        ATTENTION.warn_if_slow("Attention", backend := current(), options, operands)
        y = meshes.automatically(functools.partial(_attend, backend, options), spec, operands)
    return y.reshape(shape).astype(dtype)


def check_dropout_rate(rate: float) -> None:
    if not 0 <= rate < 1:
        raise InputError(f"dropout_rate is {rate}. Give at least 0 and less than 1.")


def _check(q: jax.Array, k: jax.Array, v: jax.Array, *scales: jax.Array | None) -> None:
    if (
        not q.ndim == k.ndim == 4
        or k.shape != v.shape
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or 0 in k.shape[2:]
        or q.shape[2] % k.shape[2]
    ):
        raise InputError(
            "attention needs q [B, T, N, H], and k and v [B, S, K, H] with K dividing N, "
            f"not {q.shape}, {k.shape} and {v.shape}."
        )
    if not jnp.issubdtype(q.dtype, jnp.floating):
        raise UsageError(f"Queries must be floats, not {q.dtype}.")
    shapes = [None if scale is None else scale.shape for scale in scales]
    if k.dtype == v.dtype == jnp.int8:
        if shapes != [k.shape[:3]] * 2:
            raise InputError(f"int8 k and v need key_scale and value_scale of {k.shape[:3]}.")
    elif shapes != [None] * 2 or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (k, v)):
        raise UsageError(
            f"k and v must be floats without scales, or int8 with them, not {k.dtype}, {v.dtype}."
        )


def _checked_mask(name: str, mask: jax.Array, full: tuple[int, ...]) -> jax.Array:
    if (mask := jnp.asarray(mask)).dtype != bool:
        raise UsageError(f"{name} must be boolean, true to attend, not {mask.dtype}.")
    shape = (1,) * (4 - mask.ndim) + mask.shape
    if mask.ndim > 4 or any(n not in (1, whole) for n, whole in zip(shape, full, strict=True)):
        raise InputError(f"{name} of shape {mask.shape} does not broadcast to {full}.")
    return jnp.broadcast_to(mask, (*shape[:3], full[3]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _differentiable(
    backend: Backend, options: AttentionOptions, operands: AttentionOperands
) -> jax.Array:
    if not ATTENTION.kernel(backend, options, operands):
        return ATTENTION(backend, options, operands)
    return over_sequences(functools.partial(on_shards, backend, options))(operands)


@_differentiable.defjvp
def _differentiable_jvp(
    backend: Backend, options: AttentionOptions, primals: Any, tangents: Any
) -> Any:
    y, tangent = jax.jvp(functools.partial(_to_differentiate, backend, options), primals, tangents)
    has_kernel = ATTENTION.kernel(backend, options, *primals)
    return _differentiable(backend, options, *primals) if has_kernel else y, tangent


def _to_differentiate(
    backend: Backend, options: AttentionOptions, operands: AttentionOperands
) -> jax.Array:
    """As the reference. On a CPU, a part of the queries leaves out the keys that follow it."""
    queries, is_plain = operands.q.shape[1], not jax.tree.leaves((operands[4:7], operands.edits))
    is_long = isinstance(queries, int) and queries >= _CAUSAL_PARTS * _MIN_PART
    if not (options.pattern == "causal" and backend.platform == "cpu" and is_plain and is_long):
        return reference.attention(options, operands)

    def part(start: int, stop: int) -> jax.Array:
        q, key_range = (x[:, start:stop] for x in (operands.q, operands.key_range))
        k, v = operands.k[:, :stop], operands.v[:, :stop]
        return reference.attention(options, operands._replace(q=q, k=k, v=v, key_range=key_range))

    ends = [queries * i // _CAUSAL_PARTS for i in range(_CAUSAL_PARTS + 1)]
    return jnp.concatenate([part(*each) for each in itertools.pairwise(ends)], axis=1)


_attend = jax.jit(_differentiable, static_argnums=(0, 1))


@jax.jit(static_argnums=(0, 1))
def _with_dropout(
    options: AttentionOptions, rate: float, operands: AttentionOperands, key: jax.Array | None
) -> jax.Array:
    # A key for each query, so that the mask does not depend on the blocks.
    keys = None if key is None else jax.random.split(key, operands.q.shape[1])
    return reference.attention(options, operands, rate, keys)


def on_shards(
    backend: Backend, options: AttentionOptions, operands: AttentionOperands
) -> jax.Array:
    """Runs `ATTENTION` where its operands lie, split by sequence, by head and by query."""
    run = functools.partial(ATTENTION, backend, options._replace(pattern=None))
    return partitioned(run, (operands,), lambda: _labels(operands))


def _labels(operands: AttentionOperands) -> tuple[AttentionOperands, PartitionSpec]:
    def by_score(x: jax.Array) -> PartitionSpec:
        pairs = zip(("batch", "head", "query"), x.shape, strict=False)
        return PartitionSpec(*(label if size > 1 else None for label, size in pairs))

    heads = "head" if operands.k.shape[2] > 1 else None
    queries, keys = PartitionSpec("batch", "query", "head"), PartitionSpec("batch", None, heads)
    mask, edits = jax.tree.map(by_score, (operands.mask, operands.edits))
    scales = None if operands.key_scale is None else keys
    sinks = None if operands.sinks is None else PartitionSpec("batch", "head")
    ranges = PartitionSpec("batch", "query")
    specs: Any = queries, keys, keys, ranges, mask, scales, scales, sinks, edits
    return AttentionOperands(*specs), queries
