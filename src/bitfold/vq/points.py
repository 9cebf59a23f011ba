"""Points that may be spread over devices. Sums and draws of them are the same on each device."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.vq.codes import keep


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Points:
    x: jax.Array  # float32 [N, D], and zero where not `valid`.
    valid: jax.Array  # [N]
    axis_name: Hashable | None = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(x: jax.Array, valid: jax.Array, axis_name: Hashable | None) -> "Points":
        """Points that are not finite count as padding."""
        valid &= jnp.isfinite(x).all(-1)
        return Points(keep(valid, x.astype(jnp.float32)), valid, axis_name)

    def total(self, tree: Any) -> Any:
        return tree if self.axis_name is None else jax.lax.psum(tree, self.axis_name)

    def count(self) -> jax.Array:
        return self.total(self.valid.sum(dtype=jnp.int32))

    def uniform(self, key: jax.Array, count: int) -> jax.Array:
        """Returns the first device's random numbers, in case each has a key of its own."""
        numbers = jax.random.uniform(key, (count,), jnp.float32)
        if self.axis_name is None:
            return numbers
        return self.total(jnp.where(jax.lax.axis_index(self.axis_name) == 0, numbers, 0))

    def offsets(self, ids: jax.Array, codes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns how many points each code has, and the sum of their differences from it.

        Summing differences instead of points keeps precision when the data is far from the origin.
        """
        ids = jnp.where(self.valid, ids, -1)
        parts = jnp.ones_like(ids), self.x - codes[ids]
        counts, sums = self.total([jax.ops.segment_sum(part, ids, len(codes)) for part in parts])
        return counts.astype(jnp.float32), sums

    def draw(self, key: jax.Array, weights: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Draws points in proportion to `weights`, or evenly if all are 0, with their weights.

        Where there is no valid point, or by a rare rounding error, a zero comes with weight -1.
        """
        weights = jnp.where(self.valid & jnp.isfinite(weights), weights, 0)
        chances = weights / self.total(weights.max())  # Their sum could overflow.
        chances = jnp.where(self.total(chances.sum()) > 0, chances, self.valid.astype(jnp.float32))
        ends, places, is_mine = jnp.cumsum(chances), self.uniform(key, count), jnp.bool_(True)
        if self.axis_name is None:
            places *= ends[-1]
        else:
            device = jax.lax.axis_index(self.axis_name)
            device_ends = jnp.cumsum(jax.lax.all_gather(ends[-1], self.axis_name))
            places *= device_ends[-1]
            is_mine = jnp.searchsorted(device_ends, places, side="right") == device
            places -= jnp.where(device > 0, device_ends[device - 1], 0)
        rows = jnp.minimum(jnp.searchsorted(ends, places, side="right"), len(ends) - 1)
        found = is_mine & (chances[rows] > 0)
        parts = self.x[rows], weights[rows], found.astype(jnp.int32)
        drawn, weights, found = self.total(tuple(keep(found, part) for part in parts))
        return drawn, jnp.where(found == 1, weights, -1)
