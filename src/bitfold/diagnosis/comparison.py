"""`bitfold.compare`, and the check that `quantize` makes of its result."""

import dataclasses
import math
import operator
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import meshes
from bitfold._compat.tracers import is_traced
from bitfold.caller import warn
from bitfold.diagnosis.causes import Cause, find_causes
from bitfold.diagnosis.outputs import Example, paired, relative_error
from bitfold.errors import InputError, UsageError
from bitfold.formats.format import Format
from bitfold.formats.qarray import QArray
from bitfold.formats.tiers import map_tiers
from bitfold.printing import table
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.pytrees.trees import as_pytree, first_occurrences, flatten, map_arrays
from bitfold.transform.wrappers.quantized import Quantized, report, unwrapped

_LARGE_ERROR = 0.25
# A smaller error is notable too, if the model amplifies its worst weight's error this many times.
_AMPLIFIED, _NOTABLE_ERROR = 8, 0.05
_TIMING_SECONDS, _MIN_ROUNDS = 0.3, 3


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """What quantizing cost and gained, on some inputs. It prints as a few lines.

    Attributes:
      error: The relative RMS error of all float outputs.
      kl: The mean divergence from the float model, in nats, if the first output is logits or
        probabilities along its last axis. None if that axis has a single entry.
      top1: The share of its rows whose largest entry is the same, or None likewise.
      bytes, float_bytes: The sizes of the two models' arrays.
      seconds, float_seconds: The median times of calling the quantized model from Python, and of
        calling the jitted float one.
      causes: The weights that cost most, if they were asked for.
    """

    error: float
    kl: float | None
    top1: float | None
    bytes: int
    float_bytes: int
    seconds: float
    float_seconds: float
    causes: tuple[Cause, ...] = ()

    @property
    def speedup(self) -> float:
        return self.float_seconds / self.seconds

    def __repr__(self) -> str:
        rows = [("error", f"{self.error:.1%} of the outputs' RMS")]
        if self.kl is not None:
            rows.append(("as logits", f"KL {self.kl:.3g}, same top-1 in {self.top1:.1%}"))
        times = f"{self.seconds * 1e3:.3g} ms, from {self.float_seconds * 1e3:.3g} ms"
        rows += [
            ("size", f"{self.bytes / 1e6:.3g} MB, from {self.float_bytes / 1e6:.3g} MB"),
            ("time", f"{times}: {self.speedup:.1f} times as fast"),
            *(("cause", f"{c.path}, {c.error:.1%} alone: {c.remedy}") for c in self.causes),
        ]
        return table(rows, "<<")


def compare(
    qmodel: Any,
    model: Any,
    *args: Any,
    causes: int = 0,
    call: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Comparison:
    """Runs a quantized model and its original on the same inputs. Neither's state changes.

    Args:
        qmodel: From `quantize`, `load` or `bitfold.models`.
        model: The float model.
        *args, **kwargs: Real inputs, as the models take them.
        causes: How many of the weights that cost most to name, each with a remedy. Finding them
            runs the float model once for each packed weight.
        call: Is run as `call(model, *args, **kwargs)`, in place of calling each model.
    """
    if any(isinstance(x, Packed) for x in flatten(model).arrays):
        raise UsageError("Give the quantized model first, and its float original second.")
    if call is None and not callable(qmodel):
        raise UsageError(
            f"A {type(qmodel).__name__} cannot be called. Say how to run it, with call=."
        )
    if operator.index(causes) < 0:
        raise InputError(f"causes is {causes}. Give how many weights to name, or 0.")
    example, model = Example(call or operator.call, args, kwargs), as_pytree(model)
    actual, expected = example.outputs(qmodel), example.outputs(model)
    if not (pairs := paired(actual, expected)):
        raise UsageError("The model returns no floats. Compare its logits, with call=.")
    error = relative_error(actual, expected)
    kl, top1 = _as_logits(*pairs[0])
    # A checkpoint's own call would refuse outputs that are not finite.
    ours = example.bind_as_called(qmodel) if math.isfinite(error) else example.bind(qmodel)
    seconds, float_seconds = _median_seconds(ours, example.bind(model))
    found = find_causes(qmodel, model, example, expected, causes) if causes else ()
    sizes = _array_bytes(qmodel), _array_bytes(model)
    return Comparison(error, kl, top1, *sizes, seconds, float_seconds, found)


def has_real_values(inputs: Any) -> bool:
    """Whether the inputs hold real data: no array is abstract, and one varies and is no key."""
    arrays = flatten(inputs).arrays
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.Ref) or is_traced(x) for x in arrays):
        return False
    plain = (x for x in arrays if not isinstance(x, Packed) and jnp.issubdtype(x.dtype, np.number))
    values = (meshes.to_host(x) for x in plain if (x.dtype, x.shape[-1:]) != (np.uint32, (2,)))
    return any(x.size and (x != x.flat[0]).any() for x in values)


