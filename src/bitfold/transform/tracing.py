"""Traces a call with abstract float weights, and replays it with stand-ins for them."""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bitfold._compat import nnx
from bitfold._compat.jaxprs import Program
from bitfold._compat.tracers import replaying, varying_axes
from bitfold.errors import UsageError
from bitfold.transform.forwarding import UntraceableError
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.pytrees.trees import Skeleton, flatten
from bitfold.transform.replay import replay
from bitfold.transform.rules.calls import Unchanged
from bitfold.transform.views.uses import OVERWRITE
from bitfold.transform.views.view import View
from bitfold.transform.views.weights import AbstractWeight, Leaf, Weights

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
# Formatting a tracer, or waiting for it, raises errors of no special type.
_NEEDS_VALUES_TEXT = re.compile(r"Tracer\.__format__|method is not available on traced array")
_STREAMS = Iterator, random.Random, np.random.Generator, np.random.RandomState


class Traced(NamedTuple):
    program: Program  # Its inputs are the arrays, and then the floats.
    structure: Any  # Of `(skeleton, arrays)` of `(result, changes to NNX objects)`.
    overwritten: set[int]  # The arrays that were in variables which the call assigns.


def trace(call: Skeleton, arrays: Sequence[Any], floats: Sequence[Any] = ()) -> Traced:
    """Traces a flattened `(function, args, kwargs)`. `floats` are the values of its open ones."""
    overwritten: set[int] = set()

    def flat_call(arrays: Sequence[Any], floats: Sequence[Any]) -> tuple[Skeleton, list[Any]]:
        function, args, kwargs = tree = call.with_floats(floats).build(arrays)
        objects = flatten(tree).objects
        watch, before = nnx.Watch(objects), _contents((args, kwargs))
        passed = jax.tree.leaves((args, kwargs))
        _check_no_streams(passed)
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
        old = set(map(id, watch.overwritten(changes)))
        overwritten.update(index for index, array in enumerate(arrays) if id(array) in old)
        return flatten((result, changes), known=objects)[:2]

    try:
        with replaying(True):
            jaxpr, shapes = jax.make_jaxpr(flat_call, return_shape=True)(arrays, floats)
    except Exception as error:
        if (cause := _needs_values(error)) is None:
            raise
        raise UntraceableError(
            f"The call needs an array's value in Python ({type(cause).__name__}), so it cannot be "
            "traced. Keep that step outside: a loop of your own, or a method of a quantized "
            "module, may branch between the calls that it makes. In quantize(), `call=` can name "
            "those calls."
        ) from error
    return Traced(Program(jaxpr), jax.tree.structure(shapes), overwritten)


def run(
    call: Skeleton,
    arrays: Sequence[Any],
    weights: Weights,
    sources: Mapping[int, int],
    floats: Sequence[Any] = (),
) -> tuple[Skeleton, list[Any]]:
    """Runs a flattened `(function, args, kwargs)`, with array `i` taken from `sources[i]`, if set.

    Returns `(result, changes to NNX objects)`, flattened. A weight that is returned as it came is
    an `Unchanged` there.
    """
    views = {source: View.whole(source, leaf) for source, leaf in weights.leaves.items()}
    operands, abstract = [*arrays, *floats], list(arrays)
    for index, source in sources.items():
        operands[index], abstract[index] = views[source], float_type(weights.leaves[source])
    program, structure, overwritten = trace(call, abstract, floats)

    # Unused products still show how to pack a weight, and what its inputs are like.
    if not any(isinstance(w, AbstractWeight | Observed) for w in weights.leaves.values()):
        program = program.pruned()
    weights.programs.append(program)
    results = [
        Unchanged(result.source)
        if isinstance(result, View) and result.same_as(views[result.source])
        else weights.as_array(result, var, "return", "returned by the call")
        for result, var in zip(replay(weights, program, operands), program.outputs, strict=True)
    ]
    # NNX's transformations assign every variable, mostly the value that it had.
    assigned = {sources[index] for index in overwritten & sources.keys()}
    assigned -= {result.operand for result in results if isinstance(result, Unchanged)}
    weights.uses += [(source, OVERWRITE) for source in sorted(assigned)]
    return structure.unflatten(results)


def _needs_values(error: BaseException | None) -> BaseException | None:
    """Finds JAX's error behind one that a library has raised in its place, as Keras does."""
    while error and not (isinstance(error, _NEEDS_VALUES) or _NEEDS_VALUES_TEXT.search(str(error))):
        error = error.__cause__ or error.__context__
    return error


def _contents(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, tuple | list | dict))


def _check_no_streams(leaves: Sequence[Any]) -> None:
    """Each trace would take values from one, and each later call would repeat them."""
    for leaf in leaves:
        if isinstance(leaf, _STREAMS):
            raise UntraceableError(
                f"The call is passed a {type(leaf).__name__}, whose next values would be fixed "
                "when it is traced. Draw them first, and pass them as arrays."
            )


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


def float_type(leaf: Leaf) -> jax.ShapeDtypeStruct:
    if any(varying_axes(jax.typeof(part)) for part in jax.tree.leaves(leaf)):
        # Keeps the type that `shard_map` checks.
        return jax.eval_shape(lambda w: w.dequantize(), leaf)
    is_typed = leaf.sharding and leaf.sharding.mesh.explicit_axes
    sharding = leaf.sharding if is_typed else None
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)
