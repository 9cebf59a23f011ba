"""Reads rows of a table, unpacking those alone."""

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
from bitfold.formats import QArray
from bitfold.formats.channels import from_stored_basis
from bitfold.formats.qarray import narrow
from bitfold.ops import native, sharded
from bitfold.ops.batching import any_batched, batch_all, merge_leading
from bitfold.ops.spans import decode_columns, flat_columns, gains_of


def lookup(table: QArray | jax.Array, ids: jax.Array, padding_id: int | None = None) -> jax.Array:
    """Returns the rows `[*ids.shape, features]` of a table `[vocabulary, features]`.

    A packed table has its groups along axis 1. Ids outside the vocabulary, negative ones included,
    give rows of zeros. The row `padding_id`, which may count from the end, gets no gradient.
    """
    ids = checked_ids(ids)
    check_table(table, 0)
    padding_id = checked_padding(padding_id, table.shape[0])
    rows = functools.partial(_rows, padding_id)
    return meshes.automatically(rows, lookup_spec(table, ids), table, ids)


def lookup_spec(table: QArray | jax.Array, ids: jax.Array) -> PartitionSpec:
    features = meshes.axes_of(table)[1]
    return PartitionSpec(*meshes.without(meshes.axes_of(ids), [features]), features)


def transposed(matrix: Any) -> Any:
    """A packed matrix is stored alike either way."""
    if not isinstance(matrix, QArray):
        return matrix.T
    return dataclasses.replace(matrix, _dims=matrix._dims[::-1], _axes=(1 - matrix.axes[0],))


def _rows(padding_id: int | None, table: QArray | jax.Array, ids: jax.Array) -> jax.Array:
    valid = (ids >= 0) & (ids < table.shape[0])
    if isinstance(table, QArray):
        return narrow(take_columns(table, jnp.where(valid, ids.astype(jnp.int32), -1)), table.dtype)
    rows = jnp.where(valid[..., None], jnp.take(table, ids, axis=0, mode="clip"), 0)
    return hold_padding(rows, ids, padding_id)


def hold_padding(rows: jax.Array, ids: jax.Array, padding_id: int | None) -> jax.Array:
    if padding_id is None:
        return rows
    return jnp.where((ids == padding_id)[..., None], jax.lax.stop_gradient(rows), rows)


def check_table(table: QArray | jax.Array, vocabulary_axis: int) -> None:
    if vocabulary_axis not in (0, 1):
        raise ValueError(f"vocabulary_axis must be 0 or 1, not {vocabulary_axis!r}.")
    if table.ndim != 2:
        raise ValueError(f"A table has two axes, vocabulary and features, not {table.shape}.")
    if isinstance(table, QArray) and table.axes != (1 - vocabulary_axis,):
        raise ValueError(
            f"The table must be packed along axis {1 - vocabulary_axis}, its features, not {table}."
        )


def checked_padding(padding_id: int | None, vocabulary: int) -> int | None:
    if padding_id is None:
        return None
    if not -vocabulary <= operator.index(padding_id) < vocabulary:
        raise ValueError(
            f"padding_id is {padding_id}, and the table has {vocabulary} rows. Name one of them."
        )
    return int(padding_id) % vocabulary


def checked_ids(ids: Any) -> jax.Array:
    ids = as_ids(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"ids must be integers, not {ids.dtype}. Cast them with astype(int).")
    # Narrow ones cannot be compared with the size of the vocabulary.
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


def as_ids(ids: Any) -> jax.Array:
    """As `jnp.asarray`, which would keep the low 32 bits of a huge id: another row's."""
    if isinstance(ids, np.ndarray | np.generic) and ids.dtype in (np.int64, np.uint64):
        ids = np.clip(ids, -1, 2**31 - 1)
    return jnp.asarray(ids)


def take_columns(
    w: QArray, ids: jax.Array, whole: bool = False, along: int | None = None
) -> jax.Array:
    """Returns the columns at flat `ids` as float32 `[*ids.shape, depth]`, or 0 out of range.

    The last two are as for `sharded.take`.
    """
    target = native.cpu_kernels() if native.reads(w.format) else "jax"
    w = jax.lax.stop_gradient(dataclasses.replace(w, input_grid=None))
    return _take(target, w, jnp.asarray(ids, jnp.int32), whole, along)


@jax.jit(static_argnums=(0, 3, 4))
def _take(target: str, w: QArray, ids: jax.Array, whole: bool, along: int | None) -> jax.Array:
    if target == "jax" and not may_split():
        return _definition(w, ids)
    run = _definition if target == "jax" else functools.partial(_kernel, target)
    call = jax.custom_batching.custom_vmap(lambda w, ids: sharded.take(run, w, ids, whole, along))
    call.def_vmap(functools.partial(_batched, target, whole))
    return call(w, ids)


def _definition(w: QArray, ids: jax.Array) -> jax.Array:
    levels, scales = decode_columns(w, ids)
    columns = from_stored_basis(levels * scales, gains_of(w, ids), w.format)
    return jnp.where(((ids >= 0) & (ids < flat_columns(w)))[..., None], columns, 0)


def _kernel(target: str, w: QArray, ids: jax.Array) -> jax.Array:
    shapes, operands = [(*ids.shape, w.depth)], jax.tree.leaves((ids, w))
    return native.call("lookup", target, shapes, *operands, **native.describe([w]))[0]


def _batched(target: str, whole: bool, size: int, batched: Any, w: QArray, ids: jax.Array) -> Any:
    along = None
    if any_batched(batched[0]):  # The table's batch axis joins its stack.
        w, ids = batch_all(size, [w, ids], list(batched))
        stride = flat_columns(w) // size
        offsets = stride * jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0)
        ids = jnp.where((ids >= 0) & (ids < stride), ids + offsets, -1)
        along = 0 if not whole or ids.shape[1] == 1 else None
    columns = _take(target, w, merge_leading(ids) if whole else ids, whole, along)
    return columns.reshape(*ids.shape, w.depth), True
