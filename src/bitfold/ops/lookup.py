"""Embedding lookups, which unpack only the rows that they read."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.partitioning import may_split
from bitfold.errors import InputError, UsageError
from bitfold.formats.qarray import QArray, narrow
from bitfold.formats.tiers import Tiered, map_tiers
from bitfold.ops import sharded
from bitfold.ops.backends import cpu, native, reference
from bitfold.ops.backends.dispatch import Backend, Op, cpu_kernel, cuda_kernel, current
from bitfold.ops.batching import any_batched, batch_all, merge_leading
from bitfold.ops.spans import flat_columns


def _on_cuda(w: QArray, ids: jax.Array) -> jax.Array:
    shapes, operands = [(*ids.shape, w.depth)], jax.tree.leaves((ids, w))
    return native.call("bitfold_lookup_cuda", shapes, *operands, **native.describe([w]))[0]


def _obstacle(_: Backend, w: QArray, ids: jax.Array) -> str | None:
    return native.format_obstacle(w.format)


LOOKUP = Op(
    cpu_kernel(cpu.lookup, _obstacle), cuda_kernel(_on_cuda, _obstacle), reference=reference.lookup
)


def lookup(
    table: QArray | jax.Array,
    ids: jax.Array,
    padding_id: int | None = None,
    *,
    vocabulary_axis: int | None = None,
) -> jax.Array:
    """Returns the embeddings `[*ids.shape, features]` from a table `[vocabulary, features]`.

    A packed table has its groups along its features. Ids outside the vocabulary, negative ones
    included, give zeros. The entry `padding_id`, which may count from the end, gets no gradient.

    `vocabulary_axis=1` takes a table `[features, vocabulary]`, as those of `bitfold.models` are.
    Their packed tables are recognised without it, except in a function that `quantize` or
    `intercept` traces, where every table looks like a float one.
    """
    ids = checked_ids(ids)
    if vocabulary_axis is None:
        vocabulary_axis = int(isinstance(table, QArray) and table._is_embedding)
    check_table(table, vocabulary_axis)
    table = transposed(table) if vocabulary_axis else table
    padding_id = checked_padding(padding_id, table.shape[0])
    rows = functools.partial(_rows, padding_id)
    return meshes.automatically(rows, lookup_spec(table, ids), table, ids)


def lookup_spec(table: QArray | jax.Array, ids: jax.Array) -> PartitionSpec:
    features = meshes.axes_of(table)[1]
    return PartitionSpec(*meshes.without(meshes.axes_of(ids), [features]), features)


def transposed(matrix: Any) -> Any:
    """Transposes a float or packed matrix. For a packed one, only its metadata changes."""
    if not isinstance(matrix, QArray):
        return matrix.T
    if isinstance(matrix, Tiered):
        return map_tiers(transposed, matrix)
    dims, axes = matrix._dims[::-1], (1 - matrix.axes[0],)
    return dataclasses.replace(matrix, _dims=dims, _axes=axes, _is_embedding=False)


def _rows(padding_id: int | None, table: QArray | jax.Array, ids: jax.Array) -> jax.Array:
    valid = (ids >= 0) & (ids < table.shape[0])
    if isinstance(table, QArray):
        return narrow(take_columns(table, jnp.where(valid, ids.astype(jnp.int32), -1)), table.dtype)
    return hold_padding(jnp.where(valid[..., None], _float_rows(table, ids), 0), ids, padding_id)


@jax.jit  # XLA fuses the cast into the gather, so the table is not copied.
def _float_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take(wide_for_gather(table), ids, axis=0, mode="clip").astype(table.dtype)


def wide_for_gather(table: jax.Array) -> jax.Array:
    """Casts half precision to float32, because a gather sums its gradients in the table's dtype."""
    return table.astype(jnp.float32) if table.dtype in (jnp.bfloat16, jnp.float16) else table


def hold_padding(rows: jax.Array, ids: jax.Array, padding_id: int | None) -> jax.Array:
    if padding_id is None:
        return rows
    return jnp.where((ids == padding_id)[..., None], jax.lax.stop_gradient(rows), rows)


