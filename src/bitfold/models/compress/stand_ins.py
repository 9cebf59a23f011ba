"""The packed copy of a language model that calibration runs. It waits on disk, in layers."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from bitfold.formats.packing import packed_bytes
from bitfold.io.tensors import read_tensors, write_tensors
from bitfold.models import network
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily
from bitfold.ptq.calibration import STAND_IN, stand_in
from bitfold.transform.planning import Plan


def stand_in_bytes(plan: Plan) -> int:
    return sum(packed_bytes(w.shape, STAND_IN, axes) for w, axes in plan.targets.values())


class StandIns:
    """After `write`, has stand-ins for the weights at `paths`, and the others as they are."""

    def __init__(
        self, plan: Plan, config: DecoderFamily, paths: Sequence[str], folder: Path
    ) -> None:
        self._plan, self._folder = plan, folder
        shapes = {path: jax.ShapeDtypeStruct(plan.weights[path].shape, "float32") for path in paths}
        self._paths, self._model = set(paths), plan.model(shapes)
        params = self._model.params
        prefixes = map(config.layer_prefix, range(config.layers))
        self._parts = [[name for name in params if name.startswith(each)] for each in prefixes]
        self._parts.append(list(network.outside_layers(config, params)))

    def write(self) -> Iterator[None]:
        """Packs them, and yields after each."""
        for index, names in enumerate(self._parts):
            packed = {}
            for path in filter(self._paths.__contains__, names):
                packed[path] = stand_in(path, self._plan.targets[path])
                yield
            write_tensors(self._file(index), packed)

    def layer(self, index: int) -> Params:
        own = {name: self._model.params[name] for name in self._parts[index]}
        return own | read_tensors(self._file(index))[0]

    def outer(self) -> Params:
        """Returns the weights that belong to no layer."""
        return self.layer(len(self._parts) - 1)

    def whole_model(self) -> Any:
        params = {n: w for index in range(len(self._parts)) for n, w in self.layer(index).items()}
        return dataclasses.replace(self._model, params=params)

    def _file(self, index: int) -> Path:
        return self._folder / f"weights-{index}"
