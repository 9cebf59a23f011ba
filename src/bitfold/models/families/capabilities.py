"""What a decoder family may offer beyond the protocol. Callers check for each by its type."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily, Positions, Sublayer
from bitfold.models.metadata.settings import Settings

# Keys are without the architecture's name.
GgufHeader = dict[str, int | float | str | list[int] | list[bool]]
Conversion = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class GgufLayout:
    """How a tensor lies in GGUF. By default it has its usual name there, and a row for each output.

    Attributes:
      names: Its name within its block. Several tensors share its outputs equally, in turn.
      outputs: Which of its outputs each one in the file is.
      inputs: The same for the equal parts of its inputs, such as heads.
      conversions: For a small tensor that the file holds in another form, in float32. The first
        makes each of the file's arrays, in the file's shape, and the second undoes that.
    """

    names: tuple[str, ...] = ()
    outputs: np.ndarray | None = None
    inputs: np.ndarray | None = None
    conversions: tuple[Conversion, Conversion] | None = None


class SupportsRefitting(DecoderFamily):
    """For `tune`'s first stage. Each sublayer must add its output projection to `x` as it is."""

    epsilon: float  # Of its norms.

    @abc.abstractmethod
    def sublayer_inputs(
        self, index: int, sublayer: Sublayer, params: Params, x: jax.Array, positions: Positions
    ) -> tuple[jax.Array, jax.Array]:
        """Returns what the sublayer's input projections multiply, and what its output one does."""


class SupportsGguf(DecoderFamily):
    """Goes to and from llama.cpp's files. The gguf package translates the tensors' names."""

    gguf_architecture: ClassVar[str]
    gguf_has_experts: ClassVar[bool] = False  # Llama and Mixtral share an architecture.
    gguf_may_have_experts: ClassVar[bool] = False  # It reads files with and without them.

    @abc.abstractmethod
    def gguf_obstacle(self) -> str | None:
        """Names a setting of this network that llama.cpp would ignore or refuse."""

    def gguf_changes(self) -> list[str]:
        """Says how llama.cpp would run the file differently from this network."""
        return []

    @abc.abstractmethod
    def to_gguf(self) -> GgufHeader: ...

    @classmethod
    @abc.abstractmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Undoes `to_gguf`: returns keys of a config.json. `tensors` are `io.gguf.Stored`."""

    def gguf_extra_tensors(self) -> dict[str, np.ndarray]:
        """Returns the settings that GGUF holds as tensors."""
        return {}

    def gguf_ignores(self, name: str) -> bool:
        """Whether a file may have this tensor beside the weights."""
        return name in self.gguf_extra_tensors()

    def gguf_layout(self, name: str, shape: tuple[int, ...]) -> GgufLayout:
        """Says how a tensor of `body_shapes` lies. A block's is named as `block` knows it."""
        return GgufLayout()
