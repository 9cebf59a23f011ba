"""The layout of a paged KV cache, and the operands of attention over it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

PAGE = 32  # Tokens in a page.
HEAD_AXIS = 1  # The axis of key heads, in each leaf of `Pages`.

Vectors = tuple[Any, Any]  # Floats or int8 codes `[..., kv_heads, H]`, and for codes their scales.
Rotation = tuple[jax.Array, jax.Array]  # Cosines and sines, each float32 `[T, R]`.


class Pages(NamedTuple):
    """One layer's pool of pages. Slots that no token has written may hold anything."""

    data: Any  # [pages, kv_heads, 2, PAGE, H]: a head's keys, and then its values.
    scale: Any = None  # For int8, float32 [pages, kv_heads, 2, PAGE].


class Placement(NamedTuple):
    """Where the tokens of a step belong.

    Attributes:
      table: int32 `[S, P]`. Position `p` of sequence `s` lies in page `table[s, p // PAGE]`.
      sequences: int32 `[T]`: each token's row of the table, or -1 for padding.
      prompt_lengths: int32 `[S]`. A CPU sums in one order for a prompt's tokens, and in another
        for later ones, so that no result depends on which tokens share a step.
    """

    table: jax.Array
    sequences: jax.Array
    prompt_lengths: jax.Array


class HeadNorms(NamedTuple):
    """The weights `[H]` of an RMS norm of each head's query, and of one of its key."""

    queries: jax.Array
    keys: jax.Array | None
    epsilon: float


def page_shapes(count: int, kv_heads: int, head_size: int, dtype: DTypeLike) -> Pages:
    """Returns the shapes and types of a pool of `count` pages."""
    shape = (count, kv_heads, 2, PAGE)
    scale = jax.ShapeDtypeStruct(shape, jnp.float32) if jnp.dtype(dtype) == jnp.int8 else None
    return Pages(jax.ShapeDtypeStruct((*shape, head_size), dtype), scale)


def read_page(pages: Pages, index: Any) -> tuple[Vectors, Vectors]:
    """Returns a page's keys and its values, each `[PAGE, kv_heads, H]`, with any scales.

    The axes of an array of indices come first. The leaves may be NumPy's.
    """
    data, scale = pages.data[index], None if pages.scale is None else pages.scale[index]

    def half(i: int) -> Vectors:
        scales = None if scale is None else scale[..., i, :].swapaxes(-1, -2)
        return data[..., i, :, :].swapaxes(-2, -3), scales

    return half(0), half(1)


def write_tokens(
    pages: Pages, k: jax.Array, v: jax.Array, placement: Placement, positions: jax.Array
) -> Pages:
    """Stores `k` and `v` `[T, kv_heads, H]`. A token that has no valid page is left out."""
    page = placement.table.at[placement.sequences, positions // PAGE].get(
        mode="fill", fill_value=-1, wrap_negative_indices=False
    )

    def put(pool: jax.Array, new: jax.Array) -> jax.Array:
        slots = pool.at[page, :, :, positions % PAGE]
        return slots.set(new.astype(pool.dtype), mode="drop", wrap_negative_indices=False)

    x = jnp.stack([k, v], axis=2)
    if pages.scale is None:
        return Pages(put(pages.data, x))
    scale = jnp.max(jnp.abs(x), axis=-1) / 127
    codes = jnp.round(x / jnp.where(scale > 0, scale, 1)[..., None])
    return Pages(put(pages.data, codes), put(pages.scale, scale))
