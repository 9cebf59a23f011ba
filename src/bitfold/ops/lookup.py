"""Reads rows of a table, unpacking those alone."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats import QArray
from bitfold.formats.channels import from_stored_basis
from bitfold.formats.qarray import narrow
from bitfold.ops import native
from bitfold.ops.batching import any_batched, batch_all
from bitfold.ops.spans import decode_columns, flat_columns, gains_of


def lookup(table: QArray | jax.Array, ids: jax.Array, padding_id: int | None = None) -> jax.Array:
    """Returns the rows `[*ids.shape, features]` of a table `[vocabulary, features]`.

    A packed table has its groups along axis 1. Ids outside the vocabulary, negative ones
    included, and `padding_id` give rows of zeros.
    """
    ids = as_ids(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"Ids must be integers, not {ids.dtype}.")
    if table.ndim != 2:
        raise ValueError(f"A table is [vocabulary, features], not {table.shape}.")
    if ids.dtype.itemsize < 4:  # Too narrow to compare with the size of the vocabulary.
        ids = ids.astype(jnp.int32)
    valid = (ids >= 0) & (ids < table.shape[0])
    if padding_id is not None:
        valid &= ids != padding_id
    if not isinstance(table, QArray):
        return jnp.where(valid[..., None], jnp.take(table, ids, axis=0, mode="clip"), 0)
    if table.axes != (1,):
        raise ValueError(f"lookup needs a table packed along axis 1, not {table}.")
    return narrow(take_columns(table, jnp.where(valid, ids.astype(jnp.int32), -1)), table.dtype)


def as_ids(ids: Any) -> jax.Array:
    """As `jnp.asarray`, which would keep the low 32 bits of a huge id: another row's."""
    if isinstance(ids, np.ndarray | np.generic) and ids.dtype in (np.int64, np.uint64):
        ids = np.clip(ids, -1, 2**31 - 1)
    return jnp.asarray(ids)


def take_columns(w: QArray, ids: jax.Array) -> jax.Array:
    """Returns the columns at flat `ids` as float32 `[*ids.shape, depth]`, or 0 out of range."""
    target = native.kernels() if native.reads(w.format) else "jax"
    w = jax.lax.stop_gradient(dataclasses.replace(w, input_grid=None))
    return _take(target, w, jnp.asarray(ids, jnp.int32))


@jax.jit(static_argnums=0)
def _take(target: str, w: QArray, ids: jax.Array) -> jax.Array:
    return _definition(w, ids) if target == "jax" else _kernel(target, w, ids)


def _definition(w: QArray, ids: jax.Array) -> jax.Array:
    levels, scales = decode_columns(w, ids)
    columns = from_stored_basis(levels * scales, gains_of(w, ids), w.format)
    return jnp.where(((ids >= 0) & (ids < flat_columns(w)))[..., None], columns, 0)


def _kernel(target: str, w: QArray, ids: jax.Array) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def call(w: QArray, ids: jax.Array) -> jax.Array:
        shapes, operands = [(*ids.shape, w.depth)], jax.tree.leaves((ids, w))
        return native.call("lookup", target, shapes, *operands, **native.describe([w]))[0]

    call.def_vmap(functools.partial(_batched, call))
    return call(w, ids)


def _batched(call: Any, size: int, batched: Any, w: QArray, ids: jax.Array) -> Any:
    if any_batched(batched[0]):  # The table's batch axis joins its stack.
        w, ids = batch_all(size, [w, ids], list(batched))
        stride = flat_columns(w) // size
        offsets = stride * jax.lax.broadcasted_iota(jnp.int32, ids.shape, 0)
        ids = jnp.where((ids >= 0) & (ids < stride), ids + offsets, -1)
    return call(w, ids), True
