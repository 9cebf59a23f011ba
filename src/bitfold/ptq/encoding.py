"""Packs one weight with the help of its statistics, and says what that costs."""

import bisect
import collections
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat.runtime import untuned_jit
from bitfold.errors import InputError
from bitfold.formats.arrays import Arrays
from bitfold.formats.channels import activations_in_stored_basis
from bitfold.formats.format import Format
from bitfold.formats.packing import (
    as_matrices,
    check_range,
    choose_scales,
    encode_columns,
    encode_in_pieces,
    largest_sizes,
    matrix_sizes,
    normalize,
    pack,
)
from bitfold.formats.qarray import QArray, assemble
from bitfold.formats.tiers import Tiered
from bitfold.ops.lookup import take_columns
from bitfold.ptq import tiering
from bitfold.ptq.budget import Sensitivity
from bitfold.ptq.channel_scales import channel_energy, choose_channel_scales, importance
from bitfold.ptq.cholesky import factor_inputs, predicted_cost
from bitfold.ptq.gptq import Feedback
from bitfold.ptq.placement import (
    DEVICE_PIECE,
    Matrix,
    diagonal_of,
    has_room,
    is_on_device,
    spare_bytes,
)
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.statistics import (
    MAX_INPUTS,
    StackPrior,
    StackStatistics,
    Statistics,
    moved,
    statistics_bytes,
)
from bitfold.ptq.threads import for_each
from bitfold.ptq.tiering import Tier
from bitfold.transform.planning import Outcome, Target, naming

T = TypeVar("T")
UNREACHED = "not reached by calibration"
TOO_WIDE = f"not calibrated, since it has over {MAX_INPUTS} inputs"
SINGULAR = "rounded without GPTQ, since its statistics could not be factored"
_ERROR_SAMPLE = 128  # Columns.
# On an accelerator, GPTQ needs room for so many copies of a Hessian, and of a piece in float32.
_HESSIAN_COPIES, _PIECE_COPIES = 4, 6


def encode_all(
    targets: Mapping[str, Target],
    formats: Mapping[str, Format | tuple[Tier, ...]],
    method: str,
    found: Mapping[str, StackStatistics | None],
    steps: StepCounter | None = None,
) -> dict[str, Outcome]:
    """Encodes the targets that `formats` names, a few at a time."""

    def one(path: str, own: StackStatistics | None) -> Outcome:
        return encode(path, targets[path], formats[path], method, own)

    return _for_each_weight(one, targets, {path: found[path] for path in formats}, steps)


def sensitivities(
    targets: Mapping[str, Target],
    method: str,
    found: Mapping[str, StackStatistics],
    share: float = 1.0,
    channels: str = "rotated",
) -> dict[str, Sensitivity]:
    """Predicts the loss that such `channels` add, for each unit of relative squared error.

    `found` comes from this `share` of the data that the weights will be encoded with.
    """
    # Statistics without gradients are in other units, so they are ignored if others have gradients.
    best = any(s.has_gradients for own in found.values() for s in own.values())

    def one(path: str, stack: StackStatistics) -> Sensitivity:
        own = {i: s for i, s in stack.items() if s.has_gradients == best and s.is_finite()}
        matrices = as_matrices(np.asarray(targets[path].weight), targets[path].axes)
        whole = sum(of_matrix(matrices[index], statistics) for index, statistics in own.items())
        whole *= len(stack) / max(len(own), 1)
        # Other tools hold plain formats, and no tiers.
        if not (
            whole
            and channels == "rotated"
            and tiering.can_have_tiers(targets[path], next(iter(own.values())))
        ):
            return Sensitivity(whole)
        sizes = tiering.tier_sizes(own[0])
        costs = tiering.for_each_tier(lambda _, *tier: of_matrix(*tier), matrices[0], own[0], sizes)
        tiers = list(zip(sizes, costs[0], strict=True))
        return Sensitivity(whole, tiers if tiering.is_worth_it(whole, tiers) else ())

    of_matrix = functools.partial(_sensitivity, Format(channels=channels), method, share)
    return _for_each_weight(one, targets, found)


