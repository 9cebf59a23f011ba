"""Reads and sets the shardings of arrays, on automatic and explicit mesh axes alike."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from bitfold._compat.runtime import broadcast_from_first_process, gather_from_processes
from bitfold._compat.tracers import is_traced

P = ParamSpec("P")
T = TypeVar("T")
Axes = tuple[str, ...]  # The mesh axes that split one dimension, major first.


def sharding_of(x: Any) -> NamedSharding | None:
    """Returns the sharding of an array on several devices. A tracer shows explicit axes only."""
    sharding = getattr(jax.typeof(x) if is_traced(x) else x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1 else None


def mesh_of(tree: Any) -> Mesh | AbstractMesh | None:
    return next((s.mesh for s in map(sharding_of, jax.tree.leaves(tree)) if s), None)


def row_sharding(x: jax.Array, inner: int) -> NamedSharding | None:
    """Returns how the axes before the last `inner` are spread over devices, if that is known."""
    sharding = jax.typeof(x).sharding if is_traced(x) else x.sharding
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return None
    return NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[: x.ndim - inner]))


def axes_by_dim(spec: Iterable[Any], rank: int) -> list[Axes]:
    found = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec]
    return found + [()] * (rank - len(found))


def axes_of(x: Any) -> list[Axes]:
    sharding = sharding_of(x)
    return axes_by_dim(sharding.spec if sharding else (), x.ndim)


def without(dims: Iterable[Axes], taken: Iterable[Axes]) -> list[Axes]:
    """Drops mesh axes that are taken, since one cannot split two dimensions of an array."""
    names = {name for axes in taken for name in axes}
    return [tuple(name for name in axes if name not in names) for axes in dims]


def count_shards(mesh: Mesh | AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def to_host(x: Any) -> np.ndarray:
    """As `np.asarray`. If the array spans processes, all of them must call this."""
    return gather_from_processes(x) if spans_processes(x) else np.asarray(x)


def gathered(tree: T) -> T:
    """Returns a tree with host copies in place of its sharded arrays."""
    return jax.tree.map(lambda x: to_host(x) if sharding_of(x) else x, tree)


def spans_processes(x: Any) -> bool:
    is_concrete = isinstance(x, jax.Array) and not is_traced(x)
    return is_concrete and not x.is_fully_addressable


def write_once(write: Callable[[], None], tree: Any) -> None:
    """Calls `write`. If `tree` spans processes, only the first does, and the others wait for it."""
    if not any(map(spans_processes, jax.tree.leaves(tree))):
        return write()
    done = False
    try:
        if jax.process_index() == 0:
            write()
        done = True
    finally:
        done = broadcast_from_first_process(done)
    if not done:
        raise OSError("The first process could not write the file. See its error.")


def put(x: Any, sharding: NamedSharding | None) -> jax.Array:
    """Shards an array, traced or not. Every process gives the same values."""
    if sharding is None:
        return jax.device_put(x)
    if not is_traced(x):
        if sharding.is_fully_addressable or spans_processes(x):
            return jax.device_put(x, sharding)
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(x, sharding)
    return jax.lax.with_sharding_constraint(x, sharding)


def explicit_mesh(tree: Any) -> AbstractMesh | None:
    """Returns the mesh that a computation on these arrays would have, if it has explicit axes."""
    mesh: Any = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = mesh_of(tree)
    return mesh.abstract_mesh if mesh is not None and mesh.explicit_axes else None


def automatically(function: Callable[..., T], specs: Any, *args: Any) -> T:
    """Calls `function`, and leaves its steps for the compiler to shard.

    On explicit axes, most gathers, reshapes and sums need an `out_sharding`. There the results are
    sharded by `specs`: a tree prefix of `PartitionSpec`s, or a function of their shapes.
    """
    mesh = explicit_mesh(args)
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        if callable(specs):
            specs = specs(jax.eval_shape(lambda: automatically(function, PartitionSpec(), *args)))
        specs = jax.tree.map(lambda spec: explicit_part(mesh, spec), specs)
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def on_any_mesh(*, by_frame: bool) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Runs a function `automatically` if an argument is split over explicit axes.

    Results are replicated. With `by_frame`, those that start with the leading axes of the first
    split argument are split as that is. The function may take arguments that are not arrays.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
            leaves, structure = jax.tree.flatten((args, kwargs))
            arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
            x = next((x for x in arrays.values() if any(jax.typeof(x).sharding.spec)), None)
            if x is None:
                return function(*args, **kwargs)

            def run(arrays: dict[int, jax.Array]) -> T:
                filled = [arrays.get(*pair) for pair in enumerate(leaves)]
                args, kwargs = jax.tree.unflatten(structure, filled)
                return function(*args, **kwargs)

            def spec(y: Any) -> PartitionSpec:
                rank = max(x.ndim - 1, 1)
                is_by_frame = by_frame and y.shape[:rank] == x.shape[:rank]
                return PartitionSpec(*axes_of(x)[: rank * is_by_frame])

            specs = functools.partial(jax.tree.map, spec)
            return jax.jit(functools.partial(automatically, run, specs))(arrays)

        return wrapped

    return decorate


def with_automatic_axes(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto))


def as_seen_here(tree: T) -> T:
    """Retypes traced arrays that come from outside a region of automatic axes."""
    here = jax.sharding.get_abstract_mesh()

    def retype(x: Any) -> Any:
        mesh = mesh_of(x)
        if mesh is None or not set(mesh.explicit_axes) & set(here.auto_axes):
            return x
        return jax.sharding.reshard(x, explicit_part(here, PartitionSpec(*axes_of(x))))

    return jax.tree.map(retype, tree) if here.auto_axes else tree


def explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> NamedSharding:
    """Keeps only the explicit axes of `spec`, which are those that an array's type records."""
    others = [mesh.auto_axes, mesh.manual_axes]
    return NamedSharding(mesh, PartitionSpec(*without(axes_by_dim(spec, 0), others)))
