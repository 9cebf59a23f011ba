"""A language model as a text encoder, whose last token has seen the whole text."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp

from bitfold.errors import UsageError
from bitfold.models import network
from bitfold.models.families.building_blocks import Params, Shapes
from bitfold.models.families.protocol import DecoderFamily, TextEncoderFamily
from bitfold.models.metadata.settings import Settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderStates(TextEncoderFamily):
    decoder: DecoderFamily

    @classmethod
    def of(cls, decoder: DecoderFamily) -> Self:
        shared = "layers", "hidden_size", "family", "prefix", "vocabulary", "context"
        fields = {name: getattr(decoder, name) for name in shared}
        return cls(**fields, decoder=decoder, pooling=("lasttoken",))

    @classmethod
    def read(cls, settings: Settings) -> Self:
        raise UsageError("DecoderStates is made of a decoder, not read from a config.json.")

    def shapes(self) -> Shapes:
        shapes, unused = self.decoder.shapes(), {self.decoder.head} - {self.decoder.embedding}
        return {name: shape for name, shape in shapes.items() if name not in unused}

    @property
    def embeddings(self) -> tuple[str, ...]:
        return self.decoder.embeddings

    @property
    def vocabulary_matrices(self) -> tuple[str, ...]:
        return tuple(name for name in self.decoder.vocabulary_matrices if name in self.embeddings)

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return self.decoder.float_matrices

    def is_transposed(self, name: str) -> bool:
        return self.decoder.is_transposed(name)

    def hidden_states(
        self, params: Params, ids: jax.Array, mask: jax.Array, segments: jax.Array
    ) -> jax.Array:
        order = jnp.argsort(~mask, axis=1)  # Padding goes last, where no real token sees it.
        ids = jnp.take_along_axis(jnp.where(mask, ids, 0), order, axis=1)
        states, _ = network.hidden_states(
            self.decoder, params, ids, lengths=mask.sum(axis=1, dtype=jnp.int32)
        )
        return jnp.take_along_axis(states, jnp.argsort(order, axis=1)[..., None], axis=1)
