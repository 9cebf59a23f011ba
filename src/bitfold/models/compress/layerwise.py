"""A language model's statistics, gathered a layer at a time and without holding it in float."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from bitfold.io.scratch import temporary_folder
from bitfold.models.compress import corpus
from bitfold.models.compress.stand_ins import StandIns, stand_in_bytes
from bitfold.models.compress.sweeps import LayerSweeper, scratch_bytes
from bitfold.models.families.protocol import DecoderFamily
from bitfold.ptq.pipeline import Sweep
from bitfold.ptq.progress import StepCounter
from bitfold.transform.planning import Plan

_SURVEYED = 16  # Sequences.


@contextlib.contextmanager
def layerwise_statistics(
    plan: Plan, config: DecoderFamily, ids: np.ndarray | None, steps: StepCounter
) -> Iterator["LayerwiseStatistics"]:
    """Calibrates on sequences `ids` `[B, T]`, or without them on text that the model writes."""
    shape = (corpus.SEQUENCES, corpus.sequence_length(config)) if ids is None else ids.shape
    with temporary_folder(
        scratch_bytes(config, shape[0] * shape[1]) + stand_in_bytes(plan)
    ) as folder:
        yield LayerwiseStatistics(plan, config, ids, shape[0], folder, steps)


class LayerwiseStatistics:
    """The `StatisticsSource` of a language model. Its first sweep prepares for all."""

    def __init__(
        self,
        plan: Plan,
        config: DecoderFamily,
        ids: np.ndarray | None,
        sequences: int,
        folder: Path,
        counter: StepCounter,
    ) -> None:
        self._plan, self._config, self._ids, self._folder = plan, config, ids, folder
        self._sequences, self._counter = sequences, counter
        self._sweeper: LayerSweeper | None = None
        self.steps, self.warns_of_few_rows = config.layers + 1, True
        self.survey_share: float | None = min(1, _SURVEYED / sequences)

    def sweep(self, paths: Sequence[str], is_survey: bool = False) -> Sweep:
        sweeper = self._sweeper = self._sweeper or self._prepare(paths)
        yield from sweeper.sweep(_SURVEYED if is_survey else self._sequences)

    def _prepare(self, paths: Sequence[str]) -> LayerSweeper:
        """Packs the stand-ins, writes any text, and runs it forward."""
        plan, counter, ids = self._plan, self._counter, self._ids
        counter.expect(len(paths) + self._sequences * (ids is None) + self._config.layers)
        stand_ins = StandIns(plan, self._config, paths, self._folder)
        list(counter.count(stand_ins.write()))
        if ids is None:
            ids = np.stack(list(counter.count(corpus.sampled(stand_ins.whole_model()))))
        sweeper = LayerSweeper(self._config, stand_ins, paths, ids, self._folder)
        list(counter.count(sweeper.forward()))
        return sweeper
