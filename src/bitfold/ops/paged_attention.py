"""Attention over a paged KV cache, with the norms of heads, RoPE and the write of the cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import partitioned
from bitfold._compat.tracers import rounding
from bitfold.errors import InputError
from bitfold.ops.backends import cpu, native_paged, paged_reference, xla_paged
from bitfold.ops.backends.dispatch import (
    ACCELERATORS,
    Backend,
    Op,
    cpu_kernel,
    cuda_kernel,
    current,
    warn_slow,
    xla,
)
from bitfold.ops.backends.pages import (
    CACHE_DTYPES,
    PAGE,
    HeadNorms,
    PagedOperands,
    PagedOptions,
    Pages,
    Placement,
    page_shapes,
)

PAGED_ATTENTION = Op(
    cpu_kernel(native_paged.on_cpu, cpu.attention_obstacle),
    cuda_kernel(native_paged.on_cuda, native_paged.cuda_obstacle),
    xla(xla_paged.on_accelerator, on=ACCELERATORS),
    xla(xla_paged.on_cpu),
    reference=paged_reference.paged_attention,
)
_NO_WINDOW = int(np.iinfo(np.int32).max)
_MANY_PAGES = 256  # Copying fewer costs little beside the rest of a step.


def paged_attention(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    pages: Pages,
    placement: Placement,
    positions: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    sinks: jax.Array | None = None,
    rotation: tuple[jax.Array, jax.Array] | None = None,
    norms: HeadNorms | None = None,
    bias: jax.Array | None = None,
) -> tuple[jax.Array, Pages]:
    """Writes one step's keys and values into their pages, and then attends over the pages.

    Returns float32 `[T, N, H]` and the pages, which are updated in place if they are donated. A
    sequence's tokens must be adjacent, with consecutive positions or, if they only read, equal
    ones. Padding writes nothing and gives 0. A page that does not exist is neither written nor
    seen. A page of codes must be written from its first slot on. It has no derivative.

    Args:
      q: `[T, N, H]`.
      k, v: `[T, K, H]`, where `K` divides `N`; or both None, to only read the pages.
      positions: int32 `[T]`. A token sees the last `window` positions up to its own, or else all.
      sinks: `[N]`, as in `bitfold.attention`.
      rotation: RoPE's cosines and sines, each `[T, R]`. Feature `i < R` of a query or key pairs
        with feature `i + R`, and any features from `2 * R` on stay as they are.
      norms: They come before the rotation.
      bias: `[T, N, P * PAGE]`, by a key's position. It is added to the scaled scores.
    """
    *weights, epsilon, offset = norms or (None, None, 0.0, 0.0)
    floats = q, k, v, *(rotation or (None, None)), *weights, sinks, bias
    operands = PagedOperands(
        pages,
        *jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), (placement, positions)),
        *jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), floats),
    )
    _check(operands, window)
    window = min(window or _NO_WINDOW, _NO_WINDOW)
    rounds = rounding.value and pages.data.dtype != jnp.float32
    options = PagedOptions(float(scale), window, float(epsilon), float(offset), rounds)
    _warn_if_slow(backend := current(), options, operands)
    specs = jax.tree.map(
        lambda x: PartitionSpec(*meshes.axes_of(x)), (q, _written(operands, pages))
    )
    y, written = meshes.automatically(
        functools.partial(_on_shards, backend, options), specs, operands
    )
    return y, written or pages


def _check(operands: PagedOperands, window: int | None) -> None:
    if window is not None and window < 1:
        raise InputError(f"A window must hold at least 1 token, not {window}.")
    if (dtype := operands.pages.dtype) not in CACHE_DTYPES:
        raise InputError(f"Pages must be one of {', '.join(CACHE_DTYPES)}, not {dtype}.")
    if not _fits(operands):
        shapes = jax.tree.map(lambda x: list(x.shape), operands)
        raise InputError(f"The shapes of paged attention's operands do not fit: {shapes}.")


def _fits(operands: PagedOperands) -> bool:
    pages, placement, positions, q, k, v, cos, sin, *norms, sinks, bias = operands
    table, sequences, prompt_lengths = placement
    if any(x.ndim != rank or not x.size for x, rank in [(q, 3), (pages.data, 5), (table, 2)]):
        return False
    (tokens, heads, size), (count, kv_heads) = q.shape, pages.data.shape[:2]
    pairs = 0 if cos is None else min(cos.shape[-1], size // 2)

    def have(shape: tuple[int, ...], *arrays: Any) -> bool:
        return all(x is None or x.shape == shape for x in arrays)

    pool = page_shapes(count, kv_heads, size, pages.dtype)
    return (
        heads % kv_heads == 0
        and jax.tree.map(np.shape, pages) == jax.tree.map(np.shape, pool)
        and (k is None) == (v is None)
        and have((tokens, kv_heads, size), k, v)
        and have((tokens,), sequences, positions)
        and have((len(table),), prompt_lengths)
        and have((tokens, pairs), cos, sin)
        and have((size,), *norms)
        and have((heads,), sinks)
        and have((tokens, heads, table.shape[1] * PAGE), bias)
    )


def _warn_if_slow(backend: Backend, options: PagedOptions, operands: PagedOperands) -> None:
    PAGED_ATTENTION.warn_if_slow("Attention", backend, options, operands)
    data, has_no_kernels = operands.pages.data, backend.platform == "cpu" and not backend.library
    if has_no_kernels and data.dtype == jnp.bfloat16 and len(data) >= _MANY_PAGES:
        warn_slow("Attention", "on a CPU, XLA copies a bfloat16 cache to write it. Use float16")


def _written(operands: PagedOperands, pages: Any) -> Any:
    """Pages that are only read must not be a result, since XLA would copy them."""
    return None if operands.k is None else pages


@jax.jit(static_argnums=(0, 1))
def _on_shards(
    backend: Backend, options: PagedOptions, operands: PagedOperands
) -> tuple[jax.Array, Pages | None]:
    def run(operands: PagedOperands) -> tuple[jax.Array, Pages | None]:
        y, pages = PAGED_ATTENTION(backend, options, operands)
        return y, _written(operands, pages)

    # Queries may be split where the pool is not, and they are far cheaper to move.
    return partitioned(run, (operands,), lambda: _labels(operands), follows={"head": "pool"})


def _labels(operands: PagedOperands) -> Any:
    by_head, pool = PartitionSpec(None, "head"), PartitionSpec(None, "pool")
    split = {"pages": pool, "sinks": PartitionSpec("head")}
    split |= dict.fromkeys([*"qkv", "bias"], by_head)
    specs = [
        jax.tree.map(lambda _, name=name: split.get(name, PartitionSpec()), x)
        for name, x in operands._asdict().items()
    ]
    return specs, (by_head, _written(operands, specs[0]))
