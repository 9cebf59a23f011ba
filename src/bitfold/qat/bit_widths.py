"""Learns which weights deserve the bits of a size budget, and never exceeds it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK, TILE
from bitfold.formats.packing import packed_bytes
from bitfold.ptq.budget import Budget
from bitfold.transform.hooks.hooked import with_derivative
from bitfold.transform.planning import Target

_MIN_BITS, _MAX_BITS = 2, 8
_PACE = 16.0  # Bits of priority for a unit of what is learned.
_UNIT = BLOCK * TILE // 8  # Sizes are counted in units of so many bytes, to fit in int32.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BitWidths:
    """Each weight learns a priority, in bits. Each spare bit goes to the highest one left."""

    learned: jax.Array
    costs: tuple[int, ...] = jax.tree.static()  # Of one more bit a weight.
    spare: int = jax.tree.static()  # Beyond the minimum widths.

    @staticmethod
    def of(
        budget: Budget,
        weights: Mapping[str, Any],
        targets: Mapping[str, Target],
        formats: Mapping[str, Format],
    ) -> "BitWidths":
        """The widths are those of the weights in `formats`, in the order of their sorted paths."""

        def size(path: str, bits: int) -> int:
            format = dataclasses.replace(formats[path], grid=f"int{bits}")
            return packed_bytes(weights[path].shape, format, targets[path].axes)

        least = sum(size(p, _MIN_BITS) if p in formats else w.nbytes for p, w in weights.items())
        costs = [(size(p, _MIN_BITS + 1) - size(p, _MIN_BITS)) // _UNIT for p in sorted(formats)]
        spare, usable = budget.spare_bytes(weights, least), (_MAX_BITS - _MIN_BITS) * sum(costs)
        return BitWidths(jnp.zeros(len(costs)), tuple(costs), min(spare // _UNIT, usable))

    @jax.jit
    def __call__(self) -> jax.Array:
        """Returns whole widths, as floats. In the gradient, one weight's bits cost the others."""
        priorities, costs = _PACE * self.learned, jnp.array(self.costs, jnp.int32)
        offers = priorities[:, None] - np.arange(_MAX_BITS - _MIN_BITS, dtype=np.float32)[None]
        owners = jnp.argsort(-offers.ravel(), stable=True) // (_MAX_BITS - _MIN_BITS)

        def grant(spare: jax.Array, cost: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jnp.where(cost <= spare, spare - cost, spare), cost <= spare

        _, granted = jax.lax.scan(grant, jnp.int32(self.spare), costs[owners])
        bits = jnp.full_like(priorities, _MIN_BITS).at[owners].add(granted.astype(priorities.dtype))
        shares = np.array(self.costs, np.float32) / math.fsum(self.costs)
        return with_derivative(bits, priorities - jnp.vdot(shares.astype(np.float32), priorities))
