"""Attention over a paged KV cache, with the norms of heads, RoPE and the write of the cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import partitioned
from bitfold.errors import InputError
from bitfold.ops.backends import cpu, cpu_paged, paged_reference, xla_paged
from bitfold.ops.backends.dispatch import ACCELERATORS, Backend, Op, cpu_kernel, current, xla
from bitfold.ops.backends.pages import (
    HEAD_AXIS,
    PAGE,
    HeadNorms,
    PagedOperands,
    PagedOptions,
    Pages,
    Placement,
    Vectors,
    page_shapes,
    read_page,
)

__all__ = [
    "HEAD_AXIS",
    "PAGE",
    "HeadNorms",
    "Pages",
    "Placement",
    "Vectors",
    "page_shapes",
    "paged_attention",
    "read_page",
]

PAGED_ATTENTION = Op(
    cpu_kernel(cpu_paged.paged_attention, cpu.attention_obstacle),
    xla(xla_paged.in_long_blocks, on=ACCELERATORS),
    xla(xla_paged.in_short_blocks),
    reference=paged_reference.paged_attention,
)
_NO_WINDOW = int(np.iinfo(np.int32).max)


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
) -> tuple[jax.Array, Pages]:
    """Writes one step's keys and values into their pages, and then attends over the pages.

    Returns float32 `[T, N, H]` and the pages, which are updated in place if they are donated. A
    sequence's tokens must be adjacent, with consecutive positions. Padding writes nothing and gives
    0. A page that does not exist is neither written nor seen. It has no derivative.

    Args:
      q: `[T, N, H]`.
      k, v: `[T, K, H]`, where `K` divides `N`; or both None, to only read the pages.
      positions: int32 `[T]`. A token sees the last `window` positions up to its own, or else all.
      sinks: `[N]`, as in `bitfold.attention`.
      rotation: RoPE's cosines and sines, each `[T, R]`. Feature `i < R` of a query or key pairs
        with feature `i + R`, and any features from `2 * R` on stay as they are.
      norms: They come before the rotation.
    """
    weights, epsilon = (norms[:2], norms.epsilon) if norms else ((None, None), 0.0)
    floats = q, k, v, *(rotation or (None, None)), *weights, sinks
    operands = PagedOperands(
        pages,
        *jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), (placement, positions)),
        *jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), floats),
    )
    _check(operands, window)
    options = PagedOptions(float(scale), min(window or _NO_WINDOW, _NO_WINDOW), float(epsilon))
    PAGED_ATTENTION.warn_if_slow("Attention", backend := current(), options, operands)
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
    q, data, table = operands.q, operands.pages.data, operands.placement.table
    if (q.ndim, data.ndim, table.ndim) == (3, 5, 2):
        (tokens, heads, size), (count, kv_heads) = q.shape, data.shape[:2]
        pairs = 0 if operands.cos is None else min(operands.cos.shape[-1], size // 2)
        expected = [
            *(x and x.shape for x in page_shapes(count, kv_heads, size, data.dtype)),
            *[table.shape, (tokens,), table.shape[:1], (tokens,), q.shape],
            *[None if operands.k is None else (tokens, kv_heads, size)] * 2,
            *[None if operands.cos is None else (tokens, pairs)] * 2,
            *(None if x is None else (size,) for x in (operands.query_norm, operands.key_norm)),
            None if operands.sinks is None else (heads,),
        ]
        found = [*operands.pages, *operands.placement, *operands[2:]]
        fits = [None if x is None else x.shape for x in found] == expected
        if fits and 0 not in (*q.shape, *data.shape, *table.shape) and heads % kv_heads == 0:
            return
    raise InputError(f"Paged attention's operands do not fit: {jax.tree.map(np.shape, operands)}.")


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

    def labels() -> Any:
        by_head = PartitionSpec(None, "head")
        split = {name: by_head for name in ("pages", "q", "k", "v")} | {
            "sinks": PartitionSpec("head")
        }
        specs = [
            jax.tree.map(lambda _, name=name: split.get(name, PartitionSpec()), x)
            for name, x in operands._asdict().items()
        ]
        return specs, (by_head, _written(operands, specs[0]))

    return partitioned(run, (operands,), labels)
