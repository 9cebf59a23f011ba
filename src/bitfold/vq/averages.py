"""A codebook that follows the moving averages of its inputs, and revives its dead codes."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from bitfold.ops.nearest import check_codebook, nearest
from bitfold.vq.clustering import cluster
from bitfold.vq.codes import check_count, split_groups, unit, unpadded
from bitfold.vq.points import Points
from bitfold.vq.quantizers import quantize
from bitfold.vq.results import Result

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MovingAverages:
    """A pytree of a codebook and its history. It learns by `update`, not from gradients.

    Attributes:
      codebook: float32 `[V, D]` or `[V, G, D]`.
      counts: `[V]` or `[V, G]`, the moving average of each code's frames in a batch. A code times
        its count is the moving average of their sum. All are 0 until the first update.
      decay: the share of its history that an update keeps.
      revive_below: a code whose count is below this share of the mean moves to a frame of the
        batch, drawn by its squared error, and its history starts again. 0 revives none.
      kmeans_iterations: of the k-means that the first batch starts the codes with. None keeps them.
      cosine: inputs and codes are scaled to length 1.
      axis_name: that of the batch inside `shard_map`. Sums then span the devices, and they must
        all hold the same state. Under plain `jit` there is nothing to name.
    """

    codebook: Any
    counts: Any
    key_data: Any
    decay: float = dataclasses.field(default=0.9, metadata=_STATIC)
    revive_below: float = dataclasses.field(default=0.1, metadata=_STATIC)
    kmeans_iterations: int | None = dataclasses.field(default=10, metadata=_STATIC)
    cosine: bool = dataclasses.field(default=False, metadata=_STATIC)
    axis_name: Hashable | None = dataclasses.field(default=None, metadata=_STATIC)

    def __post_init__(self) -> None:
        for name, highest in (("decay", 1), ("revive_below", 0.5)):
            if not 0 <= getattr(self, name) < highest:
                raise ValueError(
                    f"{name} must be from 0 to below {highest}, not {getattr(self, name)}."
                )
        if self.kmeans_iterations is not None:
            check_count("kmeans_iterations", self.kmeans_iterations, least=0)

    @classmethod
    def create(cls, key: jax.Array, codebook: ArrayLike, **options: Any) -> Self:
        """Starts from a codebook, with any of the attributes from `decay` on."""
        codes = jnp.array(codebook, jnp.float32)
        check_codebook(codes)
        bits = jax.random.bits(key, (2,), jnp.uint32)
        new = cls(codes, jnp.zeros(codes.shape[:-1], jnp.float32), bits, **options)
        return dataclasses.replace(new, codebook=unit(codes)) if new.cosine else new

    def __call__(
        self, x: ArrayLike, paddings: ArrayLike | None = None, *, beta: float, rotate: bool = False
    ) -> Result:
        """As `quantize`, with `beta * commitment_loss` for the whole loss."""
        normalized = {"normalize_inputs": self.cosine, "normalize_codebook": self.cosine}
        codes = lax.stop_gradient(self.codebook)
        result = quantize(x, codes, paddings, beta=beta, rotate=rotate, **normalized)
        return result._replace(loss=beta * result.extras["commitment_loss"])

    def start(self, x: ArrayLike, paddings: ArrayLike | None = None) -> Self:
        """Runs k-means on a batch if there has been no update yet, and otherwise does nothing."""
        return self if self.kmeans_iterations is None else _start(self, *self._frames(x, paddings))

    def update(self, x: ArrayLike, ids: ArrayLike) -> Self:
        """Learns from a batch and the ids that it was given. Those of -1 count for nothing."""
        ids, (frames, _) = jnp.asarray(ids), self._frames(x, None)
        if ids.shape != (wanted := (*jnp.shape(x)[:-1], *self.counts.shape[1:])):
            raise ValueError(f"x {jnp.shape(x)} needs ids {wanted}, not {ids.shape}.")
        return _update(self, frames, ids.reshape(frames.shape[:2]))

    def _frames(self, x: ArrayLike, paddings: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
        """Returns `[N, G, D]`, and which of `[N]` are not padding."""
        x, valid = unpadded(x, paddings)
        if not valid.size:
            raise ValueError(f"A codebook cannot learn from an empty batch, {x.shape}.")
        frames = split_groups(lax.stop_gradient(x), self.codebook)
        frames = frames.reshape(valid.size, -1, frames.shape[-1])
        return unit(frames) if self.cosine else frames, valid.ravel()

    def _each_group(self, function: Any, *arrays: jax.Array) -> Self:
        """Maps a key, codes `[V, D]`, counts `[V]` and parts of `arrays` to codes and counts."""
        size, groups = len(self.codebook), arrays[0].shape[1]
        key = jax.random.wrap_key_data(self.key_data, impl="threefry2x32")
        keys = jax.random.split(key, (1, groups))
        own = self.codebook.reshape(size, groups, -1), self.counts.reshape(size, groups)
        codes, counts = jax.vmap(function, 1, 1)(keys, *lax.stop_gradient(own), *arrays)
        return dataclasses.replace(
            self,
            codebook=codes.reshape(self.codebook.shape),
            counts=counts.reshape(self.counts.shape),
            key_data=jax.random.key_data(jax.random.fold_in(key, groups)),
        )


@jax.jit
def _start(state: MovingAverages, frames: jax.Array, valid: jax.Array) -> MovingAverages:
    def one(key: Any, codes: jax.Array, counts: jax.Array, x: jax.Array) -> tuple[jax.Array, ...]:
        points = Points.of(x, valid, state.axis_name)
        found = cluster(key[0], points, len(codes), state.kmeans_iterations or 0, state.cosine)
        counts, _ = points.offsets(nearest(points.x, found), found)
        return jnp.where(points.any(), found, codes), counts

    started = lax.stop_gradient(state)
    return lax.cond(state.counts.any(), lambda: started, lambda: started._each_group(one, frames))


@jax.jit
def _update(state: MovingAverages, frames: jax.Array, ids: jax.Array) -> MovingAverages:
    return state._each_group(functools.partial(_update_group, state), frames, ids)


def _update_group(
    state: MovingAverages,
    key: Any,
    codes: jax.Array,
    before: jax.Array,
    x: jax.Array,
    ids: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    points, rate = Points.of(x, (ids >= 0) & (ids < len(codes)), state.axis_name), 1 - state.decay
    frames, offsets = points.offsets(ids, codes)
    counts = state.decay * before + rate * frames
    moved = codes + offsets * jnp.where(frames > 0, rate / counts, 0)[:, None]
    if state.revive_below:
        least = state.revive_below * counts.mean()
        drawn, errors = points.draw(key[0], jnp.square(points.x - codes[ids]).sum(-1), len(codes))
        revived = (counts < least) & (errors >= 0)
        moved, counts = (
            jnp.where(revived[:, None], drawn, moved),
            jnp.where(revived, 2 * least, counts),
        )
    moved = unit(moved) if state.cosine else moved
    return jnp.where(points.any(), moved, codes), jnp.where(points.any(), counts, before)
