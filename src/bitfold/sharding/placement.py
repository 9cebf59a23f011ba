"""Places a model's arrays, packed or not, on a mesh."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bitfold import meshes
from bitfold.errors import InputError, UsageError
from bitfold.formats import shards
from bitfold.transform.forwarding import Wrapper
from bitfold.transform.hooks.hooked import Hooked
from bitfold.transform.hooks.low_rank import LowRank
from bitfold.transform.pytrees.trees import as_pytree, first_occurrences, flatten, places

T = TypeVar("T")
Rule = PartitionSpec | Mapping[str, PartitionSpec] | Callable[[str, Any], PartitionSpec | None]


def shard(model: T, specs: Rule, mesh: Mesh | None = None) -> T:
    """Returns an array, a `QArray` or a whole model, spread over `mesh` or else the active one.

    `specs` is one `PartitionSpec` for every array, a dict of them by path, or a function of a path
    and its array. Arrays that get none are replicated. For a `QArray`, a spec is that of its float
    values. If it would cut a group, the output features are split instead.
    """
    mesh = jax.sharding.get_mesh() if mesh is None else mesh
    if mesh.empty:
        raise InputError("There is no mesh. Pass mesh=, or call this within jax.set_mesh.")
    tree = as_pytree(model)
    skeleton, arrays, _ = flatten(tree)
    prefix = "model." if isinstance(model, Wrapper) else ""
    paths = [place.path.removeprefix(prefix) for place in places(tree)]
    if isinstance(specs, Mapping) and (unknown := specs.keys() - paths):
        raise InputError(f"specs has {min(unknown)!r}. Use the model's paths, as {paths[:3]}.")

    firsts = first_occurrences(arrays)
    chosen: dict[int, PartitionSpec] = {}
    for path, first in zip(paths, firsts, strict=True):
        spec = specs.get(path) if isinstance(specs, Mapping) else specs
        spec = spec(path, arrays[first]) if callable(spec) else spec
        if not isinstance(spec, PartitionSpec | None):
            raise UsageError(f"specs gives {spec!r} for {path}. Give a PartitionSpec, or None.")
        if spec is not None:
            chosen.setdefault(first, spec)
    placed = {}
    for first in dict.fromkeys(firsts):
        try:
            sharding = NamedSharding(mesh, chosen.get(first, PartitionSpec()))
            placed[first] = put(arrays[first], sharding)
        except ValueError as error:
            raise InputError(f"Cannot shard {paths[first]}: {error}") from None
    return skeleton.build([placed[first] for first in firsts])


def put(array: Any, sharding: NamedSharding) -> Any:
    """Shards one of a model's arrays. Hooks' own arrays, such as LoRA factors, are replicated."""
    if not isinstance(array, Hooked):
        return shards.put(array, sharding)
    weight, whole = shards.put(array.weight, sharding), sharding.update(spec=PartitionSpec())
    if weight.pitch != array.pitch:  # The hook's arrays do not have the new padding.
        if not isinstance(array, LowRank):
            raise InputError(f"It has {array.addition}. Shard the model before adding them.")
        array = LowRank.of(weight, *map(meshes.gathered, array.factors()))
    additions = dataclasses.replace(array, weight=None)  # type: ignore[arg-type]
    additions = jax.tree.map(lambda x: meshes.put(x, whole), additions)
    return dataclasses.replace(additions, weight=weight)
