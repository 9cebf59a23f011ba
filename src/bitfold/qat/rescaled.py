"""Trainable factors for a packed matrix's inputs and outputs, which fold into its scales."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.layout import interleave
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.qarray import QArray, from_matrices
from bitfold.formats.tiers import Tiered
from bitfold.ops.spans import Span
from bitfold.transform.hooks.hooked import Hooked, take_span, without_hooks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rescaled(Hooked):
    """A packed matrix times a factor for each input and each output, which `folded` stores."""

    inputs: jax.Array | None = None  # [depth], if the weight has channel scales to hold them.
    outputs: jax.Array | None = None  # [columns], if its scales are fine enough to hold them.

    @staticmethod
    def ones(w: QArray) -> dict[str, jax.Array]:
        """Returns the factors that `w` can store. A stack, such as one of experts, gets none."""
        if w.stack:
            return {}
        if isinstance(w, Tiered):
            return (
                {"inputs": jnp.ones(w.depth)} if all(t.gains is not None for t in w.tiers) else {}
            )
        factors = {} if w.gains is None else {"inputs": jnp.ones(w.depth)}
        if LEVEL_SETS[w.format.grid].scale_type == np.float16:
            factors["outputs"] = jnp.ones(w.columns)
        return factors

    def folded(self) -> QArray:
        w, encode = without_hooks(self), LEVEL_SETS["int8"].encode_scales
        if isinstance(w, Tiered):
            tiers = [Rescaled(tier, self.inputs).folded() for tier in w.tiers]
            return w if self.inputs is None else Tiered(tiers, w.means * self.inputs[None])
        if self.inputs is not None and w.gains is not None:
            w = dataclasses.replace(w, gains=encode(w.gains * self.inputs[None]))
        if self.outputs is not None:
            w = dataclasses.replace(w, scales=encode(w.scales * interleave(self.outputs[:, None])))
        return w

    def before_product(self, x: jax.Array, span: Span, sizes: jax.Array | None) -> jax.Array:
        return x if self.inputs is None else _times(x, jnp.tile(self.inputs, (len(x), 1)))

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        return y if self.outputs is None else _times(y, take_span(self.outputs, span))

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        if self.inputs is not None:
            columns *= jnp.broadcast_to(self.inputs, columns.shape)
        return columns if self.outputs is None else columns * self.outputs[ids][..., None]

    def after_dequantize(self, values: jax.Array) -> jax.Array:
        ones = jnp.ones((self.columns, self.depth))
        factors = self.after_lookup(ones, jnp.arange(self.columns))
        return values * from_matrices(factors, self.weight)


@jax.custom_vjp
def _times(x: jax.Array, factors: jax.Array) -> jax.Array:
    """Multiplies `[batch, rows, n]` by `[batch, n]`."""
    return x * factors[:, None]


def _times_backward(operands: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, factors = operands
    # On a CPU, XLA sums over rows many times as fast if that is a dot which it cannot see through.
    ones = jax.lax.optimization_barrier(jnp.ones_like(x, shape=(len(x), 1, x.shape[1])))
    return _times(gradient, factors), jnp.matmul(ones, gradient * x, precision="highest")[:, 0]


_times.defvjp(lambda x, factors: (_times(x, factors), (x, factors)), _times_backward)
