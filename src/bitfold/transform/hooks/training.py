"""Packed weights in training: kernels give the values, and float weights the derivatives."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from bitfold.formats.packing import as_matrices
from bitfold.formats.qarray import QArray, from_matrices
from bitfold.ops.spans import Span, dot_columns
from bitfold.transform.hooks.hooked import Hooked, take_span, with_derivative

Rounding = Callable[[jax.Array], jax.Array]  # To integers, with a surrogate derivative.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TrainingWeight(Hooked):
    """Gradients reach `values`, and the activation steps in the weight's `input_grid`."""

    values: jax.Array  # float32 [flat columns, depth]: what the codes decode to.
    rounding: Rounding = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(weight: QArray, values: jax.Array, rounding: Rounding) -> "TrainingWeight":
        padding = (0, 0), (0, weight.pitch - weight.columns), (0, 0)
        flat = jnp.pad(as_matrices(values, weight.axes), padding).reshape(-1, weight.depth)
        return TrainingWeight(weight, values=flat, rounding=rounding)

    def rounded_input(self, x: jax.Array, span: Span, sizes: jax.Array | None) -> jax.Array:
        """Rounds `[batch, rows, n]` with any fixed step. Gradients ignore dynamic rounding."""
        if self.input_grid is None or self.format.fixed_bits is None:
            return x
        step, lowest = jnp.split(span.for_rows(self.input_grid, sizes, x.shape[1]), 2, axis=-1)
        highest = lowest + (2**self.format.fixed_bits - 1)
        return step * self.rounding(jnp.clip(x.astype(jnp.float32) * (1 / step), lowest, highest))

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        x = self.rounded_input(x.astype(jnp.float32), span, sizes)
        return with_derivative(y, dot_columns(x, take_span(self.values, span), sizes))

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        return with_derivative(columns, self.values[ids])

    def after_dequantize(self, values: jax.Array) -> jax.Array:
        matrices = self.values.reshape(-1, self.pitch, self.depth)[:, : self.columns]
        return with_derivative(values, from_matrices(matrices, self.weight))
