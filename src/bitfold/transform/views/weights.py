"""The weights behind a replay's views, and the record of how they were used.

Rules reduce all that a model does with a weight to three operations: `read`, `multiply` and
`multiply_ragged`. A new kind of leaf, such as one that trains, defines those three, and needs no
rule of its own.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from bitfold import meshes
from bitfold._compat.jaxprs import Program, Var, type_of
from bitfold._compat.tracers import vary_over, varying_axes
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.views import packed
from bitfold.transform.views.uses import Use, product_use, reading_use
from bitfold.transform.views.view import Value, View


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class AbstractWeight:
    """Stands in for a weight, as zeros, in a replay that is run only for its record of uses."""

    shape: tuple[int, ...]
    dtype: np.dtype
    sharding: jax.NamedSharding | None = None


Leaf = Packed | AbstractWeight


class Weights:
    """Leaves by the `source` of their views."""

    def __init__(self, leaves: Mapping[int, Leaf]) -> None:
        self.leaves = leaves
        self.uses: list[tuple[int, Use]] = []
        self.fusions: list[str] = []  # Describes each kernel call that does several steps.
        self.programs: list[Program] = []  # What was traced, before the replay.

    def record(self, view: View, use: Use) -> None:
        self.uses.append((view.source, use))

    def leaf(self, view: View) -> Leaf:
        leaf = meshes.as_seen_here(self.leaves[view.source])
        return jax.lax.stop_gradient(leaf) if view.frozen else leaf

    def read(self, view: View) -> jax.Array:
        """The view's values. The caller records why it needed them."""
        leaf = self.leaf(view)
        if isinstance(leaf, AbstractWeight):
            return jnp.zeros(view.shape, view.dtype)
        return packed.read(leaf, view)

    def as_array(self, value: Value, var: Var, reader: str, reason: str = "") -> jax.Array:
        """`value` as an array of the type of `var`, for the primitive named `reader`."""
        if not isinstance(value, View):
            return value
        shape = self.leaves[value.source].shape
        self.record(value, reading_use(value, shape, reader, reason or f"used by {reader}"))
        return self.compute([var], lambda own, view: [conform(own.read(view), var)], value)[0]

    def compute(
        self, outputs: Sequence[Var], rule: Callable[..., list[jax.Array]], *operands: Any
    ) -> list[jax.Array]:
        """Returns `rule(weights, *operands)`, which need not say how its steps are sharded."""

        def run(leaves: Mapping[int, Leaf], operands: Any) -> list[jax.Array]:
            inner = Weights(leaves)
            results = rule(inner, *operands)
            self.uses += inner.uses
            return results

        specs = [type_of(var).sharding.spec for var in outputs]
        return meshes.automatically(run, specs, self.leaves_of(operands), operands)

    def leaves_of(self, values: Any) -> dict[int, Leaf]:
        """The leaves behind the views in a tree, typed for the mesh as it is seen here."""
        views = jax.tree.leaves(values, lambda node: isinstance(node, View))
        leaves = {v.source: self.leaves[v.source] for v in views if isinstance(v, View)}
        return meshes.as_seen_here(leaves)

    def multiply(
        self, kind: str, x: jax.Array, views: Sequence[View], dtype: DTypeLike = np.float32
    ) -> list[jax.Array]:
        """Multiplies `x` `[B, M, K]` by each `[B, K, N]` view, giving `[B, M, N]`.

        The results are float32, or of `dtype` where a kernel can write that.
        """
        factors = {}
        for view in views:
            self.record(view, product_use(kind, view))
            if isinstance(leaf := self.leaf(view), Packed):
                factors[view] = (leaf, view)
        sums = dict(zip(factors, packed.multiply(x, list(factors.values()), dtype), strict=True))
        return [
            sums[view] if view in sums else jnp.zeros((*x.shape[:2], view.shape[2]), np.float32)
            for view in views
        ]

    def multiply_ragged(self, x: jax.Array, view: View, sizes: jax.Array) -> jax.Array:
        """As `lax.ragged_dot` of `x` `[M, K]` and a `[G, K, N]` view, giving float32 `[M, N]`."""
        self.record(view, product_use("experts", view))
        leaf = self.leaf(view)
        if isinstance(leaf, AbstractWeight):
            return jnp.zeros((len(x), view.shape[2]), np.float32)
        return packed.multiply_ragged(x, leaf, view, sizes)


def conform(value: jax.Array, var: Var) -> jax.Array:
    """Gives `value` the type of the variable it stands for, as later equations expect."""
    wanted = type_of(var)
    value = vary_over(value.astype(wanted.dtype), varying_axes(wanted))
    is_split = any(wanted.sharding.spec) or any(jax.typeof(value).sharding.spec)
    if is_split and meshes.explicit_mesh(value) is not None:
        value = jax.sharding.reshard(value, wanted.sharding)
    return value
