"""ResNet in float JAX, with basic or bottleneck blocks."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bitfold.models.encoders.config import ResNetConfig
from bitfold.models.layers import ACTIVATIONS, Params, Shapes, convolve, linear, scope, with_biases

_STEM, _HEAD = "embedder.embedder", "classifier.1"
_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_EPSILON = 1e-5


class _Layer(NamedTuple):
    """A convolution and its batch norm."""

    name: str
    taps: int
    inputs: int
    outputs: int
    stride: int = 1


class _Block(NamedTuple):
    layers: tuple[_Layer, ...]
    shortcut: _Layer | None


def shapes(config: ResNetConfig) -> Shapes:
    layers = [(config.prefix, _stem(config))]
    for prefix, block in _blocks(config):
        layers += [(prefix, layer) for layer in (block.shortcut, *block.layers) if layer]
    tensors: Shapes = {}
    for prefix, (name, taps, inputs, outputs, _) in layers:
        tensors[f"{prefix}{name}.convolution.weight"] = (taps, taps, inputs, outputs)
        tensors |= {f"{prefix}{name}.normalization.{part}": (outputs,) for part in _STATISTICS}
    return tensors | with_biases(
        {_HEAD: (config.width, len(config.labels))} if config.labels else {}
    )


def forward(config: ResNetConfig, params: Params, pixels: jax.Array) -> jax.Array:
    x = _layer(_stem(config), scope(params, config.prefix), pixels)
    x = _max_pool(ACTIVATIONS[config.activation](x))
    for prefix, block in _blocks(config):
        x = _block(block, config.activation, scope(params, prefix), x)
    x = jnp.mean(x, axis=(1, 2))
    return linear(params, _HEAD, x[:, None])[:, 0] if config.labels else x


def _max_pool(x: jax.Array) -> jax.Array:
    """Over 3 x 3 windows, with stride 2. On a CPU, `reduce_window` is six times slower."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-jnp.inf)
    taps = (x[:, i : i + height : 2, j : j + width : 2] for i in range(3) for j in range(3))
    return functools.reduce(jnp.maximum, taps)


def _stem(config: ResNetConfig) -> _Layer:
    return _Layer(_STEM, 7, config.channels, config.stem_width, 2)


def _blocks(config: ResNetConfig) -> Iterator[tuple[str, _Block]]:
    """Yields each block, with the prefix of its tensors."""
    inputs = config.stem_width
    for stage, (width, depth) in enumerate(config.stages):
        for i in range(depth):
            stride = 2 if i == 0 and (stage > 0 or config.downsample_in_first_stage) else 1
            if config.bottleneck:
                first, second = (stride, 1) if config.downsample_in_bottleneck else (1, stride)
                neck = width // 4
                sizes = [(1, inputs, neck, first), (3, neck, neck, second), (1, neck, width, 1)]
            else:
                sizes = [(3, inputs, width, stride), (3, width, width, 1)]
            layers = tuple(_Layer(f"layer.{j}", *size) for j, size in enumerate(sizes))
            reshapes = inputs != width or stride > 1
            shortcut = _Layer("shortcut", 1, inputs, width, stride) if reshapes else None
            yield f"{config.prefix}encoder.stages.{stage}.layers.{i}.", _Block(layers, shortcut)
            inputs = width


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that equal blocks are traced once
def _block(block: _Block, activation: str, params: Params, x: jax.Array) -> jax.Array:
    *hidden, last = block.layers
    residual = _layer(block.shortcut, params, x) if block.shortcut else x
    for layer in hidden:
        x = ACTIVATIONS[activation](_layer(layer, params, x))
    return ACTIVATIONS[activation](_layer(last, params, x) + residual)


def _layer(layer: _Layer, params: Params, x: jax.Array) -> jax.Array:
    x = convolve(params, f"{layer.name}.convolution", x, (layer.stride,) * 2, padded=True)
    gain, bias, mean, variance = (
        params[f"{layer.name}.normalization.{part}"].reshape(1, 1, 1, -1) for part in _STATISTICS
    )
    gain *= jax.lax.rsqrt(variance + _EPSILON)
    return x * gain + (bias - mean * gain)
