"""Tensor parallelism for language models, as in Megatron-LM (Shoeybi et al., 2019)."""

from typing import Any

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bitfold import meshes, sharding
from bitfold.models import network
from bitfold.models.model import AnyModel, LanguageModel, unwrap
from bitfold.transform.hooks.hooked import Packed


def shard(lm: AnyModel, mesh: Mesh, axis: str | None = None) -> LanguageModel:
    """Returns a language model whose matrices are each split over a mesh axis, by default the last.

    Tables are split by vocabulary, matrices that read the states by outputs, and those that write
    to them by inputs. One that does not divide that way is split the other way.
    """
    lm, axis = unwrap(lm), mesh.axis_names[-1] if axis is None else axis
    if axis not in mesh.axis_names:
        raise ValueError(f"axis is {axis!r}. Use one of the mesh's, {mesh.axis_names}.")
    writers = tuple(f"{half.writer}.weight" for half in network.family_of(lm.config).HALVES)

    def spec(name: str, w: Any) -> PartitionSpec | None:
        for dim in () if w.ndim != 2 else (0, 1) if name.endswith(writers) else (1, 0):
            if isinstance(w, Packed) or w.shape[dim] % mesh.shape[axis] == 0:
                return PartitionSpec(*[None] * dim, axis)
        return None

    return sharding.shard(lm, spec, mesh)


def cache_sharding(lm: LanguageModel) -> NamedSharding | None:
    """Keys and values are split by head, as far as the heads divide."""
    reader = network.family_of(lm.config).HALVES[0].readers[0]
    w = lm.params[f"{network.layer_prefix(lm.config, 0)}{reader}.weight"]
    if (found := meshes.sharding_of(w)) is None:
        return None
    axes = meshes.axes_of(w)[1]
    fits = lm.config.kv_heads % meshes.count_shards(found.mesh, axes) == 0
    return found.update(spec=PartitionSpec(None, None, axes if fits else None))
