"""The transformation: calls a float function with `QArray`s in place of some of its arrays."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from bitfold._compat import nnx
from bitfold._compat.tracers import fusing
from bitfold.caller import warn
from bitfold.transform import tracing
from bitfold.transform.forwarding import Wrapper
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.pytrees.trees import Skeleton, as_pytree, flatten, places
from bitfold.transform.reports import Report
from bitfold.transform.rules.calls import restore_unchanged
from bitfold.transform.views.weights import Weights

_FUSED, _UNFUSED = Report(()), Report((), fuse=False)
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
    if _before_own_edits and (earlier := _before_own_edits.get(skeleton.snapshots)):
        skeleton = dataclasses.replace(skeleton, snapshots=earlier)
    stand_ins = stand_ins or {}
    outcome, results = _intercepted(skeleton, report, [stand_ins.get(id(a), a) for a in arrays])
    result, changes = outcome.build(restore_unchanged(results, arrays), known=objects)
    for (index, name), value in changes.items():
        # NNX's transformations assign every variable, and would put the stand-in there.
        if not stand_ins or id(nnx.contents(objects[index]).get(name)) not in stand_ins:
            nnx.assign(objects[index], name, value)
    return result


@functools.partial(jax.jit, static_argnums=(0, 1))
def _intercepted(
    call: Skeleton, report: Report | None, arrays: Sequence[Any]
) -> tuple[Skeleton, list[Any]]:
    packed = {index: array for index, array in enumerate(arrays) if isinstance(array, Packed)}
    weights = Weights(packed)
    with fusing(fusing.value and (report is None or report.fuse)):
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
