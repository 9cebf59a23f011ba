"""k-means, from a k-means++ start."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from bitfold.errors import InputError, UsageError
from bitfold.meshes import row_sharding
from bitfold.ops.backends.dispatch import kernels
from bitfold.ops.nearest import search
from bitfold.vq.codes import check_count, unit
from bitfold.vq.points import Points

_ROUNDS = 6  # Seeding would take this many rounds if every proposal were accepted.
_MIN_PROPOSALS, _MAX_PROPOSALS = 16, 1024  # In one round.


def kmeans(
    key: jax.Array, x: ArrayLike, k: int, iterations: int = 10, *, axis_name: Hashable | None = None
) -> jax.Array:
    """Returns a codebook `[k, D]` for `x` `[..., D]`: float32, or half precision as `x` is.

    It starts as k-means++ does (Arthur and Vassilvitskii, 2007). Points that are not finite are
    left out, and if too few distinct ones remain, codes repeat.

    Each device works on its own rows of a sharded `x`. Inside `shard_map`, name their `axis_name`.
    """
    x = jnp.asarray(x)
    check_count("k", k)
    check_count("iterations", iterations, minimum=0)
    if x.ndim < 2 or x.shape[-1] == 0:
        raise InputError(f"Points are [N, D], not {x.shape}. For single numbers, use x[:, None].")
    if jnp.iscomplexobj(x):
        raise UsageError("Points must be real. Stack their real and imaginary parts.")
    count = x.size // x.shape[-1] * (1 if axis_name is None else lax.axis_size(axis_name))
    if k > count:
        raise InputError(f"Cannot make {k} clusters of {count} points. Give more, or a lower k.")
    codes = _kmeans(key, x, int(k), int(iterations), axis_name, row_sharding(x, 1), kernels())
    return codes.astype(x.dtype) if x.dtype in (jnp.bfloat16, jnp.float16) else codes


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _kmeans(
    key: jax.Array,
    x: jax.Array,
    k: int,
    iterations: int,
    axis_name: Hashable | None,
    rows: jax.NamedSharding | None,
    backend: str,  # Unused, but jit must trace again when it changes.
) -> jax.Array:
    def local(key: jax.Array, x: jax.Array, axis_name: Hashable | None) -> jax.Array:
        x = lax.stop_gradient(x).reshape(-1, x.shape[-1])
        return cluster(key, Points.of(x, jnp.ones(len(x), bool), axis_name), k, iterations)

    if rows is None:
        return local(key, x, axis_name)
    run = functools.partial(local, axis_name=tuple(jax.tree.leaves(tuple(rows.spec))) or None)
    x, whole = jax.reshard(x, rows) if rows.mesh.explicit_axes else x, PartitionSpec()
    return jax.shard_map(run, mesh=rows.mesh, in_specs=(whole, rows.spec), out_specs=whole)(key, x)


def cluster(
    key: jax.Array, points: Points, k: int, iterations: int, cosine: bool = False
) -> jax.Array:
    """Runs Lloyd's algorithm. A code that loses all its points stays where it is."""

    def move(codes: jax.Array, ids: jax.Array) -> jax.Array:
        counts, offsets = points.offsets(ids, codes)
        codes += offsets / jnp.maximum(counts, 1)[:, None]
        return unit(codes) if cosine else codes

    seeds, ids = _seed(key, points, k)
    return lax.fori_loop(
        0, iterations, lambda _, codes: move(codes, search(points.x, codes)[0]), move(seeds, ids)
    )


def _seed(key: jax.Array, points: Points, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns k-means++'s seeds, and each point's nearest, in a few passes over the points.

    Each round samples many proposals by their distance from the seeds so far. Rejection sampling
    corrects for the seeds accepted earlier in the round, so the distribution is exactly k-means++.
    """
    size = min(k, max(_MIN_PROPOSALS, min(k // _ROUNDS, _MAX_PROPOSALS)))

    def add_seeds(state: tuple[Any, ...]) -> tuple[Any, ...]:
        key, count, seeds, ids, costs = state
        key, for_drawing, for_accepting = jax.random.split(key, 3)
        proposals, before = points.draw(for_drawing, costs, size)
        needed = points.uniform(for_accepting, size) * before
        # Before there is any seed, distances say nothing, and only one proposal can be taken.
        accepted = _accept(proposals, before, needed, jnp.where(count > 0, k - count, 1))
        order = jnp.argsort(~accepted, stable=True)
        new = jnp.where(accepted[order, None], proposals[order], jnp.nan)
        new_ids, new_costs = search(points.x, new)
        ids = jnp.where(new_costs < costs, count + new_ids, ids)
        seeds = lax.dynamic_update_slice_in_dim(seeds, new, count, 0)
        count += accepted.sum(dtype=jnp.int32)
        return key, count, seeds, ids, jnp.minimum(costs, new_costs)

    # Inside `shard_map`, the loop's state must vary over the same mesh axes as these two.
    total, column = points.count(), points.x[:, 0]
    seeds = jnp.zeros_like(total, jnp.float32, (k + size, points.x.shape[1]))
    unseeded = jnp.full_like(column, -1, jnp.int32), jnp.full_like(column, jnp.inf)
    start = key, 0 * total, seeds, *unseeded
    _, _, seeds, ids, _ = lax.while_loop(lambda s: (total > 0) & (s[1] < k), add_seeds, start)
    return seeds[:k], ids


def _accept(
    proposals: jax.Array, distances: jax.Array, needed: jax.Array, room: jax.Array
) -> jax.Array:
    """Accepts in turn the proposals whose squared distance from all seeds is still as `needed`."""

    def consider(state: tuple[jax.Array, jax.Array], i: jax.Array) -> tuple[Any, jax.Array]:
        distances, room = state
        takes = (distances[i] >= jnp.maximum(needed[i], 0)) & (room > 0)
        from_it = jnp.square(proposals - proposals[i][None]).sum(-1)
        distances = jnp.where(takes, jnp.minimum(distances, from_it), distances)
        return (distances, room - takes.astype(room.dtype)), takes

    return lax.scan(consider, (distances, room), jnp.arange(len(proposals)))[1]
