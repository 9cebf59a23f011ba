"""Tensor parallelism, as in Megatron-LM (Shoeybi et al., 2019)."""

from typing import Any, TypeVar

from jax.sharding import Mesh, PartitionSpec

from bitfold.errors import InputError
from bitfold.sharding.placement import shard
from bitfold.transform.hooks.hooked import Packed

T = TypeVar("T")


def tensor_parallel(model: T, mesh: Mesh, axis: str | None, row_parallel: tuple[str, ...]) -> T:
    """Splits each `[inputs, outputs]` matrix over a mesh axis, by default the last.

    Those whose paths end in one of `row_parallel` are split by inputs, and the others by outputs.
    A stack of experts is split as each of its matrices would be.
    """
    axis = mesh.axis_names[-1] if axis is None else axis
    if axis not in mesh.axis_names:
        raise InputError(f"axis is {axis!r}. Use one of the mesh's, {mesh.axis_names}.")

    def spec(path: str, w: Any) -> PartitionSpec | None:
        if w.ndim not in (2, 3):
            return None
        inputs, outputs = w.ndim - 2, w.ndim - 1
        for dim in (inputs, outputs) if path.endswith(row_parallel) else (outputs, inputs):
            if isinstance(w, Packed) or w.shape[dim] % mesh.shape[axis] == 0:
                return PartitionSpec(*[None] * dim, axis)
        return None

    return shard(model, spec, mesh)
