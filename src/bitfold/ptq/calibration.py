"""Gathers a whole model's statistics: each batch runs forward, and back from a random probe."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import meshes
from bitfold._compat.runtime import untuned_jit
from bitfold.caller import warn
from bitfold.errors import InputError, UsageError
from bitfold.formats.format import Format
from bitfold.formats.layout import BLOCK
from bitfold.formats.qarray import QArray
from bitfold.ptq.device_sums import recorder_for, sums_in, with_sums
from bitfold.ptq.methods import Method
from bitfold.ptq.pipeline import Sweep
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.stand_in import STAND_IN, stand_in
from bitfold.ptq.statistics import StackStatistics
from bitfold.transform import interception
from bitfold.transform.hooks.observed import Observed, observing
from bitfold.transform.planning import Plan, Target
from bitfold.transform.pytrees.trees import Skeleton, flatten


def _careful_stand_in(path: str, target: Target) -> QArray:
    """In a narrow layer, one large input would round away most of the others."""
    w = stand_in(path, target)
    is_narrow = w.depth <= 2 * BLOCK
    return dataclasses.replace(w, format=Format.parse(STAND_IN, "float")) if is_narrow else w


class WholeModelStatistics:
    """The `StatisticsSource` of a method's batches, which are arguments like the example call's."""

    survey_share: float | None = None

    def __init__(
        self,
        plan: Plan,
        method: Method,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        steps: StepCounter,
    ) -> None:
        steps.expect(operator.length_hint(method.batches))
        self._steps = steps
        self._plan, self._method, self._args, self._kwargs = plan, method, args, kwargs
        self.warns_of_few_rows = not method.is_ample

    def sweep(
        self, paths: Sequence[str], is_survey: bool = False, done: Collection[str] = ()
    ) -> Sweep:
        yield self._gather(paths)  # The stand-ins are freed before the weights are encoded.

    def _gather(self, paths: Sequence[str]) -> dict[str, StackStatistics]:
        plan, method = self._plan, self._method
        stand_ins = {p: plan.placed(p, _careful_stand_in(p, plan.targets[p])) for p in paths}
        recorder = recorder_for([[plan.targets[path] for path in paths]])
        observed = {path: recorder.observe(w) for path, w in stand_ins.items()}
        model, differentiable = plan.model(observed), True
        for seed, (batch, mask) in enumerate(self._steps.count(_batches(method))):
            recorder.mask = mask
            args, kwargs = _arguments(batch, self._args)
            skeleton, arrays, _ = flatten((plan.call, (model, *args), {**self._kwargs, **kwargs}))
            with observing(recorder, arrays):
                sums = _try_probe(skeleton, method, arrays, mask, seed) if differentiable else None
                if differentiable := sums is not None:
                    recorder.add(arrays, sums)
                del sums  # The next batch's need the room.
                if any(map(recorder.lacks_gradients, observed.values())):
                    _run(skeleton, recorder.without_gradients(arrays))
        found: dict[str, StackStatistics] = {p: recorder.take(w) for p, w in observed.items()}
        for path, stack in found.items():
            for statistics in stack.values():
                if method.shrinkage:
                    statistics.shrink(method.shrinkage)
                if path in method.emphasis:
                    statistics.inputs = statistics.inputs * method.emphasis[path]
        return found


def _try_probe(call: Skeleton, method: Method, arrays: Sequence[Any], mask: Any, seed: int) -> Any:
    try:
        sums = _probe(call, method.logits, arrays, mask, seed)
    except (NotImplementedError, TypeError, ValueError) as error:
        # If the batch itself is at fault, this raises.
        jax.eval_shape(functools.partial(_run, call), arrays)
        warn(
            "The model cannot be differentiated, so calibration weighs all activations "
            f"alike: {str(error).strip().splitlines()[0]}"
        )
        return None
    jax.effects_barrier()
    return sums


def _batches(method: Method) -> Iterator[tuple[Any, np.ndarray | None]]:
    if hasattr(method.batches, "shape"):
        raise UsageError(f"{method.name}() takes several batches. Put a single one in a list.")
    has_masks, count = method.masks is not None, 0
    masks = itertools.repeat(None) if method.masks is None else iter(method.masks)
    for count, batch in enumerate(method.batches, start=1):
        mask = next(masks, None)
        if has_masks and mask is None:
            raise InputError(f"Calibration batch {count} has no mask. Give one for each batch.")
        if mask is not None:
            mask = meshes.to_host(mask).astype(bool)
            if not any(_begins_with(leaf, mask) for leaf in jax.tree.leaves(batch)):
                raise InputError(f"No input's shape begins with that of the mask, {mask.shape}.")
            batch = jax.tree.map(functools.partial(_blank_frames, mask), batch)
        if any(_is_float(leaf) and jnp.isnan(leaf).any() for leaf in jax.tree.leaves(batch)):
            raise InputError(
                f"Calibration batch {count} is not finite. Remove its NaNs, or mask them."
            )
        yield batch, mask
    if not count:
        raise InputError("There are no calibration batches. An iterator can be used only once.")


def _arguments(batch: Any, example: tuple[Any, ...]) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    if isinstance(batch, Mapping) and not example:
        return (), batch
    if type(batch) is tuple or (isinstance(batch, tuple) and len(example) > 1):
        return batch, {}
    return (batch,), {}


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def _begins_with(leaf: Any, mask: Any) -> bool:
    return mask is not None and hasattr(leaf, "shape") and leaf.shape[: mask.ndim] == mask.shape


def _blank(mask: Any, array: Any) -> jax.Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, array.ndim)), array, 0)


def _blank_frames(mask: np.ndarray, leaf: Any) -> Any:
    """Zeroes padded frames, which may hold NaN."""
    if not (_is_float(leaf) and _begins_with(leaf, mask)):
        return leaf
    is_a_mask = leaf.ndim == mask.ndim and len(np.unique(meshes.to_host(leaf)[mask])) == 1
    return leaf if is_a_mask else _blank(mask, leaf)


def _outputs(call: Skeleton, arrays: Sequence[Any]) -> list[jax.Array]:
    results = flatten(interception.call(*call.build(arrays))).arrays
    return list(filter(_is_float, results))


def _run(call: Skeleton, arrays: Sequence[Any]) -> None:
    try:
        _outputs(call, arrays)
    except TypeError as error:
        error.add_note("A calibration batch is a tuple of the model's arguments, or the only one.")
        raise
    jax.effects_barrier()


@untuned_jit(static_argnums=(0, 1))
def _probe(call: Skeleton, logits: bool, arrays: Sequence[Any], mask: Any, seed: int) -> Any:
    """Backpropagates noise whose covariance is the Hessian of the loss at the outputs."""
    observed = {i: array for i, array in enumerate(arrays) if isinstance(array, Observed)}
    outputs, backward = jax.vjp(
        lambda observed: _outputs(call, [observed.get(i, a) for i, a in enumerate(arrays)]),
        with_sums(observed),
    )
    if not outputs:
        raise UsageError("It returns no floats. Trace its logits, with call=.")

    def noise(key: jax.Array, y: jax.Array) -> jax.Array:
        z = jax.random.normal(key, y.shape, jnp.float32)
        if logits and y.ndim and y.shape[-1] > 1:
            p = jax.nn.softmax(y.astype(jnp.float32))
            z *= jnp.sqrt(p)
            z -= p * z.sum(axis=-1, keepdims=True)
        z = (_blank(mask, z) if _begins_with(y, mask) else z).astype(y.dtype)
        return meshes.put(z, meshes.sharding_of(y)) if any(meshes.axes_of(y)) else z

    keys = jax.random.split(jax.random.key(seed), len(outputs))
    return sums_in(backward(list(map(noise, keys, outputs))))
