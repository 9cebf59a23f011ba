"""An embedding layer, with the options of Lingvo's and neon's."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from bitfold import meshes
from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.ops.lookup import (
    check_table,
    checked_ids,
    checked_padding,
    hold_padding,
    lookup,
    lookup_spec,
    transposed,
)
from bitfold.sharding.annotations import Annotation, constrain

STYLES = ("index", "matmul")


def embed(
    table: jax.Array | QArray,
    ids: jax.Array,
    *,
    style: str = "index",
    scale: bool = False,
    padding_id: int | None = None,
    frozen: bool = False,
    vocabulary_axis: int = 0,
    order: Sequence[int | str] | None = None,
    id_axes: Sequence[str] = (),
    dtype: DTypeLike | None = None,
    sharding: Annotation = None,
) -> jax.Array:
    """Returns the rows `[*ids.shape, features]` of a table. Ids outside it give zeros.

    Args:
        style: "index" gathers rows, and "matmul" multiplies one-hot vectors, to the same result.
            A packed table is always gathered.
        scale: Multiplies by the square root of the number of features.
        padding_id: This row is read like any other, but gets no gradient.
        frozen: No row gets a gradient.
        vocabulary_axis: 0 for a table `[vocabulary, features]`, or 1 for its transpose.
        order: The result's axes, by their default positions or by name: "feature", or one of
            `id_axes`, which names the axes of `ids`.
        dtype: The result's dtype, by default the table's.
        sharding: An annotation for the result.
    """
    check_style(style)
    check_table(table, vocabulary_axis)
    ids, table = checked_ids(ids), transposed(table) if vocabulary_axis else table
    padding_id = checked_padding(padding_id, table.shape[0])
    dtype = jax.dtypes.canonicalize_dtype(table.dtype if dtype is None else dtype)
    if style == "index" or isinstance(table, QArray):
        rows = lookup(table, ids, padding_id).astype(dtype)
    else:
        multiply = functools.partial(_by_matmul, padding_id)
        rows = meshes.automatically(multiply, lookup_spec(table, ids), table.astype(dtype), ids)
    rows = jax.lax.stop_gradient(rows) if frozen else rows
    rows = rows * table.shape[1] ** 0.5 if scale else rows
    rows = rows if order is None else rows.transpose(_positions(order, id_axes, ids.ndim))
    return constrain(rows, sharding)


def check_style(style: str) -> None:
    if style not in STYLES:
        raise InputError(f"Unknown style {style!r}. Use {' or '.join(map(repr, STYLES))}.")


def _by_matmul(padding_id: int | None, table: jax.Array, ids: jax.Array) -> jax.Array:
    hot = jax.nn.one_hot(ids, len(table), dtype=table.dtype)
    return hold_padding(jnp.tensordot(hot, table, 1, precision="highest"), ids, padding_id)


def _positions(order: Sequence[int | str], id_axes: Sequence[str], rank: int) -> list[int]:
    if id_axes and not len({*id_axes} - {"feature"}) == len(id_axes) == rank:
        raise InputError(f"id_axes is {id_axes!r}. Give each of the ids' {rank} axes its own name.")
    known: dict[Any, int] = {name: place for place, name in enumerate(id_axes)} | {"feature": rank}
    known |= {place: place % (rank + 1) for place in range(-rank - 1, rank + 1)}
    positions = [known.get(axis, -1) for axis in order]
    if sorted(positions) != list(range(rank + 1)):
        raise InputError(
            f"order is {order!r}. Give each of the {rank + 1} axes once, by position or as one of "
            f"{(*id_axes, 'feature')}."
        )
    return positions
