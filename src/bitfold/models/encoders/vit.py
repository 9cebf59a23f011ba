"""The vision transformer in float JAX."""

import math

import jax
import jax.numpy as jnp

from bitfold.models.encoders import transformer
from bitfold.models.encoders.config import VitConfig
from bitfold.models.layers import Params, Shapes, convolve, layer_norm, linear, scope, with_biases

_PROJECTION = "patch_embeddings.projection"


def shapes(config: VitConfig) -> Shapes:
    width, embeddings = config.width, f"{config.prefix}embeddings."
    patches = math.prod(
        side // patch for side, patch in zip(config.image, config.patch, strict=True)
    )
    return {
        f"{embeddings}cls_token": (1, 1, width),
        f"{embeddings}position_embeddings": (1, 1 + patches, width),
        **with_biases({embeddings + _PROJECTION: (*config.patch, config.channels, width)}),
        **transformer.shapes(config),
        **with_biases({f"{config.prefix}layernorm": (width,)}),
        **with_biases({"classifier": (width, len(config.labels))} if config.labels else {}),
    }


def forward(config: VitConfig, params: Params, pixels: jax.Array) -> jax.Array:
    embeddings, batch = scope(params, f"{config.prefix}embeddings."), pixels.shape[0]
    patches = convolve(embeddings, _PROJECTION, pixels, config.patch, padded=False)
    first = jnp.broadcast_to(embeddings["cls_token"], (batch, 1, config.width))
    x = jnp.concatenate([first, patches.reshape(batch, -1, config.width)], axis=1)
    x = transformer.blocks(config, params, x + embeddings["position_embeddings"])
    x = layer_norm(params, f"{config.prefix}layernorm", x[:, :1], config.epsilon)
    return (linear(params, "classifier", x) if config.labels else x)[:, 0]
