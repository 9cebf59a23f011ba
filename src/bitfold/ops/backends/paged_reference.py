"""The definition of paged attention, in plain JAX."""

import jax
import jax.numpy as jnp

from bitfold.ops.backends import cache_codes, reference
from bitfold.ops.backends.pages import (
    PAGE,
    PagedOperands,
    PagedOptions,
    Pages,
    read_page,
    with_offset,
)
from bitfold.ops.backends.reference import AttentionOperands, AttentionOptions
from bitfold.ops.scores import ScoreEdit


def paged_attention(options: PagedOptions, operands: PagedOperands) -> tuple[jax.Array, Pages]:
    q, pages = prepare(options, operands)

    def attend(token: tuple[jax.Array, ...]) -> jax.Array:
        q, key_range, row, bias = jax.tree.map(lambda x: x[None], token)
        bias = None if bias is None else bias[None]
        plain = gather(pages, row, q[None], key_range[None], operands.sinks, bias)
        return reference.attention(AttentionOptions(options.scale), plain)[0, 0]

    rows = operands.placement.table[operands.placement.sequences]
    y = jax.lax.map(attend, (q, key_ranges(options, operands), rows, operands.bias))
    return finish(y, pages)


def finish(y: jax.Array, pages: Pages) -> tuple[jax.Array, Pages]:
    return y if pages.centre is None else cache_codes.unrotated(y), pages


def prepare(options: PagedOptions, operands: PagedOperands) -> tuple[jax.Array, Pages]:
    """Returns the queries, ready for their product with keys, and the pages with the new tokens."""

    def of_heads(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        if weight is not None:
            power = jnp.mean(x * x, axis=-1, keepdims=True)
            # Squares that overflow would give zeros, which look like a result.
            factor = jnp.where(power < jnp.inf, jax.lax.rsqrt(power + options.epsilon), jnp.nan)
            x = x * factor * with_offset(weight, options.offset)[None, None]
        if operands.cos is None or operands.sin is None:
            return x
        cos, sin = operands.cos[:, None], operands.sin[:, None]
        a, b, rest = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)

    q = of_heads(operands.q, operands.query_norm)
    q = q if operands.pages.centre is None else cache_codes.rotated(q)
    if operands.k is None or operands.v is None:
        return q, operands.pages
    return q, _write(operands, jnp.stack([of_heads(operands.k, operands.key_norm), operands.v], 2))


def _write(operands: PagedOperands, x: jax.Array) -> Pages:
    """Stores keys and values `[T, kv_heads, 2, H]`, but for tokens that have no valid page."""
    pages, (table, sequences, _), positions = operands[:3]
    page = table.at[sequences, positions // PAGE].get(
        mode="fill", fill_value=-1, wrap_negative_indices=False
    )

    def put(pool: jax.Array, new: jax.Array) -> jax.Array:
        slots = pool.at[page, :, :, positions % PAGE]
        return slots.set(new.astype(pool.dtype), mode="drop", wrap_negative_indices=False)

    if pages.centre is None:
        return Pages(put(pages.data, x))
    x, opened = cache_codes.rotated(x), jnp.where(positions % PAGE == 0, page, -1)
    centres = pages.centre.at[opened].set(
        cache_codes.as_centre(x), mode="drop", wrap_negative_indices=False
    )
    encoded = cache_codes.encode(x, centres.at[page].get(mode="clip"), pages.data.dtype)
    return Pages(*map(put, pages[:3], encoded), centres)  # type: ignore[call-arg]


def key_ranges(options: PagedOptions, operands: PagedOperands) -> jax.Array:
    """Returns `[T, 2]`: where the keys that each token sees start and stop. Padding has 0 and 0."""
    (table, sequences, _), positions = operands.placement, operands.positions
    is_placed = _is_below(sequences, len(table)) & _is_below(positions, table.shape[1] * PAGE)
    stop = jnp.where(is_placed, positions + 1, 0)
    return jnp.stack([jnp.maximum(stop - options.window, 0), stop], axis=-1)


def gather(
    pages: Pages,
    table: jax.Array,
    q: jax.Array,
    key_range: jax.Array,
    sinks: jax.Array | None,
    bias: jax.Array | None,
) -> AttentionOperands:
    """Returns the operands of plain attention over the pages that `table` `[batch, n]` lists.

    `bias` is `[batch, queries, heads, n * PAGE]`.
    """
    k, v = (jax.lax.collapse(x, 1, 3) for x in read_page(pages, table))
    exists = jnp.repeat(_is_below(table, len(pages.data)), PAGE, axis=1)[:, None, None]
    sinks = None if sinks is None else jnp.broadcast_to(sinks, (len(q), len(sinks)))
    edits = () if bias is None else (ScoreEdit("add", operand=bias.swapaxes(1, 2)),)
    return AttentionOperands(q, k, v, key_range, exists, sinks=sinks, edits=edits)


def _is_below(index: jax.Array, count: int) -> jax.Array:
    return (index >= 0) & (index < count)
