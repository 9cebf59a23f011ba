"""What all models from folders share: they are pytrees of a checkpoint's tensors, by name."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax

from bitfold.models.layers import Params


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model(abc.ABC):
    """`params` holds arrays or `QArray`s by the checkpoint's tensor names.

    The names are also their paths in the pytree, and every other field is static. A matrix is
    `[inputs, outputs]`, a table `[width, entries]`, and a convolution's kernel
    `[height, width, inputs, outputs]`. `errors` pairs the name of each packed weight with its
    `Weight.error`.
    """

    config: Any
    params: Params
    errors: tuple[tuple[str, float], ...] = dataclasses.field(default=(), kw_only=True)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys_class(cls)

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
        config, names, errors, *others = static
        return cls(config, dict(zip(names, children, strict=True)), *others, errors=errors)