def check_table(table: QArray | jax.Array, vocabulary_axis: int) -> None:
    if vocabulary_axis not in (0, 1):
        raise InputError(f"vocabulary_axis must be 0 or 1, not {vocabulary_axis!r}.")
    if table.ndim != 2:
        raise InputError(f"A table has two axes, vocabulary and features, not {table.shape}.")
    if isinstance(table, QArray) and table.axes != (1 - vocabulary_axis,):
        raise InputError(
            f"The table must be packed along axis {1 - vocabulary_axis}, its features, not {table}."
        )


def checked_padding(padding_id: int | None, vocabulary: int) -> int | None:
    if padding_id is None:
        return None
    if not -vocabulary <= operator.index(padding_id) < vocabulary:
        raise InputError(
            f"padding_id is {padding_id}, and the table has {vocabulary} rows. Name one of them."
        )
    return int(padding_id) % vocabulary


def checked_ids(ids: Any) -> jax.Array:
    ids = as_ids(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise UsageError(f"ids must be integers, not {ids.dtype}. Cast them with astype(int).")
    return widened(ids)


def widened(ids: jax.Array) -> jax.Array:
    """Casts narrow ids to int32, so that comparing them with a table's size cannot overflow."""
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


def as_ids(ids: Any) -> jax.Array:
    """As `jnp.asarray`, but a 64-bit id is clipped, so that it cannot wrap to a valid row."""
    return jnp.asarray(narrowed(ids))


def narrowed(ids: Any) -> Any:
    """Clips NumPy's 64-bit ids to int32, and returns any others as they are."""
    is_wide = isinstance(ids, np.ndarray | np.generic) and ids.dtype in (np.int64, np.uint64)
    return np.clip(ids, -1, 2**31 - 1).astype(np.int32) if is_wide else ids


def take_columns(
    w: QArray, ids: jax.Array, whole: bool = False, along: int | None = None
) -> jax.Array:
    """Returns the columns at flat `ids` as float32 `[*ids.shape, depth]`, or 0 out of range.

    `whole` and `along` are the sharding hints of a `Span`, and need `ids` `[entries, columns]`.
    """
    if isinstance(w, Tiered):
        return _take_from_tiers(jax.lax.stop_gradient(w), jnp.asarray(ids, jnp.int32))
    w = jax.lax.stop_gradient(dataclasses.replace(w, input_grid=None))
    return _take(current(), w, jnp.asarray(ids, jnp.int32), whole, along)


def _take_from_tiers(w: Tiered, ids: jax.Array) -> jax.Array:
    columns = jnp.zeros((*ids.shape, w.depth), jnp.float32)
    for first, tier, mean in w.parts():
        is_own = (first <= ids) & (ids < first + tier.columns)
        own = take_columns(tier, jnp.where(is_own, ids - first, -1))
        columns = jnp.where(is_own[..., None], own + jnp.broadcast_to(mean, own.shape), columns)
    return columns


@jax.jit(static_argnums=(0, 3, 4))
def _take(backend: Backend, w: QArray, ids: jax.Array, whole: bool, along: int | None) -> jax.Array:
    run = functools.partial(LOOKUP, backend)
    if not LOOKUP.kernel(backend, w, ids) and not may_split():
        return run(w, ids)
    call = jax.custom_batching.custom_vmap(lambda w, ids: sharded.take(run, w, ids, whole, along))
    call.def_vmap(functools.partial(_batched, backend, whole))
    return call(w, ids)


def _batched(
    backend: Backend, whole: bool, size: int, batched: Any, w: QArray, ids: jax.Array
) -> Any:
    along = None
    if any_batched(batched[0]):  # The table's batch axis joins its stack.
        w, ids = batch_all(size, [w, ids], list(batched))
        stride = flat_columns(w) // size
        offsets = stride * jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0)
        ids = jnp.where((ids >= 0) & (ids < stride), ids + offsets, -1)
        along = 0 if not whole or ids.shape[1] == 1 else None
    columns = _take(backend, w, merge_leading(ids) if whole else ids, whole, along)
    return columns.reshape(*ids.shape, w.depth), True
