"""Packed weights that have a say in what the replay does with them."""

import dataclasses
from typing import Any

import jax

from bitfold.formats import QArray
from bitfold.ops import Span


class Tapped(QArray):
    """A `QArray` whose methods surround the kernels. These ones change nothing.

    A product has the operands of `ops.span_matmul`, or with `sizes` of `ops.ragged_matmul` and a
    batch of one. Its span keeps to one matrix of the stack.
    """

    def before_product(self, x: jax.Array, span: Span, sizes: jax.Array | None) -> jax.Array:
        return x

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        return y

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        """Takes the float32 `[*ids.shape, depth]` at these flat ids."""
        return columns

    def after_dequantize(self, values: jax.Array) -> jax.Array:
        """Takes the whole array, in float32."""
        return values


def untapped(weight: QArray) -> QArray:
    if not isinstance(weight, Tapped):
        return weight
    fields = {field.name: getattr(weight, field.name) for field in dataclasses.fields(QArray)}
    return jax.lax.stop_gradient(QArray(**fields))


def take_span(columns: jax.Array, span: Span) -> jax.Array:
    """Returns `[batch, count, ...]` of an array with an entry for each flat id."""
    starts = span.starts()
    if len(starts) == 1:  # A gather's derivative is much slower than a slice's.
        return jax.lax.dynamic_slice_in_dim(columns, starts[0], span.count)[None]
    return jax.vmap(lambda start: jax.lax.dynamic_slice_in_dim(columns, start, span.count))(starts)


@jax.custom_jvp
def with_derivative(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Returns `value`, with the derivative of `surrogate`, whose own value is never computed."""
    return value


@with_derivative.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return with_derivative(*primals), tangents[1]
