"""Tensor parallelism, as in Megatron-LM (Shoeybi et al., 2019)."""

from typing import Any, TypeVar

from jax.sharding import Mesh, PartitionSpec

from bitfold.sharding.placement import shard
from bitfold.transform.hooks.hooked import Packed

T = TypeVar("T")


def tensor_parallel(model: T, mesh: Mesh, axis: str | None, row_parallel: tuple[str, ...]) -> T:
    """Splits each `[inputs, outputs]` matrix over a mesh axis, by default the last.

    Those whose paths end in one of `row_parallel` are split by inputs, and the others by outputs.
    """
    axis = mesh.axis_names[-1] if axis is None else axis
    if axis not in mesh.axis_names:
        raise ValueError(f"axis is {axis!r}. Use one of the mesh's, {mesh.axis_names}.")

    def spec(path: str, w: Any) -> PartitionSpec | None:
        for dim in () if w.ndim != 2 else (0, 1) if path.endswith(row_parallel) else (1, 0):
            if isinstance(w, Packed) or w.shape[dim] % mesh.shape[axis] == 0:
                return PartitionSpec(*[None] * dim, axis)
        return None

    return shard(model, spec, mesh)
