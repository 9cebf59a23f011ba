"""Lets the quantizers take arrays whose sharding is part of their type."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.sharding import PartitionSpec, auto_axes, use_abstract_mesh

P = ParamSpec("P")
T = TypeVar("T")


def on_any_mesh(*, by_frame: bool) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """On an explicit mesh, leaves a function's gathers and scatters for the compiler to shard.

    Results are replicated. But `by_frame`, those that start with the leading axes of the first
    sharded argument are sharded as that is.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            leaves, structure = jax.tree.flatten((args, kwargs))
            arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
            x = next((x for x in arrays.values() if any(jax.typeof(x).sharding.spec)), None)
            if x is None:
                return function(*args, **kwargs)
            sharding = jax.typeof(x).sharding

            def run(arrays: dict[int, jax.Array]) -> T:
                filled = [arrays.get(*pair) for pair in enumerate(leaves)]
                args, kwargs = jax.tree.unflatten(structure, filled)
                return function(*args, **kwargs)

            def spec(y: Any) -> PartitionSpec:
                rank = max(x.ndim - 1, 1)
                is_by_frame = by_frame and y.shape[:rank] == x.shape[:rank]
                return PartitionSpec(*tuple(sharding.spec)[: rank * is_by_frame])

            bare = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), arrays)
            specs = jax.tree.map(spec, jax.eval_shape(run, bare))
            with use_abstract_mesh(sharding.mesh):
                return jax.jit(auto_axes(run, out_sharding=specs))(arrays)

        return wrapped

    return decorate
