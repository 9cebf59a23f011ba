"""The packed copy of a language model that calibration runs. It waits on disk, in layers."""

import dataclasses
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import jax

from bitfold.io.tensors import read_tensors, write_tensors
from bitfold.models import network
from bitfold.models.families.building_blocks import Params
from bitfold.ptq.stand_in import stand_in
from bitfold.transform.planning import Plan


class StandIns:
    """Packs stand-ins for the weights at `paths`, and leaves the others as they are.

    Attributes:
      parts: The names of each layer's weights, and last those of the weights outside the layers.
    """

    def __init__(
        self, plan: Plan, paths: Collection[str], folder: Path, count: Callable[..., Iterator[str]]
    ) -> None:
        shapes = {path: jax.ShapeDtypeStruct(plan.weights[path].shape, "float32") for path in paths}
        self._model, self._folder = plan.model(shapes), folder
        config, params = self._model.config, self._model.params
        prefixes = map(config.layer_prefix, range(config.layers))
        self.parts = [[name for name in params if name.startswith(each)] for each in prefixes]
        self.parts.append(list(network.outside_layers(config, params)))
        for index, names in enumerate(self.parts):
            own = count(name for name in names if name in paths)
            packed = {path: stand_in(path, plan.targets[path]) for path in own}
            write_tensors(folder / f"weights-{index}", packed)

    def layer(self, index: int) -> Params:
        """The index after the last layer's gives the weights that belong to no layer."""
        own = {name: self._model.params[name] for name in self.parts[index]}
        return own | read_tensors(self._folder / f"weights-{index}")[0]

    def whole_model(self) -> Any:
        params = {n: w for index in range(len(self.parts)) for n, w in self.layer(index).items()}
        return dataclasses.replace(self._model, params=params)