def _for_each_weight(
    function: Callable[[str, Any], T],
    targets: Mapping[str, Target],
    found: Mapping[str, StackStatistics | None],
    steps: StepCounter | None = None,
) -> dict[str, T]:
    """Calls `function` with each weight's statistics, which go to an accelerator that has room."""
    sizes = {path: _working_bytes(targets[path], own) for path, own in found.items() if own}
    fitting = {path: size for path, size in sizes.items() if has_room(size, "round a matrix")}
    # Any weights may be in work together, so the largest must fit side by side.
    totals = itertools.accumulate(sorted(fitting.values(), reverse=True))
    lanes = max(1, bisect.bisect(list(totals), spare_bytes())) if fitting else None
    results = for_each(
        lambda path: function(path, (own := found[path]) and moved(own, path in fitting)),
        sorted(found, key=lambda path: -sizes.get(path, 0)),  # So that threads end together.
        steps,
        lanes,
    )
    return {path: results[path] for path in found}


def _working_bytes(target: Target, found: StackStatistics) -> int:
    _, columns, in_features = matrix_sizes(target.weight.shape, target.axes)
    piece = min(columns * in_features, DEVICE_PIECE)
    is_there = all(is_on_device(statistics.inputs) for statistics in found.values())
    arriving = 0 if is_there else statistics_bytes(target)
    return arriving + 4 * (_HESSIAN_COPIES * in_features**2 + _PIECE_COPIES * piece)


def encode(
    path: str,
    target: Target,
    format: Format | tuple[Tier, ...],
    method: str = "rtn",
    found: StackStatistics | None = None,
) -> Outcome:
    """Packs a weight by the method of this name, or with no statistics by plain rounding."""
    with naming(path):
        if not isinstance(format, Format):
            assert found, "Tiers are chosen from statistics."
            packed, notes = _pack_tiers(target, format, method, found[0])
        elif found:
            packed, notes = _pack(target, format, method, found)
        else:
            packed = pack(target.weight, format, target.axes)
            notes = [] if found is None else [TOO_WIDE if packed.depth > MAX_INPUTS else UNREACHED]
    return Outcome(packed, _relative_error(target, packed, found or {}), "; ".join(notes))


def _sensitivity(
    format: Format, method: str, share: float, columns: np.ndarray, statistics: Statistics
) -> float:
    energy = channel_energy(columns, statistics)
    channel_scales = choose_channel_scales(columns, statistics, format, energy)
    hessian = _stored_hessian(statistics, channel_scales, format)
    squares = 1 if channel_scales is None else np.square(channel_scales, dtype="f4")
    if method == "gptq":
        cost = predicted_cost(hessian, statistics, share)
    else:
        cost = float(diagonal_of(hessian).sum())
    return float((energy / squares).mean() * cost * statistics.unit / 2)


def _pack_tiers(
    target: Target, tiers: tuple[Tier, ...], method: str, statistics: Statistics
) -> tuple[QArray, list[str]]:
    (matrix,), (axis,) = as_matrices(np.asarray(target.weight), target.axes), target.axes

    def one(index: int, columns: np.ndarray, own: Statistics) -> tuple[QArray, list[str]]:
        part = Target(np.moveaxis(columns, 1, axis), target.axes)
        return _pack(part, tiers[index].format, method, {0: own})

    results, means = tiering.for_each_tier(
        one, matrix, statistics, [tier.columns for tier in tiers]
    )
    packed, notes = zip(*results, strict=True)
    return Tiered(packed, jnp.asarray(means)), [*dict.fromkeys(itertools.chain(*notes))]


def _pack(
    target: Target, format: Format, method: str, found: StackStatistics
) -> tuple[QArray, list[str]]:
    weight = np.asarray(target.weight)
    stack, _, in_features = matrix_sizes(weight.shape, target.axes)
    if not all(statistics.is_finite() for statistics in found.values()):
        raise InputError("Its calibration activations are not finite. Check the data, or mask it.")
    matrices, results, prior = as_matrices(weight, target.axes), [], StackPrior(found)
    notes: collections.Counter[str] = collections.Counter()
    for index, columns in enumerate(matrices):
        statistics = prior.statistics(index)
        channel_scales = choose_channel_scales(columns, statistics, format)
        columns, shared = jax.device_get(normalize(columns, channel_scales, format))
        arrays, note = _encode_matrix(columns, channel_scales, format, method, statistics)
        results.append(arrays | shared | {"gains": channel_scales})
        notes[note if index in found else UNREACHED] += 1
    arrays = jax.tree.map(lambda *x: np.stack(x).reshape(*stack, *x[0].shape), *results)
    packed = assemble(arrays, format, weight.shape, target.axes, weight.dtype)
    remarks = [
        note if count == len(matrices) else f"{count} of {len(matrices)} matrices {note}"
        for note, count in notes.items()
        if note
    ]
    if (rows := min(found[i].rows for i in found if not prior.is_rare(i))) < in_features:
        remarks.append(f"calibrated on only {rows} rows, for {in_features} inputs")
    return packed, remarks


