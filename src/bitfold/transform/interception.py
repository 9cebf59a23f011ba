"""The transformation: calls a float function with `QArray`s in place of some of its arrays."""

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import jax

from bitfold._compat import nnx
from bitfold._compat.runtime import clearable_cache
from bitfold._compat.tracers import fusing, is_staging, rounding
from bitfold.caller import warn
from bitfold.ops.backends.dispatch import activation_mode
from bitfold.transform import floats, recompiles, tracing
from bitfold.transform.forwarding import UntraceableError, Wrapper
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.pytrees.guards import Guard
from bitfold.transform.pytrees.trees import (
    OPEN_FLOAT,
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
_MAX_STATIC_FLOATS = 256  # The programs that one call keeps, for values of floats it cannot trace.


class _Traces(threading.local):
    count = 0


_traces = _Traces()


def intercept(function: Callable[..., Any], *, fuse: bool = True) -> Callable[..., Any]:
    """Makes a function that was written for float arrays accept `QArray`s in any of its arguments.

    Matmuls, convolutions and lookups run on the packed weights. Any other use dequantizes them,
    with a warning. The result is jitted. Arrays are traced, and Python floats too if the function
    allows it. Other arguments are static. `fuse` is as in `quantize`.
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
    skeleton, values = _opened(skeleton)
    program = _program(skeleton, report, structure)
    outcome = _run(program, leaves, values, (function, args, kwargs))
    return _finish(outcome, arrays, objects, stand_ins)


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
        # `_cached_program` decides how long a program lives, with the static arguments in its key.
        self._programs: MutableMapping[Hashable, Any] = weakref.WeakValueDictionary()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        key: Hashable
        values: Sequence[float] = ()
        if not kwargs and are_plain_arrays(args):
            key, arrays, leaves, objects = len(args), args, args, self._flat.objects
        else:
            skeleton, arrays, objects = flatten((args, kwargs), known=self._flat.objects)
            leaves, structure = jax.tree.flatten(arrays)
            skeleton, values = floats.opened(skeleton)
            key = skeleton, structure
        if (program := self._programs.get(key)) is None:
            whole = flatten((self._model, args, kwargs))
            skeleton, _ = _opened(whole.skeleton)
            program = _program(skeleton, self._report, jax.tree.structure(whole.arrays))
            self._programs[key] = program
        outcome = _run(program, [*self._leaves, *leaves], values, (self._model, args, kwargs))
        return _finish(outcome, [*self._flat.arrays, *arrays], objects, {})


class _FloatPrograms:
    """The programs of a call with open floats. Those that it cannot trace choose among them."""

    def __init__(self, call: Skeleton, report: Report | None, structure: Any) -> None:
        self._call, self._structure = call, structure
        self._is_traced: list[bool] | None = None
        self._program = functools.lru_cache(_MAX_STATIC_FLOATS)(
            lambda static: _jitted(call.with_floats(static), report, structure)
        )

    def __call__(self, leaves: Sequence[Any], values: Sequence[float]) -> Any:
        if is_staging():  # The floats are constants of the enclosing program.
            return self._program(tuple(values))(*leaves)
        if (before := self._is_traced) is not None:
            try:
                return self._run(before, leaves, values)
            except Exception:  # With other shapes, the model may need a value.
                if not any(before):
                    raise
        found = floats.traceable(self._call, self._structure.unflatten(leaves), values)
        self._is_traced = found
        try:
            return self._run(found, leaves, values)
        except Exception as error:
            if not isinstance(error, UntraceableError):  # Bad inputs say nothing about the floats.
                self._is_traced = before
            raise

    def traced(self, values: Sequence[float]) -> list[float]:
        pairs = zip(values, self._is_traced or (), strict=False)
        return [x for x, is_traced in pairs if is_traced and floats.fits_float32(x)]

    def _run(
        self, is_traced: Sequence[bool], leaves: Sequence[Any], values: Sequence[float]
    ) -> Any:
        pairs = zip(values, is_traced, strict=True)
        static = tuple([None if own and floats.fits_float32(x) else x for x, own in pairs])
        return self._program(static)(*leaves, *self.traced(values))


def _opened(call: Skeleton) -> tuple[Skeleton, list[float]]:
    """Opens the floats of a call's arguments. The function's own are its settings."""
    return floats.opened(call, call.structure.children()[0].num_leaves)


def _run(program: Any, leaves: Sequence[Any], values: Sequence[float], call: Any) -> Any:
    before = _traces.count
    outcome = program(leaves, values) if values else program(*leaves)
    if _traces.count != before and not is_staging():
        function, args, kwargs = call
        recompiles.record(function, args, kwargs, program.traced(values) if values else ())
    return outcome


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
    """Returns what `_run` takes, for a call whose arrays have this structure."""
    if _before_own_edits and (earlier := _before_own_edits.get(call.snapshots)):
        call = dataclasses.replace(call, snapshots=earlier)
    return _cached_program(call, report, structure)


@clearable_cache
def _cached_program(call: Skeleton, report: Report | None, structure: Any) -> Callable[..., Any]:
    has_floats = any(leaf is OPEN_FLOAT for leaf in call.leaves)
    return (_FloatPrograms if has_floats else _jitted)(call, report, structure)


def _jitted(call: Skeleton, report: Report | None, structure: Any) -> Callable[..., Any]:
    """Returns a function of the leaves, and then of the values of the floats that are open."""
    refusals: dict[Hashable, str] = {}  # A method that runs in Python is not traced at every call.

    # JAX would hash static arguments, and flatten each QArray, at every call.
    def intercepted(*inputs: Any) -> Any:
        if refusals and (refusal := refusals.get(tuple(map(jax.typeof, inputs)))):
            raise UntraceableError(refusal)
        count = structure.num_leaves
        try:
            outcome = _replayed(call, report, structure.unflatten(inputs[:count]), inputs[count:])
        except UntraceableError as error:
            refusals[tuple(map(jax.typeof, inputs))] = str(error)
            raise
        _traces.count += 1
        skeleton, results = outcome
        is_one_array = skeleton == _ONE_ARRAY and isinstance(results[0], jax.Array)
        return results[0] if is_one_array else outcome

    return jax.jit(intercepted)


def _replayed(
    call: Skeleton, report: Report | None, arrays: Sequence[Any], values: Sequence[Any]
) -> tuple[Skeleton, list[Any]]:
    packed = {index: array for index, array in enumerate(arrays) if isinstance(array, Packed)}
    weights = Weights(packed)
    fuses = fusing.value and (report is None or report.fuse)
    modes = {activation_mode(weight.format) for weight in packed.values()}
    with fusing(fuses), rounding(fuses and bool(modes) and "float" not in modes):
        outcome = tracing.run(call, arrays, weights, {index: index for index in packed}, values)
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
