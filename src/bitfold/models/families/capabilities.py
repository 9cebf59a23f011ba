"""What a decoder family may offer beyond the protocol. Callers check for each by its type."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily, Positions, Sublayer
from bitfold.models.metadata.settings import Settings

GgufHeader = dict[str, int | float | str]  # Keys are without the architecture's name.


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

    @abc.abstractmethod
    def gguf_obstacle(self) -> str | None:
        """Names a setting of this network that llama.cpp would ignore or refuse."""

    @abc.abstractmethod
    def to_gguf(self) -> GgufHeader: ...

    @classmethod
    @abc.abstractmethod
    def from_gguf(cls, header: Settings, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Undoes `to_gguf`: returns keys of a config.json. `tensors` are `io.gguf.Stored`."""

    def gguf_extra_tensors(self) -> dict[str, np.ndarray]:
        """Returns the settings that GGUF holds as tensors."""
        return {}

    def gguf_output_order(self, name: str, outputs: int) -> np.ndarray | None:
        """Returns which output each row of GGUF's tensor `name` is, or None if in order."""
        return None
