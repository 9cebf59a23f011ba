"""The steps that a model may take between attention's scores and their product with the values."""

import dataclasses

import jax
import jax.numpy as jnp

# In the order of `ScoreEdit::Kind` in kernels/cpu/kernels.h.
EDIT_KINDS = ("scale", "tanh", "add", "mask", "drop")
MOST_EDITS = 8  # `kMaxEdits` there.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScoreEdit:
    """One step. Its `operand` is `[batch or 1, heads or 1, queries or 1, keys]`.

    "scale" multiplies by `constant`, and "add" adds the operand. "mask" puts `constant` where the
    operand is false. "drop" comes last, and puts 0 there after the softmax.
    """

    kind: str = dataclasses.field(metadata={"static": True})
    constant: float = dataclasses.field(default=0.0, metadata={"static": True})
    operand: jax.Array | None = None

    def __call__(self, scores: jax.Array) -> jax.Array:
        if self.operand is None:
            return jnp.tanh(scores) if self.kind == "tanh" else scores * self.constant
        if self.kind == "add":
            return scores + self.operand
        return jnp.where(self.operand, scores, self.constant)
