"""Calls the CPU's and CUDA's kernels of paged attention, which take the same operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bitfold.formats.layout import ceil_div
from bitfold.ops.backends import cpu, native
from bitfold.ops.backends.pages import PAGE, PagedOperands, PagedOptions, Pages, with_offset

# As in kernels/cuda/paged_step.h.
_TILE_ROWS, _MIN_SLICE, _MAX_SLICE, _RECORD_EXTRA, _FLOAT32_TERMS = 128, 64, 128, 4, 3

_MIN_SPLIT_KEYS, _MAX_SPLITS = 128, 64
_MAX_PARTIAL_ROWS = 2**14  # So many rows fill any card, with no further splits of the keys.


def on_cpu(
    instruction_set: str, options: PagedOptions, operands: PagedOperands
) -> tuple[jax.Array, Pages]:
    operands = operands._replace(
        query_norm=with_offset(operands.query_norm, options.offset),
        key_norm=with_offset(operands.key_norm, options.offset),
    )
    rounds = np.bool_(options.rounds)
    call = functools.partial(cpu.call, "paged_attention", instruction_set, rounds=rounds)
    return _call(call, options, operands)


def on_cuda(options: PagedOptions, operands: PagedOperands) -> tuple[jax.Array, Pages]:
    """A handler may not allocate, so XLA gives it scratch memory as further results."""
    tokens, heads, size = operands.q.shape
    padded = _MIN_SLICE if size <= _MIN_SLICE else ceil_div(size, _MAX_SLICE) * _MAX_SLICE
    slices = tokens, heads, padded // _MIN_SLICE
    terms = _FLOAT32_TERMS if operands.pages.data.dtype == np.float32 else 1
    keys = min(options.window, operands.placement.table.shape[1] * PAGE)
    splits = min(
        ceil_div(keys, _MIN_SPLIT_KEYS), _MAX_SPLITS, _MAX_PARTIAL_ROWS // (tokens * heads)
    )
    partials = (splits, *slices, _MIN_SLICE + _RECORD_EXTRA) if splits > 1 else (1,)
    scratch = [
        jax.ShapeDtypeStruct((tokens, heads, terms, padded), np.uint16),
        jax.ShapeDtypeStruct((tokens, 4), np.int32),
        jax.ShapeDtypeStruct(slices, np.int32),
        jax.ShapeDtypeStruct(partials, np.float32),
    ]
    offset = np.float32(options.offset)  # XLA would take a launch to add it to each weight.
    call = functools.partial(native.call, "bitfold_paged_attention_cuda", norm_offset=offset)
    return _call(call, options, operands, scratch)


def cuda_obstacle(backend: Any, options: PagedOptions, operands: PagedOperands) -> str | None:
    if operands.bias is not None:
        return "a bias of the scores has no CUDA kernel"
    if operands.q.shape[1] > _TILE_ROWS * operands.pages.data.shape[1]:
        return f"over {_TILE_ROWS} query heads for each key head have no CUDA kernel"
    return cpu.attention_obstacle(backend, options, operands)


def _call(
    call: Callable[..., list[jax.Array]],
    options: PagedOptions,
    operands: PagedOperands,
    scratch: Sequence[jax.ShapeDtypeStruct] = (),
) -> tuple[jax.Array, Pages]:
    pages, (table, sequences, prompt_lengths), positions, q, *optional = operands
    written, first = [] if operands.k is None else jax.tree.leaves(pages), 1 + len(scratch)
    results = call(
        [q.shape, *scratch, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written)],
        *jax.tree.leaves((q, table, pages, sequences, prompt_lengths, positions, optional)),
        in_place={2 + i: first + i for i in range(len(written))},
        scale=np.float32(options.scale),
        epsilon=np.float32(options.epsilon),
        window=np.int32(options.window),
        rotated_pairs=np.int32(0 if operands.cos is None else operands.cos.shape[1]),
        optional=np.array([x is not None for x in optional], np.int32),
    )
    return results[0], Pages(*results[first:]) if written else pages
