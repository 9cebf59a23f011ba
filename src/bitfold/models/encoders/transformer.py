"""The stack of blocks that BERT, DistilBERT and ViT share, under different names."""

import functools
from typing import NamedTuple

import jax

from bitfold import ops
from bitfold.models.encoders.config import TransformerConfig
from bitfold.models.layers import (
    ACTIVATIONS,
    Params,
    Shapes,
    layer_norm,
    linear,
    scope,
    with_biases,
)


class _Names(NamedTuple):
    stack: str
    qkv: tuple[str, ...]
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


_NAMES = {
    "bert": _Names(
        stack="encoder.layer",
        qkv=tuple(f"attention.self.{name}" for name in ("query", "key", "value")),
        output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="output.LayerNorm",
    ),
    "distilbert": _Names(
        stack="transformer.layer",
        qkv=tuple(f"attention.{name}_lin" for name in "qkv"),
        output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        mlp_norm="output_layer_norm",
    ),
    "vit": _Names(
        stack="encoder.layer",
        qkv=tuple(f"attention.attention.{name}" for name in ("query", "key", "value")),
        output="attention.output.dense",
        attention_norm="layernorm_before",
        up="intermediate.dense",
        down="output.dense",
        mlp_norm="layernorm_after",
    ),
}


def shapes(config: TransformerConfig) -> Shapes:
    names, width, inner = _NAMES[config.family], config.width, config.mlp_width
    block = with_biases(
        dict.fromkeys((*names.qkv, names.output), (width, width))
        | {names.attention_norm: (width,), names.up: (width, inner)}
        | {names.down: (inner, width), names.mlp_norm: (width,)}
    )
    for name in () if config.qkv_bias else names.qkv:
        del block[f"{name}.bias"]
    layers = range(config.layers)
    return {
        f"{config.prefix}{names.stack}.{i}.{name}": block[name] for i in layers for name in block
    }


def blocks(
    config: TransformerConfig, params: Params, x: jax.Array, mask: jax.Array | None = None
) -> jax.Array:
    """Runs the blocks on `[B, T, width]`. Only tokens whose `[B, T]` mask is true are seen."""
    mask = None if mask is None else mask[:, None, None]
    for i in range(config.layers):
        block = scope(params, f"{config.prefix}{_NAMES[config.family].stack}.{i}.")
        x = _block(config, block, x, mask)
    return x


@functools.partial(jax.jit, static_argnums=0)  # so that it is traced once, not once a layer
def _block(
    config: TransformerConfig, params: Params, x: jax.Array, mask: jax.Array | None
) -> jax.Array:
    names = _NAMES[config.family]

    def attention(x: jax.Array) -> jax.Array:
        q, k, v = (linear(params, n, x).reshape(*x.shape[:2], config.heads, -1) for n in names.qkv)
        return linear(params, names.output, ops.attention(q, k, v, mask).reshape(x.shape))

    def mlp(x: jax.Array) -> jax.Array:
        hidden = ACTIVATIONS[config.activation](linear(params, names.up, x))
        return linear(params, names.down, hidden)

    for layer, norm in ((attention, names.attention_norm), (mlp, names.mlp_norm)):
        if config.family == "vit":
            x += layer(layer_norm(params, norm, x, config.epsilon))
        else:
            x = layer_norm(params, norm, x + layer(x), config.epsilon)
    return x
