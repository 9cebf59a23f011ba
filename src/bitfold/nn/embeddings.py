"""An embedding, and the softmax head that shares its table."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from bitfold import layers
from bitfold._compat.nnx import values
from bitfold.errors import InputError, UsageError
from bitfold.formats.qarray import QArray
from bitfold.layers.embedding import check_style
from bitfold.nn.variables import Fixed
from bitfold.ops.lookup import check_table, checked_padding
from bitfold.sharding.annotations import Annotation, constrain, hashable


class Embedding(nnx.Module):
    """`layers.embed`, with its table. A frozen or packed table is not an `nnx.Param`.

    `table` is an initializer, by default the standard normal, whose padding row is then zeroed. Or
    it is the table itself, float or packed, which is kept as it is.
    """

    def __init__(
        self,
        vocabulary: int,
        features: int,
        *,
        table: nnx.Initializer | jax.Array | QArray = jax.random.normal,
        style: str = "index",
        scale: bool = False,
        padding_id: int | None = None,
        frozen: bool = False,
        vocabulary_axis: int = 0,
        order: Sequence[int | str] | None = None,
        id_axes: Sequence[str] = (),
        dtype: DTypeLike | None = None,
        table_sharding: Annotation = None,
        sharding: Annotation = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        check_style(style)
        self.padding_id = checked_padding(padding_id, vocabulary)
        self.vocabulary_axis, self.frozen = vocabulary_axis, frozen
        shape = (features, vocabulary) if vocabulary_axis else (vocabulary, features)
        if callable(table):
            if rngs is None:
                raise UsageError("A new table needs rngs=nnx.Rngs(0). Or pass the table itself.")
            table = _zero_row(table(rngs.params(), shape, jnp.float32), *self._padding)
        table = table if isinstance(table, QArray) else jnp.asarray(table)
        check_table(table, vocabulary_axis)
        if table.shape != shape:
            raise InputError(f"table must have the shape {shape}, not {table.shape}.")
        kind = Fixed if frozen or isinstance(table, QArray) else nnx.Param
        self.table = kind(constrain(table, table_sharding))
        self.style, self.scale, self.dtype, self.sharding = style, scale, dtype, hashable(sharding)
        self.order, self.id_axes = None if order is None else tuple(order), tuple(id_axes)

    def __call__(self, ids: jax.Array) -> jax.Array:
        return layers.embed(
            values(self.table),
            ids,
            style=self.style,
            scale=self.scale,
            padding_id=self.padding_id,
            frozen=self.frozen,
            vocabulary_axis=self.vocabulary_axis,
            order=self.order,
            id_axes=self.id_axes,
            dtype=self.dtype,
            sharding=self.sharding,
        )

    @property
    def _padding(self) -> tuple[int | None, int]:
        return self.padding_id, self.vocabulary_axis


class TiedSoftmax(Embedding):
    """An `Embedding` whose table also gives logits, as `head` says.

    The "full" convention starts the table uniformly and has a bias. "gshard" starts it from the
    standard normal, and has none. The padding row gets no gradient, from the logits either.
    """

    def __init__(
        self,
        vocabulary: int,
        features: int,
        head: layers.Head = layers.Head(),  # noqa: B008
        *,
        use_bias: bool | None = None,
        **options: Any,
    ) -> None:
        is_full = head.convention == "full"
        if options.setdefault("vocabulary_axis", head.vocabulary_axis) != head.vocabulary_axis:
            raise InputError("vocabulary_axis differs from the head's. Give it to the head alone.")
        if is_full:
            options.setdefault("table", nnx.initializers.glorot_uniform())
        super().__init__(vocabulary, features, **options)
        self.head = head
        has_bias = is_full if use_bias is None else use_bias
        self.bias = nnx.data(nnx.Param(jnp.zeros(vocabulary, jnp.float32)) if has_bias else None)

    def logits(self, x: jax.Array) -> jax.Array:
        return self.head.logits(x, self._table(), values(self.bias))

    def loss(self, x: jax.Array, ids: jax.Array | None = None, **options: Any) -> layers.Loss:
        """As `Head.loss`."""
        return self.head.loss(x, self._table(), ids, bias=values(self.bias), **options)

    def _table(self) -> jax.Array | QArray:
        table = values(self.table)
        if self.frozen or isinstance(table, QArray):
            return jax.lax.stop_gradient(table)
        return table if self.padding_id is None else _hold_row(table, *self._padding)


def _zero_row(table: jax.Array, row: int | None, axis: int) -> jax.Array:
    if row is None:
        return table
    return jnp.where(jnp.expand_dims(jnp.arange(table.shape[axis]) == row, 1 - axis), 0, table)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _hold_row(table: jax.Array, row: int, axis: int) -> jax.Array:
    """Stops one row's gradient, without a copy of the table."""
    return table


@_hold_row.defjvp
def _(row: int, axis: int, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], _zero_row(tangents[0], row, axis)
