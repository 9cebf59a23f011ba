"""Packs one weight with the help of its statistics, and says what that costs."""

import collections
import functools
from collections.abc import Mapping

import jax
import numpy as np

from bitfold import ops
from bitfold.formats import Format, QArray, pack
from bitfold.formats.arrays import Arrays
from bitfold.formats.channels import meet_stored_basis, to_stored_basis
from bitfold.formats.layout import to_words
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.packing import (
    as_matrices,
    check_range,
    encode_columns,
    encode_in_pieces,
    matrix_sizes,
    normalize,
)
from bitfold.formats.qarray import assemble
from bitfold.ptq.feedback import Factors, factor, round_with_feedback
from bitfold.ptq.gains import channel_energy, choose_gains, importance
from bitfold.ptq.statistics import DEEPEST, STEPS, Statistics
from bitfold.ptq.threads import for_each
from bitfold.transform import Outcome, Target
from bitfold.transform.planning import naming

UNREACHED = "not reached by calibration"
TOO_DEEP = f"not calibrated, since it has over {DEEPEST} inputs"
SINGULAR = "rounded without GPTQ, since its statistics could not be factored"
# Much of what lies off a sampled Hessian's diagonal is chance, so the diagonal is raised by these
# shares of itself: for the inputs, times their number over that of the rows.
_INPUT_SHRINKAGE, _OUTPUT_SHRINKAGE = 3.0, 0.7
_WEIGHTS_AT_ONCE = 2**22
_ERROR_SAMPLE = 128  # Columns.

Found = Mapping[int, Statistics]  # By the matrix's place in its stack.


def encode_all(
    targets: Mapping[str, Target],
    formats: Mapping[str, Format | None],
    method: str,
    found: Mapping[str, Found],
) -> dict[str, Outcome]:
    """Encodes the targets in `formats`, where None is a budget's choice of float."""

    def one(path: str) -> Outcome:
        if (format := formats[path]) is None:
            return Outcome(None, note="no smaller when packed")
        return encode(path, targets[path], format, method, found.get(path))

    return for_each(one, formats)


def sensitivities(
    targets: Mapping[str, Target],
    method: str,
    found: Mapping[str, Found],
    share: float = 1.0,
    channels: str = "rotated",
) -> dict[str, float]:
    """Predicts the loss that such `channels` add, for each unit of relative squared error.

    `found` comes from this `share` of the data that the weights will be encoded with.
    """
    # Statistics without gradients are in other units, so beside those with them they say nothing.
    best = any(s.has_gradients for own in found.values() for s in own.values())

    def one(path: str) -> float:
        own = {i: s for i, s in found[path].items() if s.has_gradients == best}
        total = _sensitivity(targets[path], Format(channels=channels), method, own, share)
        return total * len(found[path]) / max(len(own), 1)

    return for_each(one, found)


def encode(
    path: str, target: Target, format: Format, method: str = "rtn", found: Found | None = None
) -> Outcome:
    """Packs a weight by the method of this name, or with no statistics by plain rounding."""
    with naming(path):
        if found:
            packed, notes = _pack(target, format, method, found)
        else:
            packed = pack(target.weight, format, target.axes)
            notes = [] if found is None else [TOO_DEEP if packed.depth > DEEPEST else UNREACHED]
    return Outcome(packed, _relative_error(target, packed, found or {}), "; ".join(notes))


def _sensitivity(target: Target, format: Format, method: str, found: Found, share: float) -> float:
    total = 0.0
    matrices = as_matrices(np.asarray(target.weight), target.axes)
    for index, statistics in found.items():
        if not np.isfinite(statistics.inputs).all():
            continue  # `encode` refuses it by name.
        gains = choose_gains(matrices[index], statistics, format)
        hessian = _stored_hessian(statistics, gains, format)
        squares = 1 if gains is None else np.square(gains, dtype="f4")
        energy = (channel_energy(matrices[index], statistics) / squares).mean()
        cost = float(np.trace(hessian))
        if method == "gptq" and (inputs := factor(hessian, share * _shrinkage(statistics))):
            cost = float(inputs.pivots.sum())
            if outputs := _output_factors(statistics):
                pivots = sum(float(factors.pivots.sum()) for factors in outputs)
                cost *= min(1, pivots / float(statistics.columns.sum()) / (1 + _OUTPUT_SHRINKAGE))
        total += energy * cost / 2
    return total


