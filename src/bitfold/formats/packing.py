"""Turns float arrays into QArrays."""

import dataclasses
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bitfold import meshes
from bitfold._compat.runtime import untuned_jit
from bitfold._compat.tracers import eagerly, is_traced
from bitfold.errors import InputError, UsageError
from bitfold.formats import shards, trellis
from bitfold.formats.arrays import Arrays, array_specs
from bitfold.formats.channels import ROTATED_BLOCK, signs, to_stored_basis
from bitfold.formats.format import Format, group_size, has_float_zeros
from bitfold.formats.layout import BLOCK, TILE, ceil_div, next_power_of_two, split_last, to_words
from bitfold.formats.levels import E4M3, LEVEL_SETS, reciprocal
from bitfold.formats.qarray import QArray, assemble, storage_order
from bitfold.formats.search import round_groups

# The search passes over its weights many times, so they should stay in cache. On an accelerator,
# they must also be enough to repay its launches.
_CPU_PIECE, _ACCELERATOR_PIECE = 2**18, 2**22
# Without this lock, threads would compile the same program concurrently, at 100 MB each.
_dispatching = threading.Lock()


def pack(
    array: Any,
    format: str | Format,
    axis: int | Sequence[int] = 0,
    *,
    activations: str | None = None,
) -> QArray:
    """Rounds a float array to `format`, in groups that run along `axis`.

    `axis` is the one that will be contracted: 0 for the `w` of `x @ w`, 1 for a table whose rows
    are looked up. Several axes count as one, flattened. Any size works. A sharded
    array gives a result that is sharded alike.

    Weights that are not finite, or too large for the format's scales, raise a ValueError. Under
    `jit`, a non-finite weight makes its group NaN, and one that is too large fails the call.
    """
    return pack_with(encode_columns, array, Format.parse(format, activations), axis)


def pack_with(
    encoder: Callable[..., Arrays], array: Any, format: Format, axis: int | Sequence[int]
) -> QArray:
    """As `pack`, with this in place of `encode_columns`."""
    if hasattr(array, "dequantize"):
        raise UsageError("This array is packed already. Pack the original, or its dequantize().")
    traced = is_traced(array)
    sharding = None if traced else meshes.sharding_of(array)
    array = array if traced else meshes.to_host(array)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise UsageError(f"Only float arrays can be packed, not {array.dtype}.")
    axes = tuple(sorted(normalize_axis_tuple(axis, array.ndim)))
    if not axes or not array.size:
        raise InputError(f"Nothing to pack in an array of shape {array.shape} along axes {axes}.")

    matrices = as_matrices(array, axes)
    stack, columns, depth = matrix_sizes(array.shape, axes)
    channel_scales = None if format.channels == "plain" else signs(format, depth)

    def encode(flat: Any) -> Arrays:
        return encoder(flat, channel_scales, np.ones(1, np.float32), format)

    is_trellis = LEVEL_SETS[format.grid].is_trellis
    if is_trellis and stack and columns % TILE:  # Each matrix starts a ring.
        matrices = (jnp if traced else np).pad(matrices, [(0, 0), (0, -columns % TILE), (0, 0)])
    if traced:
        matrices, shared = normalize(jax.lax.stop_gradient(matrices), channel_scales, format)
        matrices = _checked_at_run_time(matrices, format)
        arrays = encode(matrices.reshape(-1, depth))
    else:
        with eagerly():  # A constant is packed at once, even while tracing.
            matrices, shared = jax.device_get(normalize(matrices, channel_scales, format))
            by_runs = channel_scales is None and not is_trellis
            encode_all = _encode_by_runs if by_runs else encode_in_pieces
            arrays = encode_all(encode, matrices.reshape(-1, depth), format)
    by_matrix = *stack, matrices.shape[1], -1
    arrays = jax.tree.map(lambda x: x.reshape(by_matrix)[..., :columns, :], arrays) | shared
    arrays["gains"] = (
        None if channel_scales is None else np.broadcast_to(channel_scales, (*stack, depth))
    )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    packed = assemble(arrays, format, array.shape, axes, dtype)
    return shards.put(packed, sharding)


def packed_bytes(shape: Sequence[int], format: str | Format, axis: int | Sequence[int] = 0) -> int:
    """Returns the `nbytes` that `pack` would give an array of this shape."""
    format = Format.parse(format)
    stack, columns, depth = matrix_sizes(shape, normalize_axis_tuple(axis, len(shape)))
    pitch = ceil_div(columns, TILE) * TILE
    return math.prod(stack) * sum(
        (pitch if spec.per_column else 1) * spec.length * np.dtype(spec.dtype).itemsize
        for spec in array_specs(format, depth).values()
    )


def as_matrices(array: Any, axes: tuple[int, ...]) -> Any:
    """Returns the `[matrices, columns, depth]` of an array that is to be packed along `axes`."""
    _, columns, depth = matrix_sizes(array.shape, axes)
    return array.transpose(storage_order(array.ndim, axes)[1]).reshape(-1, columns, depth)


