"""The rule for a model's own `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.jaxprs import Equation, Program, type_of
from bitfold.caller import warn
from bitfold.formats import shards
from bitfold.formats.qarray import QArray, column_axes
from bitfold.formats.tiers import Tiered
from bitfold.transform.rules.calls import Replay, Unchanged, mark_unchanged
from bitfold.transform.views.view import Piece, Value, View, simplify
from bitfold.transform.views.weights import Leaf, Weights


def shard_map(
    replay: Replay,
    weights: Weights,
    eqn: Equation,
    *operands: Value,
    body: Program,
    in_specs: Sequence[PartitionSpec],
    out_specs: Sequence[PartitionSpec],
    **options: Any,
) -> list[Value]:
    """Gives each device its part of a packed weight, or else all of it and a view of that part."""
    # One weight may come in twice, split in two ways, so inside each view has a leaf of its own.
    views = {place: v for place, v in enumerate(operands) if isinstance(v, View)}
    found = weights.leaves_of(operands)
    leaves = {place: found[view.source] for place, view in views.items()}
    splits = {p: _split(leaves[p], views[p], in_specs[p], options["mesh"]) for p in views}
    unchanged: dict[int, Value] = {}

    def own_shard(place: int, value: Value) -> Value:
        if place not in views:
            return value
        shape, value = type_of(body.inputs[place]).shape, value.replace(source=place, in_loop=True)
        for dim, names in enumerate(in_specs[place]):
            if shape[dim] < value.shape[dim]:
                start = 0 if splits[place] else lax.axis_index(names) * shape[dim]
                value = value.window(dim, start, shape[dim])
        return value

    def run(leaves: dict[int, Leaf], values: Sequence[Value]) -> list[jax.Array | None]:
        inner, parts = Weights(leaves), [own_shard(*pair) for pair in enumerate(values)]
        results = replay(inner, body, parts)
        for place, mark in enumerate(mark_unchanged(results, parts)):
            if isinstance(mark, Unchanged) and in_specs[mark.operand] == out_specs[place]:
                unchanged[place] = operands[mark.operand]
        arrays = [
            None if place in unchanged else inner.as_array(result, var, eqn.name)
            for place, (result, var) in enumerate(zip(results, body.outputs, strict=True))
        ]
        weights.uses += [(views[place].source, use) for place, use in inner.uses]
        weights.fusions += inner.fusions
        return arrays

    whole = PartitionSpec()
    by_leaf = {place: split or whole for place, split in splits.items()}
    if (mesh := meshes.explicit_mesh(leaves)) is not None:
        typed = jax.tree.map(lambda spec: meshes.explicit_part(mesh, spec), by_leaf)
        leaves = jax.sharding.reshard(leaves, typed)
    specs = [whole if place in views else spec for place, spec in enumerate(in_specs)]
    mapped = jax.shard_map(run, in_specs=(by_leaf, specs), out_specs=list(out_specs), **options)
    results = mapped(leaves, list(operands))
    return [unchanged.get(place, result) for place, result in enumerate(results)]


def _split(w: Leaf, view: View, spec: PartitionSpec, mesh: Any) -> Any:
    """Returns specs for the leaves of `w` that split its view as `spec` does, if there are any."""
    if not isinstance(w, QArray) or not any(spec):
        return None
    stored: list[meshes.Axes] = [()] * w.ndim
    for dim, axes in zip(view.dims, meshes.axes_by_dim(spec, 0), strict=False):
        if axes and dim and dim == simplify([Piece(dim[0].axis, 1, w.shape[dim[0].axis])]):
            stored[dim[0].axis] = axes
    stack, columns, depth = shards.parts_of(w, stored)
    is_exact = (
        not isinstance(w, Tiered)
        and sum(map(len, stored)) == sum(map(len, meshes.axes_by_dim(spec, 0)))
        and (columns, depth) == (stored[column_axes(w)[0]], stored[w.axes[0]])
        and (not columns or w.columns == w.pitch)
        and w.codes.shape[-3] % meshes.count_shards(mesh, columns) == 0
        and shards.depth_units(w) % meshes.count_shards(mesh, depth) == 0
    )
    if is_exact:
        return shards.leaf_specs(w, stack, columns, depth)
    warn(
        f"shard_map gives every device all of {w}, since {spec} does not cut it between tiles of "
        "16 columns or between groups, or its columns differ in format."
    )
    return None
