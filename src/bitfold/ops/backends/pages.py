"""The layout of a paged KV cache, and the operands of attention over it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bitfold.errors import InputError
from bitfold.ops.backends import cache_codes

PAGE = 32  # Tokens in a page.
HEAD_AXIS = 1  # The axis of key heads, in each leaf of `Pages`.
CACHE_DTYPES = "float32", "float16", "bfloat16", "int8", "int4"
_CODE_DTYPES = {"int8": "int8", "int4": "uint8"}  # A uint8 holds two codes, the first lowest.
_INT4_FEATURES = 8  # Kernels read so many at once.


class Pages(NamedTuple):
    """One layer's pool of pages. Slots that no token has written may hold anything.

    Only a pool of codes has the last three arrays, which cache_codes.py explains.
    """

    data: Any  # [pages, kv_heads, 2, PAGE, H]: a head's keys, and then its values.
    scale: Any = None  # float32 [pages, kv_heads, 2, PAGE], like the next.
    share: Any = None
    centre: Any = None  # The bits of bfloat16 [pages, kv_heads, 2, H]

    @property
    def dtype(self) -> str:
        return "int4" if self.data.dtype == jnp.uint8 else self.data.dtype.name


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
    halves, name = (count, kv_heads, 2), jnp.dtype(dtype).name
    if name not in _CODE_DTYPES:
        return Pages(jax.ShapeDtypeStruct((*halves, PAGE, head_size), dtype))
    if name == "int4" and head_size % _INT4_FEATURES:
        raise InputError(
            f"An int4 cache needs heads whose size is a multiple of {_INT4_FEATURES}, not "
            f"{head_size}. Use int8."
        )
    width = head_size // 2 if name == "int4" else head_size
    data = jax.ShapeDtypeStruct((*halves, PAGE, width), _CODE_DTYPES[name])
    factors = jax.ShapeDtypeStruct((*halves, PAGE), jnp.float32)
    return Pages(data, factors, factors, jax.ShapeDtypeStruct((*halves, head_size), jnp.uint16))


def read_page(pages: Pages, index: Any) -> tuple[jax.Array, jax.Array]:
    """Returns a page's keys and its values, each `[PAGE, kv_heads, H]`. Codes stay rotated.

    The axes of an array of indices come first.
    """
    x, scale, share, centre = jax.tree.map(lambda leaf: leaf[index], pages)
    if centre is not None:
        x = cache_codes.decode(x, scale, share, centre[..., None, :])
    return x[..., 0, :, :].swapaxes(-2, -3), x[..., 1, :, :].swapaxes(-2, -3)