def _encode_matrix(
    columns: np.ndarray,
    channel_scales: np.ndarray | None,
    format: Format,
    method: str,
    statistics: Statistics,
) -> tuple[Arrays, str]:
    in_pieces = functools.partial(_in_pieces, columns, channel_scales, format)
    hessian = _stored_hessian(statistics, channel_scales, format)
    of_inputs = importance(diagonal_of(hessian))
    if method != "gptq":
        return in_pieces(encode_columns, of_inputs), ""
    if (inputs := factor_inputs(hessian, statistics)) is None:
        return in_pieces(encode_columns, of_inputs), SINGULAR
    del hessian

    arrays, feedback = in_pieces(choose_scales, of_inputs), Feedback(inputs, statistics, format)
    codes = feedback.round(columns, channel_scales, arrays["scales"], arrays["zeros"])
    return arrays | {"codes": codes}, ""


def _in_pieces(
    columns: np.ndarray,
    channel_scales: np.ndarray | None,
    format: Format,
    encoder: Callable[..., Arrays],
    importance: np.ndarray,
) -> Arrays:
    def encode(piece: np.ndarray) -> Arrays:
        if channel_scales is not None:
            check_range(largest_sizes(piece, axis=0) / channel_scales.astype(np.float32), format)
        return encoder(piece, channel_scales, importance, format)

    return encode_in_pieces(encode, columns, format)


def _stored_hessian(
    statistics: Statistics, channel_scales: np.ndarray | None, format: Format
) -> Matrix:
    hessian, basis = statistics.inputs, Format(channels=format.channels)
    if channel_scales is None:
        return hessian
    if is_on_device(hessian):
        return _both_sides_in_stored_basis(hessian, channel_scales, basis)
    half = np.asarray(_activations_in_stored_basis(hessian, channel_scales, basis))
    return np.asarray(_activations_in_stored_basis(half.T, channel_scales, basis))


def _relative_error(target: Target, packed: QArray, found: StackStatistics) -> float:
    """Estimates `Weight.error` from evenly spread columns."""
    matrices = as_matrices(np.asarray(target.weight), target.axes)
    places = np.linspace(0, len(matrices) * packed.columns - 1, _ERROR_SAMPLE).astype(int)
    indices, columns = np.divmod(places, packed.columns)
    true = matrices[indices, columns].astype(np.float64)
    error = np.asarray(take_columns(packed, indices * packed.pitch + columns)) - true
    both = (np.stack([error, true]) / (np.abs(true).max() or 1)).astype(np.float32)
    sums = np.zeros(2)
    for index in found or np.unique(indices):
        if found and is_on_device(found[index].inputs):  # A mask keeps the shape the same.
            sums += np.asarray(_costs(both, found[index].inputs))[:, indices == index].sum(1)
            continue
        own = both[:, indices == index]
        flat = own.reshape(-1, own.shape[2])  # NumPy multiplies a stack slowly.
        costs = flat * (flat @ found[index].inputs if found else flat)
        sums += costs.reshape(2, -1).sum(1, dtype="f8")
    return float(np.sqrt(max(sums[0], 0) / sums[1])) if sums[1] > 0 else 0.0


@untuned_jit()
def _costs(errors: jax.Array, hessian: jax.Array) -> jax.Array:
    return (errors * jnp.matmul(errors, hessian, precision="highest")).sum(-1)


@untuned_jit(static_argnums=2)
def _both_sides_in_stored_basis(
    hessian: jax.Array, channel_scales: jax.Array, format: Format
) -> jax.Array:
    half = activations_in_stored_basis(hessian, channel_scales, format)
    return activations_in_stored_basis(half.T, channel_scales, format)


_activations_in_stored_basis = jax.jit(activations_in_stored_basis, static_argnums=2)