def matrix_sizes(shape: Sequence[int], axes: tuple[int, ...]) -> tuple[tuple[int, ...], int, int]:
    """Returns the stack, columns and depth of an array packed along `axes`."""
    rank, order = storage_order(len(shape), axes)
    columns = math.prod(shape[axis] for axis in order[rank : -len(axes)])
    return tuple(shape[:rank]), columns, math.prod(shape[axis] for axis in axes)


def normalize(matrices: Any, channel_scales: Any, format: Format) -> tuple[Any, Arrays]:
    """Divides `[..., columns, depth]` by its matrix scales, if the format has any.

    Returns the matrices to round, and the per-matrix arrays to store with them.
    """
    if not LEVEL_SETS[format.grid].has_matrix_scale:
        return matrices, {}
    return _normalize(matrices, channel_scales, format)


@jax.jit(static_argnums=2)
def _normalize(
    matrices: jax.Array, channel_scales: jax.Array | None, format: Format
) -> tuple[jax.Array, Arrays]:
    matrices = matrices.astype(jnp.float32)
    sizes = jnp.abs(to_stored_basis(matrices, channel_scales, format))
    largest = sizes.max((-2, -1), keepdims=True, where=jnp.isfinite(sizes), initial=0)
    # As NVIDIA defines it: the largest weight is the largest level times the largest scale.
    max_value = LEVEL_SETS[format.grid].levels.max() * np.float32(jnp.finfo(E4M3).max)
    scale = jnp.maximum(largest / max_value, np.finfo(np.float32).tiny)
    return matrices / scale, {"matrix_scale": scale}


def round_columns(columns: jax.Array, importance: jax.Array, format: Format) -> Arrays:
    """Rounds `[count, depth]` to uint8 codes of that shape, and `[count, groups]` scales and zeros.

    `importance` has one entry, or one for each input channel.
    """
    if LEVEL_SETS[format.grid].is_trellis:
        return _round_to_trellis(columns, importance, format)
    count, depth = columns.shape
    arrays = round_groups(*_as_groups(columns, importance, format), format)
    arrays = jax.tree.map(lambda x: x.T.reshape(count, -1), arrays)
    return arrays | {"codes": arrays["codes"][:, :depth]}


def _as_groups(
    columns: jax.Array, importance: jax.Array, format: Format
) -> tuple[jax.Array, jax.Array]:
    """Rearranges weights and importance as `[group size, groups]`, for `round_groups`."""
    size = group_size(format, columns.shape[1])
    if len(importance) > 1:
        importance = jnp.tile(split_last(importance, size).T, (1, len(columns)))
    return split_last(columns, size).reshape(-1, size).T, jnp.atleast_2d(importance)


def _trellis_scales(
    columns: jax.Array, importance: jax.Array, grain: Any, format: Format
) -> jax.Array:
    scales = trellis.search_scales(*_as_groups(columns, importance, format), grain)
    return LEVEL_SETS[format.grid].encode_scales(scales.reshape(len(columns), -1))


def _round_to_trellis(columns: jax.Array, importance: jax.Array, format: Format) -> Arrays:
    level_set, depth = LEVEL_SETS[format.grid], columns.shape[1]
    size = group_size(format, depth)
    scales = _trellis_scales(columns, importance, trellis.grain_of(level_set), format)
    scales = level_set.decode_scales(scales)
    steps = jnp.repeat(scales, size, axis=1)[:, :depth]
    x = columns * reciprocal(steps)
    codes, levels = trellis.best_path(x, jnp.square(steps), level_set)
    # As in `round_groups`, refit the scale so that the error is orthogonal to the weights.
    own, shared = (split_last(importance[None] * x * y, size).sum(-1) for y in (x, levels))
    scales *= jnp.where(shared > own / 2, own / shared, 1)
    scales = jnp.where(jnp.isfinite(split_last(columns, size)).all(-1), scales, jnp.nan)
    scales = level_set.encode_scales(scales)
    return {"codes": codes.astype(jnp.uint8), "scales": scales, "zeros": None}


def choose_scales(
    columns: jax.Array, channel_scales: jax.Array | None, importance: jax.Array, format: Format
) -> Arrays:
    """As `encode_columns`, for a caller that chooses the codes itself."""
    if not (level_set := LEVEL_SETS[format.grid]).is_trellis:
        return _choose_scales(columns, channel_scales, importance, None, format)
    any_width = dataclasses.replace(format, grid="trellis4")
    return _choose_scales(
        columns, channel_scales, importance, trellis.grain_of(level_set), any_width
    )


