"""A packed weight with LoRA factors."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.qarray import QArray, from_matrices
from bitfold.ops.spans import Span, dot_columns
from bitfold.transform.hooks.hooked import Hooked, take_span

_MAX_UNROLLED_ROWS, _MAX_UNROLLED_RANK = 8, 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LowRank(Hooked):
    """The packed weight plus a product of two thin factors."""

    down: jax.Array  # [matrices, rank, depth]
    up: jax.Array  # [rank, flat columns]
    addition = "LoRA factors"

    @staticmethod
    def of(w: QArray, a: Any, b: Any) -> "LowRank":
        """`w + a @ b`, for `[*stack, depth, rank]` and `[*stack, rank, columns]`."""
        rank = a.shape[-1] if a.ndim else 0
        if (a.shape, b.shape) != ((*w.stack, w.depth, rank), (*w.stack, rank, w.columns)):
            raise InputError(f"Factors {a.shape} and {b.shape} do not fit a weight {w.shape}.")
        return LowRank(w, *_laid_out(a, b, w.pitch))

    @property
    def rank(self) -> int:
        return len(self.up)

    def factors(self) -> tuple[jax.Array, jax.Array]:
        """Returns what `of` took."""
        down = self.down.reshape(*self.stack, -1, self.depth)
        up = self.up.reshape(-1, *self.stack, self.pitch)[..., : self.columns]
        return down.mT, jnp.moveaxis(up, 0, -2)

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        thin = dot_columns(x.astype(jnp.float32), self.down[span.starts() // self.pitch], sizes)
        up = take_span(self.up, span, axis=1)
        if sizes is not None or not _is_few(x.shape[1], self.rank):
            return y + dot_columns(thin, up.mT, sizes)
        # Spelled out, the product joins the loop of the steps that follow, such as an MLP's gate.
        return sum((thin[:, :, r, None] * up[:, None, r] for r in range(self.rank)), y)

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        down = self.down[0] if len(self.down) == 1 else self.down[ids // self.pitch]
        return columns + jnp.einsum("r...,...rd->...d", self.up[:, ids], down)

    def after_dequantize(self, values: jax.Array) -> jax.Array:
        a, b = self.factors()
        return values + from_matrices(jnp.matmul(b.mT, a.mT, precision="highest"), self.weight)


def check_finite(name: str, factors: Iterable[np.ndarray]) -> None:
    if not all(np.isfinite(x).all() for x in factors):
        raise InputError(f"The LoRA factors of {name} are not finite. Lower the learning rate.")


@jax.jit(static_argnums=2)
def _laid_out(a: jax.Array, b: jax.Array, pitch: int) -> tuple[jax.Array, jax.Array]:
    a, b = (x.astype(jnp.float32).reshape(-1, *x.shape[-2:]) for x in (a, b))
    up = jnp.pad(b, [(0, 0), (0, 0), (0, pitch - b.shape[2])]).swapaxes(0, 1)
    return a.mT, up.reshape(len(up), -1)


def _is_few(rows: Any, rank: int) -> bool:
    """In an export, the rows may be left open."""
    return isinstance(rows, int) and rows <= _MAX_UNROLLED_ROWS and rank <= _MAX_UNROLLED_RANK
