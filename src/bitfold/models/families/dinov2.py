"""DINOv2 (Oquab et al., 2024): a ViT with scaled sublayers, for images of any size."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import Params, layer_norm, linear
from bitfold.models.families.transformer_encoder import read_stack
from bitfold.models.families.vit import Vit
from bitfold.models.metadata.settings import Settings

_SHARPNESS = -0.75  # Of PyTorch's bicubic filter. `jax.image.resize` has -0.5.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dinov2(Vit):
    trained_size: tuple[int, int]
    base_prefix, image_processor = "dinov2.", "Bit"
    names = Vit.names._replace(
        attention_norm="norm1",
        up="mlp.fc1",
        down="mlp.fc2",
        mlp_norm="norm2",
        gains=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    )

    @classmethod
    def read(cls, settings: Settings) -> Self:
        settings.require("use_swiglu_ffn", False)
        settings.ignore(
            "apply_layernorm drop_path_rate layerscale_value reshape_hidden_states use_mask_token"
        )
        inner = int(settings.size("hidden_size") * settings.number("mlp_ratio", 4))
        stack = read_stack(settings, inner="hidden_size")
        stack["intermediate_size"] = inner
        return cls(
            **stack,
            epsilon=settings.number("layer_norm_eps", 1e-6),
            qkv_bias=settings.get("qkv_bias", bool, True),
            channels=settings.size("num_channels", 3),
            trained_size=settings.extent("image_size", 224),
            patch=settings.extent("patch_size", 14),
        )

    @property
    def float_matrices(self) -> tuple[str, ...]:
        return (f"{self.prefix}embeddings.position_embeddings",)

    def forward(self, params: Params, pixels: jax.Array) -> jax.Array:
        if any(side < n for side, n in zip(pixels.shape[1:3], self.patch, strict=True)):
            raise InputError(f"An image must hold a patch of {self.patch} pixels. Enlarge it.")
        x = self._states(params, pixels)
        x = layer_norm(
            params, f"{self.prefix}layernorm", x if self.labels else x[:, :1], self.epsilon
        )
        if not self.labels:
            return x[:, 0]
        pooled = jnp.concatenate([x[:, :1], x[:, 1:].mean(axis=1, keepdims=True)], axis=2)
        return linear(params, "classifier", pooled)[:, 0]

    @property
    def _grid(self) -> tuple[int, ...]:
        return tuple(side // n for side, n in zip(self.trained_size, self.patch, strict=True))

    @property
    def _classified_size(self) -> int:
        return 2 * self.hidden_size

    def _positions(self, table: jax.Array, grid: tuple[int, ...]) -> jax.Array:
        rows, columns = map(_bicubic, self._grid, grid)
        trained = table[0, 1:].reshape(*self._grid, -1)
        resized = jnp.einsum("ir,jc,rcf->ijf", rows, columns, trained, precision="highest")
        return jnp.concatenate([table[:, :1], resized.reshape(1, -1, self.hidden_size)], axis=1)


def _bicubic(old: int, new: int) -> np.ndarray:
    """Returns the matrix `[new, old]` of cubic convolution (Keys, 1981), with repeated edges."""
    places = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    d, a = abs(places - taps), _SHARPNESS
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", weights, np.eye(old)[taps.clip(0, old - 1)]).astype(np.float32)
