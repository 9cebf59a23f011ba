"""A codebook that follows the moving averages of its inputs, and revives its dead codes."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from bitfold._compat.tracers import varying_axes
from bitfold.errors import InputError
from bitfold.meshes import on_any_mesh
from bitfold.ops.nearest import check_codebook, nearest
from bitfold.vq.clustering import cluster
from bitfold.vq.codes import check_count, keep, split_groups, unit, unpadded
from bitfold.vq.points import Points
from bitfold.vq.results import Result
from bitfold.vq.vector import quantize

_MAX_DEBT = 3  # A code that falls this many frames short of its expected use is dead.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MovingAverages:
    """A pytree of a codebook and its history. It learns by `update`, not from gradients.

    Attributes:
      codebook: float32 `[V, D]` or `[V, G, D]`.
      counts: `[V]` or `[V, G]`, the moving average of each code's frames in a batch. A code times
        its count is the moving average of their sum. All are 0 until it has seen a batch.
      debts: shaped as `counts`, each code's accumulated shortfall in frames; see `revive_below`.
      decay: the share of its history that an update keeps.
      revive_below: a code is expected to get this share of the average code's frames. Once it is
        three frames short, it restarts at a frame of the batch, sampled by squared error.
      kmeans_iterations: for initializing the codes on the first batch. None keeps the given codes.
      cosine: inputs and codes are scaled to length 1.
      axis_name: the batch's mesh axis inside `shard_map`. Sums then span the devices, which must
        all hold the same state. Plain `jit` does not need it.
    """

    codebook: Any
    counts: Any
    debts: Any
    key_data: Any
    decay: float = dataclasses.field(default=0.9, metadata=_STATIC)
    revive_below: float = dataclasses.field(default=0.1, metadata=_STATIC)
    kmeans_iterations: int | None = dataclasses.field(default=10, metadata=_STATIC)
    cosine: bool = dataclasses.field(default=False, metadata=_STATIC)
    axis_name: Hashable | None = dataclasses.field(default=None, metadata=_STATIC)

    def __post_init__(self) -> None:
        for name, highest in (("decay", 1), ("revive_below", 0.5)):
            if not 0 <= (value := getattr(self, name)) < highest:
                raise InputError(f"{name} must be from 0 to below {highest}, not {value}.")
        if self.kmeans_iterations is not None:
            check_count("kmeans_iterations", self.kmeans_iterations, minimum=0)

    @classmethod
    def create(cls, key: jax.Array, codebook: ArrayLike, **options: Any) -> Self:
        """Starts from a codebook, with any of the attributes from `decay` on."""
        codes = jnp.array(codebook, jnp.float32)
        check_codebook(codes)
        bits = jax.random.bits(key, (2,), jnp.uint32)
        counts, debts = jnp.zeros((2, *codes.shape[:-1]), jnp.float32)
        new = cls(codes, counts, debts, bits, **options)
        return dataclasses.replace(new, codebook=unit(codes)) if new.cosine else new

    def __call__(
        self, x: ArrayLike, paddings: ArrayLike | None = None, *, beta: float, rotate: bool = False
    ) -> Result:
        """As `quantize`, with `beta * commitment_loss` for the whole loss."""
        normalized = {"normalize_inputs": self.cosine, "normalize_codebook": self.cosine}
        codes = lax.stop_gradient(self.codebook)
        result = quantize(x, codes, paddings, beta=beta, rotate=rotate, **normalized)
        return result._replace(loss=beta * result.extras["commitment_loss"])

    @on_any_mesh(by_frame=False)
    def start(self, x: ArrayLike, paddings: ArrayLike | None = None) -> Self:
        """Runs k-means on a batch if it is the first, and otherwise does nothing."""
        return self if self.kmeans_iterations is None else _start(self, *self._frames(x, paddings))

    @on_any_mesh(by_frame=False)
    def update(self, x: ArrayLike, ids: ArrayLike) -> Self:
        """Updates the codes from a batch and its ids. Frames with the id -1 are ignored."""
        ids, (frames, _) = jnp.asarray(ids), self._frames(x, None)
        if ids.shape != (wanted := (*jnp.shape(x)[:-1], *self.counts.shape[1:])):
            raise InputError(f"x {jnp.shape(x)} needs ids {wanted}, not {ids.shape}.")
        return _update(self, frames, ids.reshape(frames.shape[:2]))

    def _frames(self, x: ArrayLike, paddings: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
        """Returns `[N, G, D]`, and which of `[N]` are not padding."""
        x, valid = unpadded(x, paddings)
        if not valid.size:
            raise InputError(f"A codebook cannot learn from an empty batch, {x.shape}.")
        named = {*jax.tree.leaves(self.axis_name), *varying_axes(jax.typeof(self.codebook))}
        if unnamed := varying_axes(jax.typeof(x)) - named:
            raise InputError(
                f"x is split over {set(unnamed)}. Give that as axis_name, to share codes."
            )
        frames = split_groups(lax.stop_gradient(x), self.codebook)
        frames = frames.reshape(valid.size, -1, frames.shape[-1])
        return unit(frames) if self.cosine else frames, valid.ravel()

    def _each_group(self, function: Any, *arrays: jax.Array) -> Self:
        """Replaces each group's `_GroupState` by `function(key, state, *its part of arrays)`."""
        size, groups = len(self.codebook), arrays[0].shape[1]
        key = jax.random.wrap_key_data(self.key_data, impl="threefry2x32")
        tallies = (x.reshape(size, groups) for x in (self.counts, self.debts))
        states = lax.stop_gradient(_GroupState(self.codebook.reshape(size, groups, -1), *tallies))
        states = jax.vmap(function, (0, 1, *[1] * len(arrays)), 1)(
            jax.random.split(key, groups), states, *arrays
        )
        new = {name: x.reshape(getattr(self, name).shape) for name, x in states._asdict().items()}
        next_key = jax.random.key_data(jax.random.fold_in(key, groups))
        return dataclasses.replace(self, **new, key_data=next_key)


