"""A packed matrix whose columns differ in width, as a vocabulary's common and rare tokens do."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from bitfold import meshes
from bitfold.errors import UsageError
from bitfold.formats.format import Format, weight_spelling
from bitfold.formats.layout import TILE, ceil_div
from bitfold.formats.qarray import QArray, narrow


@jax.tree_util.register_pytree_with_keys_class
class Tiered(QArray):
    """A matrix as runs of adjacent columns, each with a format of its own.

    It has no `codes` or `scales` itself. Its `format` is that of its largest tier.

    Attributes:
      tiers: Packed matrices, in order. Each holds its columns less their mean.
      means: float32 `[tiers, depth]`.
    """

    tiers: tuple[QArray, ...]
    means: jax.Array

    def __init__(self, tiers: Sequence[QArray], means: jax.Array) -> None:
        self.tiers, self.means = tuple(tiers), means

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), x) for name, x in vars(self).items()], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Tiered":
        return cls(*children)

    @property
    def format(self) -> Format:  # type: ignore[override]
        return max(self.tiers, key=lambda tier: math.prod(tier._dims)).format

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.tiers[0].dtype

    @property
    def _axes(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.tiers[0]._axes

    @property
    def _is_embedding(self) -> bool:  # type: ignore[override]
        return self.tiers[0]._is_embedding

    @property
    def _dims(self) -> tuple[int, ...]:  # type: ignore[override]
        dims, across = list(self.tiers[0]._dims), 1 - self._axes[0]
        dims[across] = sum(tier._dims[across] for tier in self.tiers)
        return tuple(dims)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stack, *self._dims)

    @property
    def stack(self) -> tuple[int, ...]:
        if self.tiers[0].stack:
            raise UsageError("Matrices with tiers cannot be stacked. Map over them from outside.")
        return ()

    @property
    def pitch(self) -> int:
        return ceil_div(self.columns, TILE) * TILE

    @property
    def sharding(self) -> NamedSharding | None:
        if (sharding := self.tiers[0].sharding) is None:
            return None
        dims = zip(self.shape, meshes.axes_by_dim(sharding.spec, 2), strict=True)
        even = (() if size % meshes.count_shards(sharding.mesh, own) else own for size, own in dims)
        return sharding.update(spec=PartitionSpec(*even))

    def parts(self) -> Iterator[tuple[int, QArray, jax.Array]]:
        """Yields each tier's first column, the tier, and its mean."""
        starts = itertools.accumulate((tier.columns for tier in self.tiers), initial=0)
        return zip(starts, self.tiers, self.means, strict=False)

    def unpack(self) -> NoReturn:
        raise UsageError("The columns of this matrix differ in format. Unpack each of its tiers.")

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        spec = PartitionSpec(*meshes.axes_of(self))
        return meshes.automatically(lambda w: _dequantize(w, dtype), spec, self)

    def __repr__(self) -> str:
        return (
            f"QArray({spelling(self)}, shape={self._dims}, axes={self._axes}, dtype={self.dtype})"
        )


def tiers_of(w: QArray) -> tuple[QArray, ...]:
    """A matrix of one format is its own only tier."""
    return w.tiers if isinstance(w, Tiered) else (w,)


def map_tiers(function: Callable[[QArray], QArray], w: QArray) -> QArray:
    return Tiered([*map(function, w.tiers)], w.means) if isinstance(w, Tiered) else function(w)


def as_embedding(w: QArray) -> QArray:
    """Marks a matrix as an embedding table `[features, vocabulary]`."""
    if w._is_embedding:
        return w
    return map_tiers(lambda tier: dataclasses.replace(tier, _is_embedding=True), w)


def spelling(w: QArray) -> str:
    """Spells the weights' format, or for tiers each one's, after its count of columns."""
    if not isinstance(w, Tiered):
        return weight_spelling(w.format)
    across = 1 - w._axes[0]
    return " + ".join(f"{tier._dims[across]} x {weight_spelling(tier.format)}" for tier in w.tiers)


@jax.jit(static_argnums=1)
def _dequantize(w: Tiered, dtype: np.dtype) -> jax.Array:
    across = 1 - w.axes[0]
    parts = [tier.dequantize("f4") + jnp.expand_dims(mean, across) for _, tier, mean in w.parts()]
    return narrow(jnp.concatenate(parts, across), dtype)
