"""Spreads a packed array over a mesh, as a float one of its shape would be."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from bitfold import meshes
from bitfold._compat.tracers import is_traced
from bitfold.errors import InputError
from bitfold.formats.arrays import array_specs
from bitfold.formats.channels import ROTATED_BLOCK
from bitfold.formats.format import group_size
from bitfold.formats.layout import BLOCK
from bitfold.formats.qarray import QArray, arrays_of, column_axes
from bitfold.formats.tiers import Tiered, tiers_of
from bitfold.meshes import Axes


def leaf_specs(w: QArray, stack: Sequence[Any], columns: Any, depth: Any) -> Any:
    """Returns `w` with a `PartitionSpec` for each leaf, given the mesh axes of its three parts."""
    specs: dict[str, Any] = {
        name: PartitionSpec(
            *stack, columns if spec.per_column else None, depth if spec.runs_along_depth else None
        )
        for name, spec in array_specs(w.format, w.depth).items()
        if getattr(w, name) is not None
    }
    return dataclasses.replace(w, **specs)


def depth_units(w: QArray) -> int:
    """Returns into how many equal parts the depth can be cut, between blocks and groups."""
    group = group_size(w.format, w.depth)
    block = ROTATED_BLOCK if w.format.channels == "rotated" else BLOCK
    unit = math.lcm(block, group if group < w.depth else 1)
    return 1 if w.depth % unit else w.depth // unit


def parts_of(w: QArray, dims: Sequence[Axes]) -> tuple[list[Axes], Axes, Axes]:
    """Turns mesh axes for each dimension into those for the stack, the columns and the depth."""
    flattened = column_axes(w), w.axes
    columns, depth = (tuple(name for dim in own for name in dims[dim]) for own in flattened)
    return list(dims[: len(w.stack)]), columns, depth


def put(w: Any, sharding: NamedSharding | None) -> Any:
    """Shards an array, packed or not.

    If the input features cannot be cut so finely, the columns are split instead, and padded.
    """
    if sharding is None:
        return w
    if not isinstance(w, QArray):
        return meshes.put(w, sharding)
    if isinstance(w, Tiered):
        means = meshes.put(w.means, sharding.update(spec=PartitionSpec()))
        return Tiered([put(tier, sharding) for tier in w.tiers], means)
    if len(sharding.spec) > w.ndim:
        raise InputError(f"{sharding.spec} has more entries than {w} has dimensions.")
    stack, columns, depth = parts_of(w, meshes.axes_by_dim(sharding.spec, w.ndim))
    while depth_units(w) % meshes.count_shards(sharding.mesh, depth):
        columns, depth = (*columns, depth[-1]), depth[:-1]
    w = _padded(w, meshes.count_shards(sharding.mesh, columns))
    specs = leaf_specs(w, stack, columns, depth)
    return jax.tree.map(lambda leaf, spec: meshes.put(leaf, sharding.update(spec=spec)), w, specs)


def put_like(w: Any, like: Any) -> Any:
    """Gives `w` the sharding of `like`, an array of the same shape. Either may be packed."""
    if (sharding := meshes.sharding_of(like)) is None:
        return w
    if isinstance(like, QArray) and isinstance(w, QArray):  # Tiles may split where floats cannot.
        *stack, columns, depth, _ = meshes.axes_of(tiers_of(like)[0].codes)
        own = dict(enumerate(stack)) | {column_axes(like)[0]: columns, like.axes[0]: depth}
        sharding = sharding.update(spec=PartitionSpec(*map(own.get, range(like.ndim))))
    if isinstance(sharding.mesh, AbstractMesh):  # As from `jax.eval_shape`.
        if jax.sharding.get_mesh().empty:
            raise InputError("`like` is sharded, but names no devices. Use jax.set_mesh.")
        sharding = sharding.update(mesh=jax.sharding.get_mesh())
    return put(w, sharding)


def specs_without_padding(w: QArray, sharding: NamedSharding) -> Any:
    """Returns a spec for each leaf, replicating the parts that `sharding` does not divide."""
    stack, columns, depth = parts_of(w, meshes.axes_by_dim(sharding.spec, w.ndim))
    columns, depth = (
        () if units % meshes.count_shards(sharding.mesh, axes) else axes
        for axes, units in ((columns, w.codes.shape[-3]), (depth, depth_units(w)))
    )
    return leaf_specs(w, stack, columns, depth)


def _padded(w: QArray, shards: int) -> QArray:
    if not (missing := -w.codes.shape[-3] % shards):
        return w
    margins = [(0, 0)] * len(w.stack) + [(0, missing), (0, 0), (0, 0)]

    def pad(leaf: Any) -> Any:
        if is_traced(leaf):
            return jnp.pad(leaf, margins)
        return np.pad(meshes.to_host(leaf), margins)

    return dataclasses.replace(w, **jax.tree.map(pad, arrays_of(w, per_column=True)))