@untuned_jit(static_argnums=4)
def _choose_scales(
    columns: jax.Array, channel_scales: Any, importance: jax.Array, grain: Any, format: Format
) -> Arrays:
    if grain is None:
        return encode_columns(columns, channel_scales, importance, format) | {"codes": None}
    stored = to_stored_basis(columns.astype(jnp.float32), channel_scales, format)
    return {"scales": _trellis_scales(stored, importance, grain, format), "zeros": None}


@jax.jit(static_argnums=3)
def encode_columns(
    columns: jax.Array, channel_scales: jax.Array | None, importance: jax.Array, format: Format
) -> Arrays:
    """Returns the arrays of `[count, depth]`, with each weight rounded to nearest."""
    stored = to_stored_basis(columns.astype(jnp.float32), channel_scales, format)
    arrays = round_columns(stored, importance, format)
    return arrays | {"codes": to_words(arrays["codes"], format.bits)}


def encode_in_pieces(
    encode: Callable[[np.ndarray], Arrays], columns: np.ndarray, format: Format
) -> Arrays:
    """Encodes a few columns at a time, so that each depth compiles only one program."""
    count, depth = columns.shape
    step = max(1, _piece_size() // depth)
    step += -step % TILE if LEVEL_SETS[format.grid].is_trellis else 0
    # NumPy widens half precision slowly, and it is half as much to send to an accelerator.
    dtype = columns.dtype if _has_accelerator() and columns.itemsize == 2 else np.float32
    pieces = []
    for start in range(0, count, step):
        piece = columns[start : start + step]
        check_range(piece, format)
        padded = np.zeros((step, depth), dtype)
        padded[: len(piece)] = piece
        with _dispatching:
            encoded = encode(padded)
        pieces.append(jax.device_get(encoded))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *pieces)


def _has_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def _piece_size() -> int:
    return _ACCELERATOR_PIECE if _has_accelerator() else _CPU_PIECE


def _encode_by_runs(
    encode: Callable[[np.ndarray], Arrays], columns: np.ndarray, format: Format
) -> Arrays:
    """As `encode_in_pieces`, but cuts columns into whole groups, so depths share one program."""
    count, depth = columns.shape
    run = math.lcm(format.group or 1, BLOCK)
    if format.group is None or depth < format.group:
        # Zero-padding a single group is exact if 0 is a level, and cheap if all fits in one piece.
        run = min(format.group or sys.maxsize, max(BLOCK, next_power_of_two(depth)))
        has_zero = 0 in LEVEL_SETS[format.grid].levels and not has_float_zeros(format)
        is_free = has_zero and count * run <= _piece_size()
        if not is_free or run % BLOCK:
            return encode_in_pieces(encode, columns, format)
    runs = np.pad(columns, [(0, 0), (0, -depth % run)]) if depth % run else columns
    arrays = encode_in_pieces(encode, runs.reshape(-1, run), format)
    lengths = {name: spec.length for name, spec in array_specs(format, depth).items()}
    return {n: x.reshape(count, -1)[:, : lengths[n]] for n, x in arrays.items() if x is not None}


def _checked_at_run_time(weights: jax.Array, format: Format) -> jax.Array:
    """Returns traced weights, once the host has checked that the finite ones would not saturate."""

    def check(largest: Any) -> np.ndarray:
        check_range(np.asarray(largest), format)
        return np.ones(np.shape(largest), bool)

    largest = jnp.abs(weights).max(where=jnp.isfinite(weights), initial=0)
    verdict = jax.ShapeDtypeStruct((), bool)
    fits = jax.pure_callback(check, verdict, largest, vmap_method="expand_dims")
    return jnp.where(fits, weights, jnp.nan)  # The use keeps XLA from dropping the check.


def largest_sizes(weights: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Returns `abs(weights).max(axis)`, in float32 or wider."""
    if weights.itemsize == 2:  # Their bits sort as their sizes do, and much faster. NaN is last.
        return (weights.view(np.uint16) & 0x7FFF).max(axis).view(weights.dtype).astype(np.float32)
    return np.abs(weights.astype(np.promote_types(weights.dtype, np.float32), copy=False)).max(axis)


def check_range(weights: np.ndarray, format: Format) -> None:
    """Raises a ValueError if the format cannot hold these weights."""
    largest = float(largest_sizes(weights))
    if not math.isfinite(largest):
        raise InputError("The weights are not finite: they hold NaN or infinity.")
    level_set = LEVEL_SETS[format.grid]
    largest_scale = (
        float(np.finfo(np.float16).max) if level_set.scale_type == np.float16 else 2.0**124
    )
    limit = largest_scale * float(np.nanmax(level_set.levels))
    if format.channels == "rotated":  # Rotation can gather a whole block into one weight.
        limit /= math.sqrt(ROTATED_BLOCK)
    if largest > limit:
        raise InputError(
            f"A weight of size {largest:.3g} is too large for {format}, which reaches "
            f"{limit:.3g}. Use more bits, or leave these weights in float."
        )
