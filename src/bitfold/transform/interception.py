"""The transformation: calls a float function with `QArray`s in place of some of its arrays."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import jax

from bitfold._compat import nnx
from bitfold._compat.runtime import clearable_cache
from bitfold._compat.tracers import fusing, rounding
from bitfold.caller import warn
from bitfold.ops.backends.dispatch import activation_mode
from bitfold.transform import tracing
from bitfold.transform.forwarding import Wrapper
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.pytrees.guards import Guard
from bitfold.transform.pytrees.trees import (
    Flat,
    Skeleton,
    are_plain_arrays,
    as_pytree,
    flatten,
    places,
)
from bitfold.transform.reports import Report
from bitfold.transform.rules.calls import restore_unchanged
from bitfold.transform.views.weights import Weights

_FUSED, _UNFUSED = Report(()), Report((), fuse=False)
_ONE_ARRAY = Skeleton(jax.tree.structure((0, {})), (None,))  # A result with no changes beside it.
# What a call does to its own static objects, such as counting its calls, is no reason to trace it
# again. This gives the snapshots from before such a call, by those from after it.
_before_own_edits: dict[Any, Any] = {}


def intercept(function: Callable[..., Any], *, fuse: bool = True) -> Callable[..., Any]:
    """Makes a function that was written for float arrays accept `QArray`s in any of its arguments.

    Matmuls, convolutions and lookups run on the packed weights. Any other use dequantizes them,
    with a warning. The result is jitted, with every argument that is not an array static. `fuse` is
    as in `quantize`.
    """
    tree = as_pytree(function)

    @functools.wraps(function, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        stand_ins: dict[int, Any] = {}

        def opened(x: Any) -> Any:  # A student's weights are rounded here as in its own calls.
            own = x._bitfold_stand_ins() if isinstance(x, Wrapper) else {}
            stand_ins.update(own)
            return x.model if own else x

        models = (x for x in (tree, *args, *kwargs.values()) if isinstance(x, Wrapper))
        fuses = fuse and all(getattr(x, "_bitfold_report", _FUSED).fuse for x in models)
        args, kwargs = tuple(map(opened, args)), {name: opened(x) for name, x in kwargs.items()}
        return call(tree, args, kwargs, None if fuses else _UNFUSED, stand_ins)

    return intercepted


def call(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    report: Report | None = None,
    stand_ins: Mapping[int, Any] | None = None,
) -> Any:
    """Calls `function` through the replay. What `report` says already is not warned about.

    `stand_ins` has what to run in place of some arrays, by their `id`.
    """
    skeleton, arrays, objects = flatten((function, args, kwargs))
    stand_ins = stand_ins or {}
    leaves, structure = jax.tree.flatten([stand_ins.get(id(a), a) for a in arrays])
    return _finish(_program(skeleton, report, structure)(*leaves), arrays, objects, stand_ins)


class Caller:
    """Calls one model as `call` does, but flattens it again only when it has changed."""

    def __init__(self, report: Report) -> None:
        self._report, self._misses = report, 0
        self._known: _KnownModel | None = None

    def __call__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if (known := self._known) is not None and known.guard.holds(model):
            self._misses = 0
            return known(args, kwargs)
        self._known, self._misses = None, self._misses + 1
        # A guard is dear to make. A model that is called once gets none, and one that changes at
        # every call gets ever fewer.
        if self._misses > 1 and self._misses.bit_count() == 1:
            guard, flat = Guard(model), flatten(model)
            if guard.covers(flat):
                self._known = _KnownModel(model, guard, flat, self._report)
        return call(model, args, kwargs, self._report)


class _KnownModel:
    """A flattened model, and its program for each kind of arguments."""

    def __init__(self, model: Any, guard: Guard, flat: Flat, report: Report) -> None:
        self.guard, self._model, self._flat, self._report = guard, model, flat, report
        self._leaves = jax.tree.leaves(flat.arrays)
        # `_jitted` decides how long a program lives, with the static arguments in its key.
        self._programs: MutableMapping[Hashable, Any] = weakref.WeakValueDictionary()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        key: Hashable
        if not kwargs and are_plain_arrays(args):
            key, arrays, leaves, objects = len(args), args, args, self._flat.objects
        else:
            skeleton, arrays, objects = flatten((args, kwargs), known=self._flat.objects)
            leaves, structure = jax.tree.flatten(arrays)
            key = skeleton, structure
        if (program := self._programs.get(key)) is None:
            whole = flatten((self._model, args, kwargs))
            program = _program(whole.skeleton, self._report, jax.tree.structure(whole.arrays))
            self._programs[key] = program
        return _finish(program(*self._leaves, *leaves), [*self._flat.arrays, *arrays], objects, {})


def _finish(
    outcome: Any, arrays: Sequence[Any], objects: Sequence[Any], stand_ins: Mapping[int, Any]
) -> Any:
    """Returns the result of a program's call, and makes its changes to NNX objects."""
    if type(outcome) is not tuple:
        return outcome
    skeleton, results = outcome
    result, changes = skeleton.build(restore_unchanged(results, arrays), known=objects)
    for (index, name), value in changes.items():
        # NNX's transformations assign every variable, and would put the stand-in there.
        if not stand_ins or id(nnx.contents(objects[index]).get(name)) not in stand_ins:
            nnx.assign(objects[index], name, value)
    return result


def _program(call: Skeleton, report: Report | None, structure: Any) -> Callable[..., Any]:
    """Returns a jitted function of the leaves of the call's arrays, which have this structure."""
    if _before_own_edits and (earlier := _before_own_edits.get(call.snapshots)):
        call = dataclasses.replace(call, snapshots=earlier)
    return _jitted(call, report, structure)


@clearable_cache
def _jitted(call: Skeleton, report: Report | None, structure: Any) -> Callable[..., Any]:
    # JAX would hash static arguments, and flatten each QArray, at every call.
    def intercepted(*leaves: Any) -> Any:
        skeleton, results = outcome = _replayed(call, report, structure.unflatten(leaves))
        is_one_array = skeleton == _ONE_ARRAY and isinstance(results[0], jax.Array)
        return results[0] if is_one_array else outcome

    return jax.jit(intercepted)


def _replayed(
    call: Skeleton, report: Report | None, arrays: Sequence[Any]
) -> tuple[Skeleton, list[Any]]:
    packed = {index: array for index, array in enumerate(arrays) if isinstance(array, Packed)}
    weights = Weights(packed)
    fuses = fusing.value and (report is None or report.fuse)
    modes = {activation_mode(weight.format) for weight in packed.values()}
    with fusing(fuses), rounding(fuses and bool(modes) and "float" not in modes):
        outcome = tracing.run(call, arrays, weights, {index: index for index in packed})
    if call.snapshots and (now := flatten(call.build(arrays)).skeleton.snapshots) != call.snapshots:
        _before_own_edits[now] = call.snapshots

    named = report.weights if report else ()
    misses = {
        source: miss
        for source, use in weights.uses
        if (miss := use.miss(packed[source].axes))
        and not isinstance(packed[source], Observed)  # While calibrating, the report will say it.
        and not any(w.shape == packed[source].shape and miss in w.note for w in named)
    }
    if misses:
        source, miss = next(iter(misses.items()))
        _, _, path = places(call.build(arrays))[source].path.partition(".")
        name = f"{path} {packed[source].shape}".lstrip()
        others = f" and {len(misses) - 1} more" if len(misses) > 1 else ""
        warn(
            f"This call dequantizes weight {name}{others} every time ({miss}). Quantize with a "
            "`call=` that covers it, or leave the weight in float."
        )
    return outcome
