"""Runs any texts in a few batch shapes, so that a server can compile them all beforehand."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitfold.models.encoders.encoder import TextEncoder
from bitfold.ops.backends.dispatch import current

Shape = tuple[int, int]  # Texts, and tokens for each.

_USUAL_SHAPES, _MIN_BATCH_SHAPES = 15, 3


class _Device(NamedTuple):
    batch_shapes: tuple[Shape, ...]  # The most useful first.
    call_cost: int  # What a call costs besides its tokens, in tokens.


# A few hundred tokens keep a CPU busy, and an accelerator needs thousands.
_CPU = _Device(((8, 32), (4, 64), (16, 16), (4, 16), (4, 128), (4, 32), (16, 64), (4, 256)), 16)
_ACCELERATOR = _Device(((32, 64), (32, 256), (8, 1024), (32, 128), (16, 512), (32, 32)), 1024)


class FixedShapes:
    """A lone text of any length has a shape, padded as in `embed`. Short texts can share one."""

    def __init__(self, model: TextEncoder) -> None:
        self._model, self._preprocess = model, model.preprocess
        batches, self._call_cost = _ACCELERATOR if current().is_accelerator else _CPU
        bucket, limit = self._preprocess.bucket, self._preprocess.max_tokens
        lone = sorted({(1, bucket(2**power)) for power in range(limit.bit_length() + 1)})
        shared = list(dict.fromkeys((texts, bucket(tokens)) for texts, tokens in batches))
        self.shapes = lone + shared[: max(_MIN_BATCH_SHAPES, _USUAL_SHAPES - len(lone))]

    def __call__(self, rows: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the model's output for each encoded text, in order."""
        order, results = sorted(range(len(rows)), key=lambda index: -len(rows[index])), []
        for start, (texts, tokens) in self._plan([len(rows[index]) for index in order]):
            group = order[start : start + texts]
            batch = self._preprocess.pad([rows[index] for index in np.resize(group, texts)], tokens)
            results.append(np.asarray(self._model(*batch))[: len(group)])
        return np.concatenate(results)[np.argsort(order)]

    def _plan(self, lengths: Sequence[int]) -> Iterator[tuple[int, Shape]]:
        """Cuts descending `lengths` into the cheapest batches. Yields their starts and shapes."""
        costs: dict[int, int] = {}  # Of all texts from an index on.
        firsts: dict[int, Shape] = {}
        for start in reversed(range(len(lengths))):
            costs[start], firsts[start] = min(
                (self._call_cost + texts * tokens + costs.get(start + texts, 0), (texts, tokens))
                for texts, tokens in self.shapes
                if tokens >= lengths[start]
            )
        start = 0
        while start < len(lengths):
            yield start, firsts[start]
            start += firsts[start][0]
