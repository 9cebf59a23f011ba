"""The definitions that several modules share, in plain JAX. Kernels are tested against them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.channels import from_stored_basis
from bitfold.formats.layout import BLOCK, split_last
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray
from bitfold.ops.activations import as_half, round_activations, rounds_pixels
from bitfold.ops.chunking import map_rows
from bitfold.ops.epilogue import Epilogue
from bitfold.ops.masks import bernoulli
from bitfold.ops.norms import Norm
from bitfold.ops.scores import ScoreEdit
from bitfold.ops.spans import (
    Span,
    Spans,
    decode_columns,
    dot_columns,
    flat_columns,
    in_stored_basis,
    of_matrix,
)
from bitfold.ops.windows import Windows, padded, patch_rows

_LONG, _BLOCK = 512, 128  # Past `_LONG` queries, attention takes `_BLOCK` of them at a time.
LOWEST_SCORE = np.finfo(np.float32).min


class AttentionOptions(NamedTuple):
    scale: float = 1.0
    empty: float = 0.0  # The result of a query whose scores are all -infinity.
    pattern: str | None = None  # "full" or "causal", if the `key_range` is known to be just that.
    rounds: bool = False  # Whether a CPU kernel may round the operands of its products to 16 bits.


class AttentionOperands(NamedTuple):
    q: jax.Array  # [batch, queries, heads, size]. The result has this shape, in float32.
    k: jax.Array  # [batch, keys, key heads, size]
    v: jax.Array
    key_range: jax.Array  # int32 [batch, queries, 2]
    mask: jax.Array | None = None  # [batch or 1, heads or 1, queries or 1, keys]
    key_scale: jax.Array | None = None  # float32 [batch, keys, key heads]
    value_scale: jax.Array | None = None
    sinks: jax.Array | None = None  # float32 [batch, heads]
    edits: tuple[ScoreEdit, ...] = ()


class MatmulOptions(NamedTuple):
    """Those of a fused matmul. With `windows`, its rows are the `patch_rows` of an image."""

    mode: str  # How activations are rounded.
    windows: Windows = ()
    channels_first: bool = False
    is_gated: bool = False  # There are two spans, and the one result is the product of theirs.
    # Each further link of a chain multiplies the one result before it by one of the last spans.
    chained: tuple["MatmulOptions", ...] = ()


def matmul(mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """As `span_matmul`, or with `sizes` as `ragged_matmul`, with activations rounded by `mode`."""
    return [_product(mode, x, sizes, span).astype(span.dtype) for span in spans]


def _product(mode: str, x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    dot, format = functools.partial(dot_columns, sizes=sizes), span.weight.format
    x = as_half(x, sizes, span) if mode == "half" else in_stored_basis(x, sizes, span)
    ids = span.starts()[:, None] + jnp.arange(span.count, dtype=jnp.int32)[None]
    levels, scales = decode_columns(span.weight, ids)
    if mode in ("float", "half"):
        return dot(x, levels * scales)

    # Within a piece both scales are constant, so its sum is one of integers, less a zero point's.
    size, unit = math.gcd(format.group or BLOCK, BLOCK), LEVEL_SETS[format.grid].unit
    levels = levels if format.zero_point else jnp.round(levels / unit)
    operands = *round_activations(x, mode), levels, scales
    pieces = [jnp.moveaxis(split_last(operand, size), -2, 0) for operand in operands]

    def term(piece: list[jax.Array]) -> jax.Array:
        codes, steps, levels, scales = piece
        return dot(codes, levels) * dot(steps[..., :1], scales[..., :1])

    first, rest = [part[0] for part in pieces], [part[1:] for part in pieces]
    total, _ = jax.lax.scan(lambda total, piece: (total + term(piece), None), term(first), rest)
    return total * unit


def fused_matmul(
    options: MatmulOptions,
    x: jax.Array,
    norm: Norm | None,
    spans: Spans,
    *epilogues: Epilogue,
    multiply: Callable[..., list[jax.Array]] = matmul,
) -> list[jax.Array]:
    if options.chained:
        step = functools.partial(fused_matmul, multiply=multiply)
        return in_turn(step, options, x, norm, spans, *epilogues)
    x = norm(x) if norm else x.astype(jnp.float32)
    mode, windows, channels_first = options[:3]
    by_pixel = rounds_pixels(mode, windows, x.shape[-1], channels_first, spans[0].weight)
    if by_pixel and mode == "int8/row":  # A pixel's blocks are a patch's too, but its row is not.
        mode, x = "float", jnp.multiply(*round_activations(x, mode))
    rows = patch_rows(x, windows, channels_first)
    wide = tuple(span.replace(dtype=np.dtype(np.float32)) for span in spans)
    sums = multiply(mode, rows[None], None, wide)
    return finished([y[0] for y in sums], spans, epilogues, options.is_gated)


def in_turn(
    step: Callable[..., list[jax.Array]],
    options: MatmulOptions,
    x: jax.Array,
    norm: Norm | None,
    spans: Spans,
    *epilogues: Epilogue,
) -> list[jax.Array]:
    """Runs a chain as one fused matmul for each link."""
    own, windows = len(spans) - len(options.chained), options.windows
    (y,) = step(options._replace(chained=()), x, norm, spans[:own], *epilogues[:own])
    for link, span, epilogue in zip(options.chained, spans[own:], epilogues[own:], strict=True):
        x = y.reshape(-1, *(window.places for window in windows), y.shape[1])
        (y,), windows = step(link, x, None, (span,), epilogue), link.windows
    return [y]


def finished(
    sums: Sequence[jax.Array], spans: Spans, epilogues: Sequence[Epilogue], is_gated: bool
) -> list[jax.Array]:
    """Returns the results of a fused matmul, given its spans' products."""
    ys = [finish(y) for finish, y in zip(epilogues, sums, strict=True)]
    ys = [jnp.multiply(*ys)] if is_gated else ys
    return [y.astype(span.dtype) for y, span in zip(ys, spans, strict=False)]


