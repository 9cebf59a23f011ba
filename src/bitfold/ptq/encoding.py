"""Packs one weight with the help of its statistics, and says what that costs."""

import collections
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.arrays import Arrays
from bitfold.formats.channels import activations_in_stored_basis, to_stored_basis
from bitfold.formats.format import Format
from bitfold.formats.layout import to_words
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.packing import (
    as_matrices,
    check_range,
    choose_scales,
    encode_columns,
    encode_in_pieces,
    matrix_sizes,
    normalize,
    pack,
)
from bitfold.formats.qarray import QArray, assemble
from bitfold.ops.lookup import take_columns
from bitfold.ptq.channel_scales import channel_energy, choose_channel_scales, importance
from bitfold.ptq.gptq import Feedback, factor_inputs, predicted_cost
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.statistics import MAX_INPUTS, StackPrior, StackStatistics, Statistics
from bitfold.ptq.threads import for_each
from bitfold.transform.planning import Outcome, Target, naming

UNREACHED = "not reached by calibration"
TOO_WIDE = f"not calibrated, since it has over {MAX_INPUTS} inputs"
SINGULAR = "rounded without GPTQ, since its statistics could not be factored"
_WEIGHTS_AT_ONCE = 2**22
_ERROR_SAMPLE = 128  # Columns.


def encode_all(
    targets: Mapping[str, Target],
    formats: Mapping[str, Format],
    method: str,
    found: Mapping[str, StackStatistics | None],
    steps: StepCounter | None = None,
) -> dict[str, Outcome]:
    """Encodes the targets that `formats` names, a few at a time."""
    return for_each(lambda p: encode(p, targets[p], formats[p], method, found[p]), formats, steps)


def sensitivities(
    targets: Mapping[str, Target],
    method: str,
    found: Mapping[str, StackStatistics],
    share: float = 1.0,
    channels: str = "rotated",
) -> dict[str, float]:
    """Predicts the loss that such `channels` add, for each unit of relative squared error.

    `found` comes from this `share` of the data that the weights will be encoded with.
    """
    # Statistics without gradients are in other units, so they are ignored if others have gradients.
    best = any(s.has_gradients for own in found.values() for s in own.values())

    def one(path: str) -> float:
        own = {i: s for i, s in found[path].items() if s.has_gradients == best}
        total = _sensitivity(targets[path], Format(channels=channels), method, own, share)
        return total * len(found[path]) / max(len(own), 1)

    return for_each(one, found)


def encode(
    path: str,
    target: Target,
    format: Format,
    method: str = "rtn",
    found: StackStatistics | None = None,
) -> Outcome:
    """Packs a weight by the method of this name, or with no statistics by plain rounding."""
    with naming(path):
        if found:
            packed, notes = _pack(target, format, method, found)
        else:
            packed = pack(target.weight, format, target.axes)
            notes = [] if found is None else [TOO_WIDE if packed.depth > MAX_INPUTS else UNREACHED]
    return Outcome(packed, _relative_error(target, packed, found or {}), "; ".join(notes))


def _sensitivity(
    target: Target, format: Format, method: str, found: StackStatistics, share: float
) -> float:
    total = 0.0
    matrices = as_matrices(np.asarray(target.weight), target.axes)
    for index, statistics in found.items():
        if not np.isfinite(statistics.inputs).all():
            continue  # `encode` refuses it by name.
        energy = channel_energy(matrices[index], statistics)
        channel_scales = choose_channel_scales(matrices[index], statistics, format, energy)
        hessian = _stored_hessian(statistics, channel_scales, format)
        squares = 1 if channel_scales is None else np.square(channel_scales, dtype="f4")
        is_gptq = method == "gptq"
        cost = predicted_cost(hessian, statistics, share) if is_gptq else float(np.trace(hessian))
        total += (energy / squares).mean() * cost / 2
    return total


def _pack(
    target: Target, format: Format, method: str, found: StackStatistics
) -> tuple[QArray, list[str]]:
    weight = np.asarray(target.weight)
    stack, _, in_features = matrix_sizes(weight.shape, target.axes)
    if not all(np.isfinite(statistics.inputs).all() for statistics in found.values()):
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
    in_features = columns.shape[1]
    in_pieces = functools.partial(_in_pieces, columns, channel_scales, format)
    hessian = _stored_hessian(statistics, channel_scales, format)
    of_inputs = importance(np.diag(hessian))
    if method != "gptq":
        return in_pieces(encode_columns, of_inputs), ""
    if (inputs := factor_inputs(hessian, statistics)) is None:
        return in_pieces(encode_columns, of_inputs), SINGULAR
    del hessian

    arrays, feedback = in_pieces(choose_scales, of_inputs), Feedback(inputs, statistics, format)
    scales, zeros, block = arrays["scales"], arrays["zeros"], feedback.block
    step, words = max(1, _WEIGHTS_AT_ONCE // (in_features * block)) * block, []
    for start in range(0, len(columns), step):
        count = min(step, len(columns) - start)
        piece, piece_scales, piece_zeros = jax.tree.map(
            lambda x: np.pad(x[start : start + count], ((0, -count % block), (0, 0))),  # noqa: B023
            (columns, scales, zeros),
        )
        stored, steps = jax.device_get(
            _prepare(piece.astype("f4"), channel_scales, piece_scales, format)
        )
        codes = feedback.round(start, stored, steps, piece_zeros)
        words.append(np.asarray(_to_words(codes, format.bits))[:count])
    return arrays | {"codes": np.concatenate(words)}, ""


def _in_pieces(
    columns: np.ndarray,
    channel_scales: np.ndarray | None,
    format: Format,
    encoder: Callable[..., Arrays],
    importance: np.ndarray,
) -> Arrays:
    def encode(piece: np.ndarray) -> Arrays:
        if channel_scales is not None:
            check_range(piece / channel_scales[None], format)
        return encoder(piece, channel_scales, importance, format)

    return encode_in_pieces(encode, columns, format)


def _stored_hessian(
    statistics: Statistics, channel_scales: np.ndarray | None, format: Format
) -> np.ndarray:
    if channel_scales is None:
        return statistics.inputs
    half = np.asarray(_activations_in_stored_basis(statistics.inputs, channel_scales, format))
    return np.asarray(_activations_in_stored_basis(half.T, channel_scales, format))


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
        own = both[:, indices == index]
        sums += (own * (own @ found[index].inputs if found else own)).sum(axis=(1, 2), dtype="f8")
    return float(np.sqrt(max(sums[0], 0) / sums[1])) if sums[1] > 0 else 0.0


@functools.partial(jax.jit, static_argnums=3)
def _prepare(
    columns: jax.Array, channel_scales: jax.Array | None, scales: jax.Array, format: Format
) -> tuple[jax.Array, jax.Array]:
    steps = LEVEL_SETS[format.grid].decode_scales(scales)
    return to_stored_basis(columns, channel_scales, format), steps


_activations_in_stored_basis = jax.jit(activations_in_stored_basis, static_argnums=2)
_to_words = jax.jit(to_words, static_argnums=1)
