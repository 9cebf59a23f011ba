"""Traces a call with abstract float weights, and replays it with stand-ins for them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from bitfold._compat import nnx
from bitfold._compat.jaxprs import Program
from bitfold._compat.tracers import replaying, varying_axes
from bitfold.errors import UsageError
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.pytrees.trees import Skeleton, flatten
from bitfold.transform.replay import replay
from bitfold.transform.rules.calls import Unchanged
from bitfold.transform.views.uses import OVERWRITE
from bitfold.transform.views.view import View
from bitfold.transform.views.weights import AbstractWeight, Leaf, Weights

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def run(
    call: Skeleton, arrays: Sequence[Any], weights: Weights, sources: Mapping[int, int]
) -> tuple[Skeleton, list[Any]]:
    """Runs a flattened `(function, args, kwargs)`, with array `i` taken from `sources[i]`, if set.

    Returns `(result, changes to NNX objects)`, flattened. A weight that is returned as it came is
    an `Unchanged` there.
    """
    assigned: set[int] = set()

    def flat_call(*arrays: Any) -> tuple[Skeleton, list[Any]]:
        function, args, kwargs = tree = call.build(arrays)
        objects = flatten(tree).objects
        watch, before = nnx.Watch(objects), _contents((args, kwargs))
        passed = jax.tree.leaves((args, kwargs))
        _check_visible(passed, "is passed")
        result = function(*args, **kwargs)
        _check_visible(passed, "leaves")
        _check_visible(result, "returns")
        if list(map(id, _contents((args, kwargs)))) != list(map(id, before)):
            raise UsageError(
                "The call changes a list or dict that it is passed, which under jit the caller "
                "would not see. Change a copy, and return it if the caller needs it."
            )
        changes = watch.changes()
        overwritten = set(map(id, watch.overwritten(changes)))
        assigned.update(source for i, source in sources.items() if id(arrays[i]) in overwritten)
        return flatten((result, changes), known=objects)[:2]

    views = {source: View.whole(source, leaf) for source, leaf in weights.leaves.items()}
    operands, abstract = list(arrays), list(arrays)
    for index, source in sources.items():
        operands[index], abstract[index] = views[source], _float_type(weights.leaves[source])
    try:
        with replaying(True):
            jaxpr, shapes = jax.make_jaxpr(flat_call, return_shape=True)(*abstract)
    except _NEEDS_VALUES as error:
        raise UsageError(
            f"The call needs an array's value in Python ({type(error).__name__}), so it cannot be "
            "traced. If it is a method that only drives others, call it as "
            "`Model.method(qmodel, ...)`, and each inner call is intercepted."
        ) from error

    # Unused products still show how to pack a weight, and what its inputs are like.
    is_studied = any(isinstance(w, AbstractWeight | Observed) for w in weights.leaves.values())
    program = Program(jaxpr) if is_studied else Program(jaxpr).pruned()
    weights.programs.append(program)
    results = [
        Unchanged(result.source)
        if isinstance(result, View) and result.same_as(views[result.source])
        else weights.as_array(result, var, "return", "returned by the call")
        for result, var in zip(replay(weights, program, operands), program.outputs, strict=True)
    ]
    # NNX's transformations assign every variable, mostly the value that it had.
    assigned -= {result.operand for result in results if isinstance(result, Unchanged)}
    weights.uses += [(source, OVERWRITE) for source in sorted(assigned)]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _contents(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, tuple | list | dict))


def _check_visible(tree: Any, verb: str) -> None:
    """Refuses arrays inside an object that is no pytree, and so static. Callables are exempt."""
    for leaf in jax.tree.leaves(tree):
        is_opaque = not isinstance(leaf, jax.Array) and not callable(leaf)
        attributes = getattr(leaf, "__dict__", {}) if is_opaque else {}
        if any(isinstance(part, jax.Array) for part in jax.tree.leaves([*attributes.values()])):
            raise UsageError(
                f"The call {verb} arrays inside a {type(leaf).__name__}, which is not a pytree. "
                "Register it, as with jax.tree_util.register_dataclass, or use a dict."
            )


def _float_type(leaf: Leaf) -> jax.ShapeDtypeStruct:
    if any(varying_axes(jax.typeof(part)) for part in jax.tree.leaves(leaf)):
        # Keeps the type that `shard_map` checks.
        return jax.eval_shape(lambda w: w.dequantize(), leaf)
    is_typed = leaf.sharding and leaf.sharding.mesh.explicit_axes
    sharding = leaf.sharding if is_typed else None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
