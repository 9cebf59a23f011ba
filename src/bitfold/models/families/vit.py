"""The vision transformer."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import (
    Params,
    Shapes,
    convolve,
    layer_norm,
    linear,
    scope,
    with_biases,
)
from bitfold.models.families.protocol import ImageEncoderFamily
from bitfold.models.families.transformer_encoder import ModuleNames, TransformerEncoder, read_stack
from bitfold.models.metadata.settings import Settings

_PROJECTION = "patch_embeddings.projection"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vit(TransformerEncoder, ImageEncoderFamily):
    patch: tuple[int, int]
    base_prefix, is_pre_norm = "vit.", True
    names = ModuleNames(
        layers="encoder.layer",
        qkv=tuple(f"attention.attention.{name}" for name in ("query", "key", "value")),
        output="attention.output.dense",
        attention_norm="layernorm_before",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="layernorm_after",
    )

    @classmethod
    def read(cls, settings: Settings) -> Self:
        return cls(
            **read_stack(settings),
            epsilon=settings.number("layer_norm_eps", 1e-12),
            qkv_bias=settings.get("qkv_bias", bool, True),
            channels=settings.size("num_channels", 3),
            image=settings.extent("image_size", 224),
            patch=settings.extent("patch_size", 16),
        )

    def shapes(self) -> Shapes:
        hidden, embeddings = self.hidden_size, f"{self.prefix}embeddings."
        classifier: Shapes = {"classifier": (self._classified_size, len(self.labels))}
        return {
            f"{embeddings}cls_token": (1, 1, hidden),
            f"{embeddings}position_embeddings": (1, 1 + math.prod(self._grid), hidden),
            **with_biases({embeddings + _PROJECTION: (*self.patch, self.channels, hidden)}),
            **self._stack_shapes(),
            **with_biases({f"{self.prefix}layernorm": (hidden,)}),
            **with_biases(classifier if self.labels else {}),
        }

    def forward(self, params: Params, pixels: jax.Array) -> jax.Array:
        x = layer_norm(
            params, f"{self.prefix}layernorm", self._states(params, pixels)[:, :1], self.epsilon
        )
        return (linear(params, "classifier", x) if self.labels else x)[:, 0]

    @property
    def _grid(self) -> tuple[int, ...]:
        """The rows and columns of patches in the table of positions."""
        return tuple(side // n for side, n in zip(self.image or (), self.patch, strict=True))

    @property
    def _classified_size(self) -> int:
        return self.hidden_size

    def _positions(self, table: jax.Array, grid: tuple[int, ...]) -> jax.Array:
        return table

    def _states(self, params: Params, pixels: jax.Array) -> jax.Array:
        embeddings, batch = scope(params, f"{self.prefix}embeddings."), pixels.shape[0]
        patches = convolve(embeddings, _PROJECTION, pixels, self.patch, padded=False)
        first = jnp.broadcast_to(embeddings["cls_token"], (batch, 1, self.hidden_size))
        x = jnp.concatenate([first, patches.reshape(batch, -1, self.hidden_size)], axis=1)
        positions = self._positions(embeddings["position_embeddings"], patches.shape[1:3])
        return self._stack(params, x + positions)
