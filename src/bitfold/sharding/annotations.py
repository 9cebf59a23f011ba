"""Optional sharding annotations, after Lingvo and Praxis."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.tracers import is_traced
from bitfold.errors import InputError
from bitfold.sharding.placement import put
from bitfold.transform.hooks.hooked import Packed

T = TypeVar("T")
Entry = int | str | Sequence[int | str] | None
Annotation = Sequence[Entry] | Mapping[int | str, Sequence[Entry] | None] | None
_ACTIVE: Any = ...


def constrain(
    x: T,
    mapping: Annotation,
    mesh_axes: Sequence[str] | None = _ACTIVE,
    unconstrained: Sequence[int] | None = None,
) -> T:
    """Shards an array over the active mesh, if there is one. Values and gradients do not change.

    Args:
        mapping: An entry for each dimension: None or a negative number to replicate it, a mesh axis
            by name or number, or a list of those. A dict gives a mapping for each rank, under keys
            such as `2` or `"map_2d"`. A mapping of None leaves the array alone.
        mesh_axes: The names that numbers refer to, by default the active mesh's. With them, the
            mapping is checked even without a mesh. None leaves the array alone.
        unconstrained: Dimensions that the compiler shards. On explicit axes they stay as they are.
    """
    mesh = jax.sharding.get_abstract_mesh()
    array: Any = x if isinstance(x, Packed | jax.Array) else np.asarray(x)
    spec = partition_spec(array.ndim, mapping, mesh_axes, unconstrained)
    if spec is None or mesh.empty:
        return x
    free = [dim for dim, entry in enumerate(spec) if entry is PartitionSpec.UNCONSTRAINED]
    dims = meshes.axes_by_dim((None if dim in free else e for dim, e in enumerate(spec)), 0)
    if unknown := {name for axes in dims for name in axes} - set(mesh.axis_names):
        raise InputError(f"mesh_axes has {min(unknown)!r}, and the mesh {mesh.axis_names}.")
    for dim, axes in enumerate(meshes.without(meshes.axes_of(array), dims)):
        dims[dim] = axes if dim in free else dims[dim]
    if isinstance(array, Packed):
        spec = PartitionSpec(*meshes.without(dims, [mesh.manual_axes]))
        target = mesh if is_traced(jax.tree.leaves(array)[0]) else jax.sharding.get_mesh()
        return put(x, jax.NamedSharding(target, spec))
    return _constrain(array, tuple(dims), tuple(free))


def constrain_stages(
    tree: T, mapping: Sequence[Entry] = (-1,), mesh_axes: Sequence[str] | None = _ACTIVE
) -> T:
    """Shards each array's leading axis, its pipeline stage, by a mapping of one entry.

    The other axes are unconstrained.
    """
    if not _names(mesh_axes):
        return tree
    if len(mapping) != 1:
        raise InputError(f"mapping must have one entry, for the stages, not {list(mapping)}.")

    def one(path: Any, x: Any) -> Any:
        if not (rank := x.ndim if isinstance(x, Packed) else np.ndim(x)):
            name = jax.tree_util.keystr(path)
            raise InputError(f"tree{name} is a scalar. Give it a leading axis of stages.")
        return constrain(x, [*mapping, *[None] * (rank - 1)], mesh_axes, range(1, rank))

    return jax.tree.map_with_path(one, tree, is_leaf=lambda x: isinstance(x, Packed))


def partition_spec(
    rank: int,
    mapping: Annotation,
    mesh_axes: Sequence[str] | None = _ACTIVE,
    unconstrained: Sequence[int] | None = None,
) -> PartitionSpec | None:
    """Returns what `constrain` applies to an array of this rank, or None if that is nothing."""
    if mapping is None or not (names := _names(mesh_axes)):
        return None
    if isinstance(mapping, Mapping):
        if (key := rank if rank in mapping else f"map_{rank}d") not in mapping:
            raise InputError(f"mapping has nothing for rank {rank}. Add the key {rank} or {key!r}.")
        return partition_spec(rank, mapping[key], names, unconstrained)
    if isinstance(mapping, str) or len(mapping) != rank:
        raise InputError(f"mapping is {mapping!r}. Give a list of {rank}, one for each dimension.")
    if outside := [dim for dim in unconstrained or () if not -rank <= dim < rank]:
        raise InputError(f"unconstrained has {outside[0]}. Name one of the {rank} dimensions.")
    entries: dict[int, Any] = {dim: _axes(entry, names) for dim, entry in enumerate(mapping)}
    free = {dim % rank: PartitionSpec.UNCONSTRAINED for dim in unconstrained or ()}
    used = [name for dim in entries.keys() - free.keys() for name in entries[dim]]
    if len(set(used)) < len(used):
        raise InputError(f"mapping {mapping!r} uses a mesh axis twice. Use each at most once.")
    return PartitionSpec(*(entries | free).values())


def hashable(mapping: Any) -> Any:
    """Returns an annotation or other setting in a form that can be a static part of a layer."""
    if isinstance(mapping, Mapping):
        return _ByRank({rank: hashable(each) for rank, each in mapping.items()})
    return tuple(map(hashable, mapping)) if isinstance(mapping, list | tuple) else mapping


class _ByRank(dict[Any, Any]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _names(mesh_axes: Sequence[str] | None) -> Sequence[str] | None:
    return jax.sharding.get_abstract_mesh().axis_names if mesh_axes is _ACTIVE else mesh_axes


def _axes(entry: Any, names: Sequence[str]) -> meshes.Axes:
    if isinstance(entry, list | tuple):
        return tuple(name for part in entry for name in _axes(part, names))
    if isinstance(entry, str) and entry in names:
        return (entry,)
    if entry is None or (not isinstance(entry, str) and operator.index(entry) < 0):
        return ()
    if isinstance(entry, str) or entry >= len(names):
        raise InputError(f"mapping has {entry!r}. Use a name or an index of {tuple(names)}.")
    return (names[entry],)


@jax.jit(static_argnums=(1, 2))
def _constrain(x: Any, dims: tuple[meshes.Axes, ...], free: tuple[int, ...]) -> Any:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.explicit_axes:
        x = jax.sharding.reshard(x, meshes.explicit_part(mesh, PartitionSpec(*dims)))
    if not mesh.auto_axes:
        return x
    others = meshes.without(dims, [mesh.explicit_axes, mesh.manual_axes])
    entries = (PartitionSpec.UNCONSTRAINED if d in free else axes for d, axes in enumerate(others))
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*entries))
