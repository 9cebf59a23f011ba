"""Elementwise steps on attention scores, which the fused attention kernel can apply."""

import dataclasses

import jax
import jax.numpy as jnp

# In the order of `ScoreEdit::Kind` in kernels/cpu/kernels.h.
EDIT_KINDS = ("scale", "tanh", "round", "add", "multiply", "mask", "drop")
MAX_EDITS = 12  # `kMaxEdits` there.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreEdit:
    """One step. Its `operand` is `[batch or 1, heads or 1, queries or 1, keys]`.

    "scale" multiplies by `constant`, and "round" keeps `constant` bits of mantissa. Where the
    operand is false, "mask" writes `constant`, and "drop", which comes last, zeroes the softmax.
    """

    kind: str = dataclasses.field(metadata={"static": True})
    constant: float = dataclasses.field(default=0.0, metadata={"static": True})
    operand: jax.Array | None = None

    def __call__(self, scores: jax.Array) -> jax.Array:
        if self.kind == "round":
            return jax.lax.reduce_precision(scores, 8, int(self.constant))
        if self.operand is None:
            return jnp.tanh(scores) if self.kind == "tanh" else scores * self.constant
        if self.kind in ("add", "multiply"):
            return scores + self.operand if self.kind == "add" else scores * self.operand
        return jnp.where(self.operand, scores, self.constant)
