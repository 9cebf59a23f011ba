"""Lays the scheduled tokens out as the arrays of a step, in one of a few shapes."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bitfold.formats.layout import ceil_div
from bitfold.models.generation.programs import Batch, Outputs
from bitfold.models.generation.scheduler import Scheduler, Sequence
from bitfold.ops.sampling import MAX_BIASES, Biases, Rows, Sampling


class Shape(NamedTuple):
    """Each costs a compilation."""

    rows: int
    width: int
    outputs: int

    @property
    def size(self) -> int:
        return self.rows * self.width


class Work(NamedTuple):
    """A sequence's part of a step: the tokens from its `computed` on, and how many steps to run."""

    tokens: list[int]
    steps: int = 1
    masks: tuple[np.ndarray, ...] = ()  # Under a constraint, those after each token of a draft.


def lay_out(
    scheduler: Scheduler, work: Mapping[Sequence, Work], shape: Shape, steps: int, vocabulary: int
) -> tuple[Batch, Outputs, dict[Sequence, range]]:
    """Returns the arrays for a run of up to `steps` steps, and each sequence's outputs."""
    limits, count = scheduler.limits, shape.outputs
    tokens, positions, lengths = np.zeros((3, shape.size), np.int32)
    slots, prefill_lengths = np.full(shape.size, -1, np.int32), np.zeros(limits.slots, np.int32)
    rows = Rows(
        settings=np.tile(np.array(Sampling.of(), np.float32), (count, 1)),
        draws=np.zeros((steps, count), np.float32),
        sequences=np.full(count, -1, np.int32),
        lengths=np.zeros(count, np.int32),
        prompt_lengths=np.zeros(count, np.int32),
        wants_logprobs=np.zeros(count, bool),
        allowed=np.full((count, ceil_div(vocabulary, 32)), 2**32 - 1, np.uint32),
    )
    outputs = Outputs(np.zeros(count, np.int32), rows, np.zeros(count, np.int32))
    by_slot = limits.snapshots is not None and shape.rows == limits.slots
    # A family's own KV cache may store padding, so an idle row points past its sequence's tokens.
    for idle in scheduler.running if by_slot else ():
        positions[idle.slot * shape.width] = idle.computed

    owned, place, output = {}, 0, 0
    for sequence, (ids, own_steps, masks) in work.items():
        job, start, end = sequence.job, sequence.computed, sequence.computed + len(ids)
        place = sequence.slot * shape.width if by_slot else place
        part = slice(place, place + len(ids))
        tokens[part], slots[part], positions[part] = ids, sequence.slot, range(start, end)
        ends = positions[part] + 1 if shape.width == 1 else end
        lengths[part] = np.maximum(ends, sequence.prefill_length)
        prefill_lengths[sequence.slot] = sequence.prefill_length

        predicting = range(max(job.first_unpredicted, start), end)
        output = part.stop - len(predicting) if count == shape.size else output
        owned[sequence] = range(output, output + len(predicting))
        for output, position in zip(owned[sequence], predicting, strict=True):
            outputs.places[output], outputs.steps[output] = place + position - start, own_steps
            _fill_row(rows, output, sequence, position + 1, own_steps)
        for row, mask in zip(owned[sequence][1:], masks, strict=False):
            rows.allowed[row] = mask
        place, output = part.stop, owned[sequence].stop

    grid, firsts = (shape.rows, shape.width), slice(None, None, shape.width)
    tokens, slots = tokens.reshape(grid), slots.reshape(grid)
    batch = Batch(
        tokens, slots, positions[firsts], lengths[firsts], scheduler.tables, prefill_lengths
    )
    return batch, outputs, owned


def lay_out_biases(owned: Mapping[Sequence, range], shape: Shape) -> Biases:
    size = shape.outputs, MAX_BIASES
    biases = Biases(np.zeros(size, np.int32), np.zeros(size, np.float32))
    for sequence, outputs in owned.items():
        if sequence.job.biases:
            biases.ids[outputs], biases.values[outputs] = sequence.job.biases
    return biases


def _fill_row(rows: Rows, row: int, sequence: Sequence, length: int, steps: int) -> None:
    """Asks for the token that follows the sequence's first `length`."""
    job = sequence.job
    rows.sequences[row], rows.lengths[row] = sequence.slot, length
    rows.prompt_lengths[row], rows.wants_logprobs[row] = len(job.prompt), job.top is not None
    if length < len(job.prompt):  # The prompt is being scored, so only its own token is allowed.
        word, bit = divmod(int(job.prompt[length]), 32)
        rows.allowed[row], rows.allowed[row, word] = 0, 1 << bit
        return
    rows.settings[row], rows.draws[:steps, row] = job.sampling, job.draws(length, steps)
    if job.allowed is not None:
        rows.allowed[row] = job.allowed