class _GroupState(NamedTuple):
    codebook: jax.Array  # [V, D]
    counts: jax.Array
    debts: jax.Array

    def if_any(self, points: Points, otherwise: "_GroupState") -> "_GroupState":
        return jax.tree.map(functools.partial(jnp.where, points.count() > 0), self, otherwise)


@jax.jit
def _start(state: MovingAverages, frames: jax.Array, valid: jax.Array) -> MovingAverages:
    def one(key: jax.Array, book: _GroupState, x: jax.Array) -> _GroupState:
        points = Points.of(x, valid, state.axis_name)
        codes = cluster(key, points, len(book.counts), state.kmeans_iterations or 0, state.cosine)
        counts, _ = points.offsets(nearest(points.x, codes), codes)
        return _GroupState(codes, counts, book.debts).if_any(points, book)

    started = lax.stop_gradient(state)
    return lax.cond(state.counts.any(), lambda: started, lambda: started._each_group(one, frames))


@jax.jit
def _update(state: MovingAverages, frames: jax.Array, ids: jax.Array) -> MovingAverages:
    def one(key: jax.Array, book: _GroupState, x: jax.Array, ids: jax.Array) -> _GroupState:
        codes, rate = book.codebook, 1 - state.decay
        points = Points.of(x, (ids >= 0) & (ids < len(codes)), state.axis_name)
        hits, offsets = points.offsets(ids, codes)
        # Without a k-means start there are no counts yet, so assume equal use.
        counts = state.decay * jnp.where(book.counts.any(), book.counts, hits.mean()) + rate * hits
        moved = codes + offsets * jnp.where(hits > 0, rate / counts, 0)[:, None]
        debts = jnp.maximum(book.debts + state.revive_below * hits.mean() - hits, 0)
        new = _GroupState(moved, counts, debts)
        if state.revive_below:
            drawn, errors = points.draw(key, jnp.square(points.x - codes[ids]).sum(-1), len(codes))
            stays = (debts < _MAX_DEBT) | (errors < 0)
            new = _GroupState(
                jnp.where(stays[:, None], moved, drawn), keep(stays, counts), keep(stays, debts)
            )
        if state.cosine:
            new = new._replace(codebook=unit(new.codebook))
        return new.if_any(points, book)

    return state._each_group(one, frames, ids)
