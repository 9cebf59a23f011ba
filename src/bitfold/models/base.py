"""What all models from folders share: they are pytrees of a checkpoint's tensors, by name."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np

from bitfold.formats.qarray import QArray
from bitfold.formats.tiers import as_embedding
from bitfold.models.families.building_blocks import Params
from bitfold.transform.planning import Plan
from bitfold.transform.reports import Report, Weight
from bitfold.transform.wrappers.quantized import Quantized, describe, report


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model(abc.ABC):
    """A model from a checkpoint, as a callable pytree.

    Attributes:
      config: The description of its network: an instance of its [family](families.md).
      params: Arrays or `QArray`s by the checkpoint's tensor names, which are also their paths in
        the pytree. A matrix is `[inputs, outputs]`, an embedding table `[features, entries]`, and a
        convolution's kernel `[height, width, inputs, outputs]`.
      errors: The name of each packed weight, with its `Weight.error`.
      notes: The name of each matrix that quantizing remarked on, with its `Weight.note`.
    """

    config: Any
    params: Params
    errors: tuple[tuple[str, float], ...] = dataclasses.field(default=(), kw_only=True)
    notes: tuple[tuple[str, str], ...] = dataclasses.field(default=(), kw_only=True)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

    def __post_init__(self) -> None:
        names = (*self.config.embeddings, *self.config.vocabulary_matrices)
        tables = {n: as_embedding(w) for n in names if isinstance(w := self.params.get(n), QArray)}
        if tables:
            object.__setattr__(self, "params", {**self.params, **tables})

    @abc.abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array: ...

    @property
    @abc.abstractmethod
    def example(self) -> tuple[np.ndarray, ...]:
        """Arguments for a call that uses every weight, as `bitfold.quantize` needs."""

    @property
    @abc.abstractmethod
    def side_files(self) -> Mapping[str, bytes]:
        """The contents of the folder's files other than weights, by name."""

    @property
    def weight_bytes(self) -> int:
        return sum(w.nbytes for w in self.params.values())

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.weight_bytes / sum(math.prod(w.shape) for w in self.params.values())

    @property
    def _unpacked_matrices(self) -> set[str]:
        """Names the weights that quantizing would pack, if it has not been done."""
        if any(isinstance(w, QArray) and w.ndim == 2 for w in self.params.values()):
            return set()
        targets = Plan(self, None, self.example, {}).targets
        return {name for name in targets if name not in self.config.float_matrices}

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.config.family}, {self.config.layers} layers, "
            f"{self.weight_bytes / 1e6:.1f} MB, {self.bits_per_weight:.2f} bits a weight)"
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.DictKey(name), w) for name, w in self.params.items()]
        others = (getattr(self, field.name) for field in dataclasses.fields(self)[2:])
        return children, (self.config, tuple(self.params), *others)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> Self:
        config, names, errors, notes, *others = static
        params = dict(zip(names, children, strict=True))
        return cls(config, params, *others, errors=errors, notes=notes)


@describe.register
def _report(model: Model) -> Report:
    """Traces the model for the uses of its weights, and adds what quantizing recorded."""
    errors, notes = dict(model.errors), dict(model.notes)

    def recorded(row: Weight) -> Weight:
        if (row.path in errors) != (row.format is not None):
            return row  # The weight has been packed or unpacked since.
        return dataclasses.replace(
            row, error=errors.get(row.path), note=notes.get(row.path, row.note)
        )

    traced = report(Plan(model, None, model.example, {}).finish({}))
    return dataclasses.replace(traced, weights=tuple(map(recorded, traced.weights)))


def keeping_report(qmodel: Quantized) -> Any:
    """Returns the `Model` inside `qmodel`, with the errors and notes of its report."""
    summary = report(qmodel)
    notes = ((row.path, row.note) for row in summary.weights if row.note and len(row.shape) > 1)
    errors = tuple(summary.errors.items())
    return dataclasses.replace(qmodel.model, errors=errors, notes=tuple(notes))
