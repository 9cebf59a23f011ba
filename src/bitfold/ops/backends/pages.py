"""The layout of a paged KV cache, and the operands of attention over it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

PAGE = 32  # Tokens in a page.
HEAD_AXIS = 1  # The axis of key heads, in each leaf of `Pages`.
CACHE_DTYPES = "float32", "float16", "bfloat16", "int8"

Vectors = tuple[Any, Any]  # Floats or int8 codes `[..., kv_heads, H]`, and for codes their scales.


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
    offset: float = 0.0  # Is added to each weight, as Gemma adds 1.


class PagedOptions(NamedTuple):
    scale: float
    window: int  # Without one, more than any position.
    epsilon: float  # Of the norms, like the next.
    offset: float
    rounds: bool = False  # As in `AttentionOptions`.


class PagedOperands(NamedTuple):
    """As `paged_attention` takes them. All floats but those of the pages are float32."""

    pages: Pages
    placement: Placement
    positions: jax.Array
    q: jax.Array
    k: jax.Array | None
    v: jax.Array | None
    cos: jax.Array | None
    sin: jax.Array | None
    query_norm: jax.Array | None
    key_norm: jax.Array | None
    sinks: jax.Array | None
    bias: jax.Array | None


def with_offset(weight: Any, offset: float) -> Any:
    """Returns what a head's norm multiplies by, or None if there is no `weight`."""
    return offset + weight if offset and weight is not None else weight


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
