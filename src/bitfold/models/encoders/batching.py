"""Runs texts of any number and length in a fixed set of batch shapes, with little padding.

Each shape is compiled once, and a server compiles them all beforehand.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from bitfold.models.encoders.encoder import TextEncoder
from bitfold.models.inputs.texts import TextPreprocessor
from bitfold.ops.backends import cpu
from bitfold.ops.backends.dispatch import current

Shape = tuple[int, int]  # Texts, and tokens for each.

# The tokens in a full batch. A few hundred keep a CPU busy, and an accelerator needs thousands.
_TOKENS_PER_THREAD, _MIN_CPU_TOKENS, _ACCELERATOR_TOKENS = 256, 512, 8192
# Lengths between the powers of two. On an accelerator, padding costs less than their compilation.
_CPU_LENGTHS = 24, 48, 96, 192, 384, 768
_QUARTER_BATCH_LENGTHS = 16, 32, 64


def batch_shapes(preprocess: TextPreprocessor) -> list[Shape]:
    """Returns a full batch for each length, and smaller ones for a few texts or a lone text."""
    limit, budget, between = preprocess.max_tokens, _ACCELERATOR_TOKENS, set()
    if not current().is_accelerator:
        budget = max(_MIN_CPU_TOKENS, _TOKENS_PER_THREAD * cpu.threads())
        between = {length for length in _CPU_LENGTHS if length < limit}
    powers = {preprocess.bucket(2**power) for power in range(limit.bit_length() + 1)}
    full = {(max(1, budget // length), length) for length in powers | between}
    quarters = {(budget // 4 // n, n) for n in powers.intersection(_QUARTER_BATCH_LENGTHS)}
    return sorted(full | quarters | {(1, length) for length in powers})


def run_batches(model: TextEncoder, rows: Sequence[np.ndarray]) -> np.ndarray:
    """Returns the model's output for each encoded text, in order."""
    return np.stack(outputs_of(model, rows))


def outputs_of(model: TextEncoder, rows: Sequence[np.ndarray]) -> list[np.ndarray]:
    """As `run_batches`, for outputs whose shape may depend on the padding."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    lengths, results = [len(rows[index]) for index in order], list[np.ndarray]()
    for start, (texts, tokens) in _plan(lengths, batch_shapes(model.preprocess)):
        group = order[start : start + texts]
        batch = model.preprocess.pad([rows[index] for index in np.resize(group, texts)], tokens)
        results.extend(np.asarray(model(*batch))[: len(group)])
    return [results[place] for place in np.argsort(order)]


def _plan(lengths: Sequence[int], shapes: Sequence[Shape]) -> Iterator[tuple[int, Shape]]:
    """Cuts descending `lengths` into batches, and yields their starts and shapes.

    Shorter texts fill up a batch of longer ones, so only the last batch has spare rows.
    """
    start, shapes = 0, sorted(shapes, key=lambda shape: (shape[1], -shape[0]))
    while (left := len(lengths) - start) > 0:
        full, *others = (shape for shape in shapes if shape[1] >= lengths[start])
        shape = min([full, *(each for each in others if left <= each[0])], key=math.prod)
        yield start, shape
        start += shape[0]
