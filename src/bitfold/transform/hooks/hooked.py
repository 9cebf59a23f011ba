"""The base of packed weights that add something to what the replay does with them."""

import dataclasses
from typing import Any, ClassVar

import jax
from jax.typing import DTypeLike

from bitfold.errors import UsageError
from bitfold.formats.qarray import QArray, narrow
from bitfold.ops.spans import Span


@dataclasses.dataclass(frozen=True, eq=False)
class Hooked:
    """A `QArray` with hooks around its kernel calls. Those of this base class change nothing.

    It has the attributes of its `weight`, such as `shape` and `format`. A product has the operands
    of `span_matmul`, or with `sizes` those of `ragged_matmul` and a batch of one. Its span
    keeps to one matrix of the stack.
    """

    weight: QArray
    addition: ClassVar[str] = "hooks"  # Named in errors, as in "This model has LoRA factors".

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "weight":
            raise AttributeError(name)
        return getattr(self.weight, name)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        values = self.after_dequantize(without_hooks(self).dequantize("f4"))
        return narrow(values, self.dtype if dtype is None else dtype)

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


Packed = QArray | Hooked


def without_hooks(weight: Packed) -> QArray:
    return jax.lax.stop_gradient(weight.weight) if isinstance(weight, Hooked) else weight


def refuse_hooks(model: Any, remedy: str = "Pass the quantized model without them.") -> None:
    """Raises a TypeError if any weight has hooks, for a caller that would lose them."""
    for leaf in jax.tree.leaves(model, lambda node: isinstance(node, Packed)):
        if isinstance(leaf, Hooked):
            raise UsageError(f"This model has {leaf.addition}. {remedy}")


def take_span(columns: jax.Array, span: Span, axis: int = 0) -> jax.Array:
    """Cuts an `axis` that has an entry for each flat id to `count`, and adds a leading `batch`."""

    def take(start: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(columns, start, span.count, axis)

    # A gather's derivative is much slower than a slice's.
    return take(starts[0])[None] if len(starts := span.starts()) == 1 else jax.vmap(take)(starts)


@jax.custom_jvp
def with_derivative(value: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Returns `value`, with the derivative of `surrogate`, whose own value is never computed."""
    return value


@with_derivative.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return with_derivative(*primals), tangents[1]
