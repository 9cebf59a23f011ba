"""Finds where the fixed step of each matrix's activations should start."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.format import lowest_codes
from bitfold.formats.qarray import QArray
from bitfold.ptq.recorder import runs
from bitfold.qat.step_sizes import Start
from bitfold.transform import interception
from bitfold.transform.hooks.observed import Observed, observing
from bitfold.transform.planning import Plan

_SAMPLE = 4096  # So many quantiles summarize a matrix's activations.
_CLIPS = np.geomspace(0.03, 1, 40)  # Shares of their extent that the levels might cover.


class _Sampler:
    """An `Observer` that keeps a sorted sample of each matrix's activations."""

    def __init__(self, weights: Sequence[QArray]) -> None:
        self._weights, self.device = weights, 0
        self.samples: dict[tuple[int, int], list[np.ndarray]] = collections.defaultdict(list)

    def product(self, key: Any, first: Any, sizes: Any, x: Any, gradient: Any) -> None:
        for start, rows in zip(first.tolist(), runs(sizes), strict=False):
            if x[rows].size:
                matrix = start // self._weights[int(key)].pitch
                self.samples[int(key), matrix].append(_quantiles(x[rows]))

    def lookup(self, key: Any, ids: Any, gradient: Any) -> None:
        pass


def calibrate_inputs(
    plan: Plan,
    packed: Mapping[str, QArray],
    bits: Mapping[str, int],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> dict[str, Start]:
    """Runs the example, and returns the start of each weight in `bits`.

    A matrix that the example does not reach starts from the others of its stack.
    """
    packed = {path: plan.placed(path, w) for path, w in packed.items()}
    sampler = _Sampler([packed[path] for path in bits])
    observed = {path: Observed.of(packed[path], sampler, key) for key, path in enumerate(bits)}
    model = plan.model({**packed, **observed})
    with observing(sampler, (model, args, kwargs)):
        jax.block_until_ready(interception.call(plan.call, (model, *args), kwargs))
    jax.effects_barrier()

    starts = {}
    for key, path in enumerate(bits):
        own = [sampler.samples[key, matrix] for matrix in range(math.prod(packed[path].stack))]
        pooled = [sample for samples in own for sample in samples]
        if not np.any(pooled) or not np.isfinite(pooled).all():
            raise InputError(
                f"The activations of {path} are not calibrated: in the example call they are "
                "absent, all zero or not finite. Pass a batch of real inputs that reaches it."
            )
        fits = [_fit(_quantiles(np.array(s if np.any(s) else pooled)), bits[path]) for s in own]
        steps, lowest = np.array(fits, np.float32).T
        starts[path] = steps, lowest
    return starts


def _quantiles(x: np.ndarray) -> np.ndarray:
    return np.sort(x, axis=None)[np.linspace(0, x.size - 1, _SAMPLE).astype(int)]


def _fit(sample: np.ndarray, bits: int) -> tuple[float, int]:
    """Returns the step and lowest code that round a sorted sample with the least squared error."""
    x, allowed, top = sample.astype(np.float64), lowest_codes(bits), 2**bits - 1
    low, high = min(x[0], 0), max(x[-1], 0)
    balanced = np.array([math.floor(top * low / (high - low)), math.ceil(top * low / (high - low))])

    def error(candidate: tuple[float, int]) -> float:
        step, lowest = candidate
        return np.square(x - step * np.clip(np.round(x / step), lowest, lowest + top)).sum()

    candidates = [
        (clip * max(high / max(lowest + top, 1), low / min(lowest, -1)), lowest)
        for lowest in sorted({*np.clip([*balanced, -(top + 1) // 2], allowed[0], allowed[-1])})
        for clip in _CLIPS
    ]
    return min(candidates, key=error)