def check_outputs(qmodel: Quantized, model: Any, example: Example) -> None:
    """Refuses outputs that quantizing made infinite or NaN, and warns of a large error."""
    actual, expected = example.outputs(qmodel), example.outputs(model)
    if any(np.isfinite(b).all() and not np.isfinite(a).all() for a, b in paired(actual, expected)):
        raise InputError(
            "On the example, the float model's outputs are finite and the quantized model's are "
            'not. Use more bits or activations="float", or leave the weights before a log, a '
            "root or a division in float, with a format function."
        )
    error = relative_error(actual, expected)
    worst = max(report(qmodel).errors.values(), default=math.inf)
    if error < min(_LARGE_ERROR, max(_NOTABLE_ERROR, _AMPLIFIED * worst)):
        return
    remedy = "Use more bits, or calibrate with method=bitfold.gptq(batches)"
    if relative_error(example.outputs(_with_float_activations(qmodel)), expected) < error / 1.5:
        remedy = (
            "Much of that is from rounding activations that have outliers. Calibrate with "
            'method=bitfold.gptq(batches), or pass activations="float"'
        )
    amount = f"{error:.0%}" if error < 10 else "over 1000%"
    warn(
        f"On the example, the quantized model's outputs are {amount} off. {remedy}. "
        "bitfold.compare(qmodel, model, *inputs, causes=3) names the weights at fault."
    )


def _with_float_activations(qmodel: Quantized) -> Quantized:
    def unrounded(_: str, w: Any) -> Any:
        if not isinstance(w, QArray) or w.format.fixed_bits:
            return w
        return map_tiers(
            lambda t: dataclasses.replace(t, format=Format.parse(t.format, "float")), w
        )

    return Quantized(map_arrays(unrounded, qmodel.model), report(qmodel))


def _as_logits(actual: np.ndarray, expected: np.ndarray) -> tuple[float | None, float | None]:
    if expected.shape[-1:] < (2,):
        return None, None
    are_probabilities = (expected >= 0).all() and np.allclose(expected.sum(-1), 1, atol=0.01)

    def log_probabilities(y: np.ndarray) -> np.ndarray:
        y = np.log(np.maximum(y, 1e-30)) if are_probabilities else np.maximum(y, -1e30)
        return y - np.logaddexp.reduce(y, axis=-1, keepdims=True)

    ours, theirs = map(log_probabilities, (actual, expected))
    kl = (np.exp(theirs) * (theirs - ours)).sum(-1).mean()
    return float(kl), float((actual.argmax(-1) == expected.argmax(-1)).mean())


def _array_bytes(model: Any) -> int:
    arrays = flatten(unwrapped(model)).arrays
    own = (arrays[first] for first in set(first_occurrences(arrays)))
    return sum(x.nbytes for x in own if not isinstance(x, jax.Ref))


def _median_seconds(ours: Callable[[], Any], theirs: Callable[[], Any]) -> tuple[float, float]:
    """The two take turns, each with a call to warm up, so that noise falls on both alike."""
    runs: tuple[list[float], list[float]] = [], []
    while len(runs[0]) < _MIN_ROUNDS or sum(map(sum, runs)) < _TIMING_SECONDS / 2:
        for function, times in zip((ours, theirs), runs, strict=True):
            function()
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
    return statistics.median(runs[0]), statistics.median(runs[1])
