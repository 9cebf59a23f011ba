"""What a decoder family may offer beyond the protocol. Callers check for it by its type."""

import abc

import jax

from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily, Positions, Sublayer


class SupportsRefitting(DecoderFamily):
    """For `tune`'s first stage. Each sublayer must add its output projection to `x` as it is."""

    epsilon: float  # Of its norms.

    @abc.abstractmethod
    def sublayer_inputs(
        self, index: int, sublayer: Sublayer, params: Params, x: jax.Array, positions: Positions
    ) -> tuple[jax.Array, jax.Array]:
        """Returns what the sublayer's input projections multiply, and what its output one does."""
