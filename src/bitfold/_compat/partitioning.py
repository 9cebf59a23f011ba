"""Tells XLA how a kernel call splits over devices. It would gather every operand otherwise."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from bitfold._compat.tracers import exporting
from bitfold.caller import warn

_MeshAxes = tuple[str, ...]
Labels = Sequence[str | None]  # For each dimension of an array.
Splits = Mapping[str | None, _MeshAxes]  # By label.

on_one_device = jax.make_user_context(False)  # True in what `partitioned` runs on a shard.

_GATHERED = (
    "A packed weight is split where its kernel cannot follow, so every call gathers it. "
    "Place it with bitfold.shard."
)


def may_split() -> bool:
    """Whether the compiler might spread what is being traced over devices."""
    is_whole = (
        exporting.value or on_one_device.value or jax.sharding.get_abstract_mesh().manual_axes
    )
    return jax.device_count() > 1 and not is_whole


def partitioned(
    function: Callable[..., Any],
    operands: tuple[Any, ...],
    labels: Callable[[], tuple[Any, Any]],
    *,
    on_shard: Callable[..., Any] | None = None,
    weights: int = 0,
    units: Mapping[str, int] | None = None,
    follows: Mapping[Any, str] | None = None,
) -> Any:
    """Returns `function(*operands)`, computed where the operands lie. It has no derivative.

    Args:
        labels: Gives trees like the operands and the results, of `PartitionSpec`s whose entries are
            labels. Dimensions with one label are split alike, as the first operand that splits one
            has it, and those with none are never split.
        on_shard: Runs on each device in place of `function`, with the `Splits` before the operands.
        weights: So many operands, the first, stay where they are and may split in unrelated ways.
        units: For some labels, a number that their count of shards must divide.
        follows: For some labels, another that alone decides how both are split.
    """
    if not may_split():
        return function(*operands)

    @jax.jit  # A partitioned function must close over no constants.
    def whole(*operands: Any) -> Any:
        with on_one_device(True):
            return function(*operands)

    results = jax.eval_shape(whole, *operands)
    shapes = [x.shape for x in jax.tree.leaves((operands, results))]
    if any(jax.export.is_symbolic_dim(n) or n == 0 for n in itertools.chain(*shapes)):
        return whole(*operands)
    specs = jax.tree.leaves(labels())
    dims = [(*s, *[None] * (len(shape) - len(s))) for s, shape in zip(specs, shapes, strict=True)]
    sizes: dict[Any, int] = collections.defaultdict(int, units or {})
    for label, size in zip(itertools.chain(*dims), itertools.chain(*shapes), strict=True):
        sizes[label] = math.gcd(sizes[label], size)
    count, fixed = len(jax.tree.leaves(operands)), len(jax.tree.leaves(operands[:weights]))
    structure = jax.tree.structure((operands, results))

    def partition(mesh: Mesh, arriving: Any, _: Any) -> Any:
        leaves = jax.tree.leaves(arriving)
        mesh = _prime_mesh(mesh, leaves[0])
        given = [_axes_on(mesh, leaf) for leaf in leaves]
        leaders = follows or {}
        offering = [[None if label in leaders else label for label in own] for own in dims]
        splits = _choose(mesh, offering, given, sizes, fixed)
        splits.update({label: splits[leader] for label, leader in leaders.items()})
        for leaf, own, axes in zip(leaves[:fixed], dims, given, strict=False):
            kept = {name for label in own for name in splits[label]}
            if leaf.dtype == np.uint32 and not kept.issuperset(itertools.chain(*axes)):
                warn(_GATHERED)
        placed = [NamedSharding(mesh, PartitionSpec(*(splits[d] for d in own))) for own in dims]
        inputs, outputs = jax.tree.unflatten(structure, placed)

        def local(*shards: Any) -> Any:
            # The user's mesh may still be active, and its shardings mean nothing for one device.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), on_one_device(True):
                return whole(*shards) if on_shard is None else on_shard(splits, *shards)

        return mesh, local, outputs, inputs

    split = custom_partitioning(lambda *operands: whole(*operands))
    # The sharding of the codes stands for that of the whole weight. If its other arrays were linked
    # too, XLA would split replicated scales, only to gather them again.
    unlinked = [i for i, x in enumerate(jax.tree.leaves(operands)[:fixed]) if x.dtype != np.uint32]
    linked = [[None] * len(own) if i in unlinked else own for i, own in enumerate(dims)]
    rule = _rule(linked, shapes, sizes, count)
    split.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return split(*operands)


def _rule(
    dims: Sequence[Labels], shapes: Sequence[Any], sizes: Mapping[Any, int], operands: int
) -> SdyShardingRule:
    """Lets shardings pass between dimensions with one label, as their common major factor."""
    fresh = (f"own{i}" for i in itertools.count())
    inner: dict[str, Any] = {}

    def factors(label: str | None, size: int) -> Any:
        if label is None or sizes[label] == 1:
            return next(fresh)
        if size == sizes[label]:
            return label
        minor = next(fresh)
        inner.update({label: sizes[label], minor: size // sizes[label]})
        return CompoundFactor(label, minor)

    found = [ArrayMapping(*map(factors, *pair)) for pair in zip(dims, shapes, strict=True)]
    alone = {factor for mapping in found for factor in mapping if isinstance(factor, str)}
    inner = {factor: size for factor, size in inner.items() if factor not in alone}
    return SdyShardingRule(tuple(found[:operands]), tuple(found[operands:]), **inner)


def _prime_mesh(mesh: Mesh, x: Any) -> Mesh:
    """Cuts a mesh's axes into ones of prime sizes, since XLA may use only a part of one."""
    devices = mesh.devices
    if mesh.empty:  # The program's inputs lie on several meshes.
        devices = np.array(list(x.sharding.devices_indices_map((x.sharding.num_devices,) * x.ndim)))
    sizes = []
    for size in devices.shape:
        for prime in range(2, size + 1):
            while size % prime == 0:
                sizes.append(prime)
                size //= prime
    return Mesh(devices.reshape(sizes), tuple(f"axis{i}" for i in range(len(sizes))))


def _axes_on(mesh: Mesh, x: Any) -> list[_MeshAxes]:
    """Returns the axes of `mesh` along which each dimension's shards differ."""
    indices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)
    steps = {}
    for name, place in zip(mesh.axis_names, np.eye(mesh.devices.ndim, dtype=int), strict=True):
        steps[name] = [part.start or 0 for part in indices[mesh.devices[tuple(place)]]]
    moving = [sorted((-step[d], n) for n, step in steps.items() if step[d]) for d in range(x.ndim)]
    return [tuple(name for _, name in own) for own in moving]


def _choose(
    mesh: Mesh,
    dims: Sequence[Labels],
    given: Sequence[list[_MeshAxes]],
    sizes: Mapping[Any, int],
    fixed: int,
) -> dict[str | None, _MeshAxes]:
    """Gives each label the first axes that are offered for it, as far as they are free and fit."""
    splits: dict[str | None, _MeshAxes] = collections.defaultdict(tuple)
    for index, (own, offered) in enumerate(zip(dims, given, strict=False)):
        for label, axes in zip(own, offered, strict=True):
            rivals = [each for each in dims if label in each or index >= fixed]
            taken = {name for other in itertools.chain(*rivals) for name in splits[other]}
            while not taken.isdisjoint(axes) or sizes[label] % math.prod(map(mesh.shape.get, axes)):
                axes = axes[:-1]
            if label is not None and not splits[label]:
                splits[label] = axes
    return splits