def _pack(target: Target, format: Format, method: str, found: Found) -> tuple[QArray, list[str]]:
    weight = np.asarray(target.weight)
    stack, _, depth = matrix_sizes(weight.shape, target.axes)
    if not all(np.isfinite(statistics.inputs).all() for statistics in found.values()):
        raise ValueError("Its calibration activations are not finite. Check the data, or mask it.")
    matrices, results = as_matrices(weight, target.axes), []
    notes: collections.Counter[str] = collections.Counter()
    for index, columns in enumerate(matrices):
        statistics = found.get(index)
        gains = choose_gains(columns, statistics, format)
        columns, shared = jax.device_get(normalize(columns, gains, format))
        arrays, note = _encode_matrix(columns, gains, format, method, statistics)
        results.append(arrays | shared | {"gains": gains})
        notes[note] += 1
    arrays = jax.tree.map(lambda *x: np.stack(x).reshape(*stack, *x[0].shape), *results)
    packed = assemble(arrays, format, weight.shape, target.axes, weight.dtype)
    remarks = [
        note if count == len(matrices) else f"{count} of {len(matrices)} matrices {note}"
        for note, count in notes.items()
        if note
    ]
    if (rows := min(statistics.rows for statistics in found.values())) < depth:
        remarks.append(f"calibrated on only {rows} rows, for {depth} inputs")
    return packed, remarks


def _encode_matrix(
    columns: np.ndarray,
    gains: np.ndarray | None,
    format: Format,
    method: str,
    statistics: Statistics | None,
) -> tuple[Arrays, str]:
    depth = columns.shape[1]
    if statistics is None:
        return _round_alone(columns, gains, np.ones(depth, np.float32), format), UNREACHED
    hessian = _stored_hessian(statistics, gains, format)
    arrays = _round_alone(columns, gains, importance(np.diag(hessian)), format)
    if method != "gptq":
        return arrays, ""
    if (inputs := factor(hessian, _shrinkage(statistics))) is None:
        return arrays, SINGULAR
    del hessian

    scales, zeros = arrays["scales"], arrays["zeros"]
    outputs = _output_factors(statistics)
    block = len(outputs[0].order) if outputs else min(len(columns), 64 * STEPS)
    step, words = max(1, _WEIGHTS_AT_ONCE // (depth * block)) * block, []
    for start in range(0, len(columns), step):
        count = min(step, len(columns) - start)
        piece, piece_scales, piece_zeros = jax.tree.map(
            lambda x: np.pad(x[start : start + count], ((0, -count % block), (0, 0))),  # noqa: B023
            (columns, scales, zeros),
        )
        stored, steps = jax.device_get(_prepare(piece.astype("f4"), gains, piece_scales, format))
        own = outputs and outputs[start // block : (start + step) // block]
        codes = round_with_feedback(stored, steps, piece_zeros, inputs, own, format)
        words.append(np.asarray(_to_words(codes, format.bits))[:count])
    return arrays | {"codes": np.concatenate(words)}, ""


def _round_alone(
    columns: np.ndarray, gains: np.ndarray | None, importance: np.ndarray, format: Format
) -> Arrays:
    def encode(piece: np.ndarray) -> Arrays:
        if gains is not None:
            check_range(piece / gains[None], format)
        return encode_columns(piece, gains, importance, format)

    return encode_in_pieces(encode, columns, format)


def _shrinkage(statistics: Statistics) -> float:
    return min(1.0, _INPUT_SHRINKAGE * len(statistics.inputs) / statistics.rows)


def _output_factors(statistics: Statistics) -> list[Factors] | None:
    if statistics.outputs is None or statistics.rows < statistics.outputs.shape[1]:
        return None
    factors = [factor(block, _OUTPUT_SHRINKAGE) for block in statistics.outputs]
    return [f for f in factors if f] if all(factors) else None


def _stored_hessian(statistics: Statistics, gains: np.ndarray | None, format: Format) -> np.ndarray:
    if gains is None:
        return statistics.inputs
    return np.asarray(_meet(np.asarray(_meet(statistics.inputs, gains, format)).T, gains, format))


def _relative_error(target: Target, packed: QArray, found: Found) -> float:
    """Estimates `Weight.error` from evenly spread columns."""
    matrices = as_matrices(np.asarray(target.weight), target.axes)
    places = np.linspace(0, len(matrices) * packed.columns - 1, _ERROR_SAMPLE).astype(int)
    indices, columns = np.divmod(places, packed.columns)
    true = matrices[indices, columns].astype(np.float64)
    both = np.stack(
        [np.asarray(ops.take_columns(packed, indices * packed.pitch + columns)) - true, true]
    )
    both = (both / (np.abs(true).max() or 1)).astype(np.float32)
    sums = np.zeros(2)
    for index in found or np.unique(indices):
        own = both[:, indices == index]
        sums += (own * (own @ found[index].inputs if found else own)).sum(axis=(1, 2), dtype="f8")
    return float(np.sqrt(max(sums[0], 0) / sums[1])) if sums[1] > 0 else 0.0


@functools.partial(jax.jit, static_argnums=3)
def _prepare(
    columns: jax.Array, gains: jax.Array | None, scales: jax.Array, format: Format
) -> tuple[jax.Array, jax.Array]:
    return to_stored_basis(columns, gains, format), LEVEL_SETS[format.grid].decode_scales(scales)


_meet = jax.jit(meet_stored_basis, static_argnums=2)
_to_words = jax.jit(to_words, static_argnums=1)