def depthwise(
    windows: Windows, x: jax.Array, w: QArray | jax.Array | None, epilogue: Epilogue
) -> jax.Array:
    channels = x.shape[-1]
    x = padded(x.astype(jnp.float32), windows, -np.inf if w is None else 0)
    rows = patch_rows(x, [window._replace(padding=0) for window in windows])
    taps = rows.reshape(len(rows), -1, channels)
    if isinstance(w, QArray):
        w = lookup(w, jnp.arange(channels, dtype=jnp.int32)).T
    if w is None:  # XLA's own maximum may pass over a NaN.
        return epilogue(jnp.where(jnp.isnan(taps).any(1), jnp.nan, taps.max(1)))
    return epilogue((taps * w[None]).sum(1))


def lookup(w: QArray, ids: jax.Array) -> jax.Array:
    levels, scales = decode_columns(w, ids)
    channel_scales = None if w.gains is None else of_matrix(w.gains, ids // w.pitch)
    columns = from_stored_basis(levels * scales, channel_scales, w.format)
    return jnp.where(((ids >= 0) & (ids < flat_columns(w)))[..., None], columns, 0)


def attention(
    options: AttentionOptions,
    operands: AttentionOperands,
    rate: float = 0.0,
    keys: jax.Array | None = None,
) -> jax.Array:
    """With a dropout `rate`, each query draws from one of `keys`, unless an edit does the drop."""
    q, k, v, key_range, mask, key_scale, value_scale, sinks, edits = operands
    (batch, queries, heads, size), (_, length, key_heads, _) = q.shape, k.shape
    dot = functools.partial(jnp.einsum, precision=None if k.dtype == jnp.bfloat16 else "highest")
    k, v = k.astype(jnp.float32), v.astype(jnp.float32)
    if key_scale is not None and value_scale is not None:
        k, v = k * key_scale[..., None], v * value_scale[..., None]
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)

    def from_rows(x: jax.Array) -> jax.Array:
        return by_key_head(jnp.moveaxis(x, 0, 2), key_heads)

    given = {"mask": mask} | {f"edit {i}": edit.operand for i, edit in enumerate(edits)}
    masks = {name: jnp.moveaxis(each, 2, 0) for name, each in given.items() if each is not None}
    shared = {name: each for name, each in masks.items() if each.shape[0] != queries}

    def attend(rows: dict[str, jax.Array]) -> jax.Array:
        if "keys" in rows:
            draw = functools.partial(bernoulli, p=1 - rate, shape=(batch, heads, length))
            rows = {"keep": jax.vmap(draw)(rows.pop("keys")), **rows}
        own = jax.tree.map(from_rows, shared | rows)
        position = jnp.arange(length, dtype=jnp.int32).reshape(1, 1, 1, 1, -1)
        seen = (own["range"][..., :1] <= position) & (position < own["range"][..., 1:])
        seen &= own.get("mask", True)
        used = seen.any((2, 3))[..., None]  # A weight of 0 would not cancel a NaN.
        scores = dot("bkgth,bksh->bkgts", own["q"], jnp.where(used, k, 0))
        for i, edit in enumerate(edits):
            if edit.kind == "drop":
                own["keep"] = own[f"edit {i}"]
            else:
                scores = dataclasses.replace(edit, operand=own.get(f"edit {i}"))(scores)
        scores = jnp.where(seen, scores, -jnp.inf)
        best = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=LOWEST_SCORE)
        if sinks is not None:
            sink = by_key_head(sinks[..., None, None], key_heads)
            best = jnp.maximum(best, jax.lax.stop_gradient(sink))
        weights = jnp.exp(scores - best)
        kept = jnp.where(own["keep"], weights, 0) if "keep" in own else weights
        # Dividing last touches a head's few outputs, not its many weights.
        total = weights.sum(-1, keepdims=True)
        total = (total if sinks is None else total + jnp.exp(sink - best)) * (1 - rate)
        y = dot("bkgts,bksh->bkgth", kept, jnp.where(used, v, 0)) / jnp.where(total == 0, 1, total)
        y = jnp.where(total == 0, options.empty, y) if options.empty else y
        return jnp.moveaxis(y, 3, 0).reshape(rows["q"].shape[0], batch, heads, size)

    q = options.scale * q.astype(jnp.float32)
    rows = {"q": q.swapaxes(0, 1), "range": key_range.swapaxes(0, 1)[:, :, None]}
    rows |= {name: masks[name] for name in masks.keys() - shared.keys()}
    rows |= {} if keys is None else {"keys": keys}
    is_long = not jax.export.is_symbolic_dim(queries) and queries > _LONG
    return map_rows(attend, rows, _BLOCK if is_long else _LONG).swapaxes(0, 1)


def by_key_head(x: jax.Array, key_heads: int) -> jax.Array:
    """Turns `[B, N, T, n]` into `[B, K, N / K, T, n]`, keeping an axis of size 1."""
    split = (key_heads, x.shape[1] // key_heads) if x.shape[1] > 1 else (1, 1)
    return x.reshape(x.shape[0], *split, *x.shape[2:])
