"""A packed weight with LoRA factors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.formats.qarray import QArray, from_matrices
from bitfold.ops.spans import Span, dot_columns
from bitfold.transform.hooks.hooked import Hooked, take_span


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LowRank(Hooked):
    """The packed weight plus a product of two thin factors."""

    down: jax.Array  # [matrices, rank, depth]
    up: jax.Array  # [flat columns, rank]
    addition = "LoRA factors"

    @staticmethod
    def of(w: QArray, a: Any, b: Any) -> "LowRank":
        """`w + a @ b`, for `[*stack, depth, rank]` and `[*stack, rank, columns]`."""
        rank = a.shape[-1] if a.ndim else 0
        if (a.shape, b.shape) != ((*w.stack, w.depth, rank), (*w.stack, rank, w.columns)):
            raise InputError(f"Factors {a.shape} and {b.shape} do not fit a weight {w.shape}.")
        return LowRank(w, *_laid_out(a, b, w.pitch))

    def factors(self) -> tuple[jax.Array, jax.Array]:
        """Returns what `of` took."""
        down = self.down.reshape(*self.stack, -1, self.depth)
        return down.mT, self.up.reshape(*self.stack, self.pitch, -1)[..., : self.columns, :].mT

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        thin = dot_columns(x.astype(jnp.float32), self.down[span.starts() // self.pitch], sizes)
        return y + dot_columns(thin, take_span(self.up, span), sizes)

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        down = self.down[0] if len(self.down) == 1 else self.down[ids // self.pitch]
        return columns + jnp.einsum("...r,...rd->...d", self.up[ids], down)

    def after_dequantize(self, values: jax.Array) -> jax.Array:
        a, b = self.factors()
        return values + from_matrices(jnp.matmul(b.mT, a.mT, precision="highest"), self.weight)


@jax.jit(static_argnums=2)
def _laid_out(a: jax.Array, b: jax.Array, pitch: int) -> tuple[jax.Array, jax.Array]:
    down, up = (x.astype(jnp.float32).reshape(-1, *x.shape[-2:]).mT for x in (a, b))
    up = jnp.pad(up, [(0, 0), (0, pitch - up.shape[1]), (0, 0)])
    return down, up.reshape(-1, up.shape[2])
