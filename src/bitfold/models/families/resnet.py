"""ResNet, with basic or bottleneck blocks."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import (
    ACTIVATIONS,
    Params,
    Shapes,
    convolve,
    linear,
    scope,
    with_biases,
)
from bitfold.models.families.protocol import ImageEncoderFamily
from bitfold.models.metadata.files import CONFIG
from bitfold.models.metadata.settings import Settings

_STEM, _HEAD = "embedder.embedder", "classifier.1"
_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_EPSILON = 1e-5


class _ConvNorm(NamedTuple):
    """A convolution and its batch norm."""

    name: str
    taps: int
    inputs: int
    outputs: int
    stride: int = 1


class _Block(NamedTuple):
    layers: tuple[_ConvNorm, ...]
    shortcut: _ConvNorm | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResNet(ImageEncoderFamily):
    activation: str
    stem_width: int
    stages: tuple[tuple[int, int], ...]  # The channels and the number of blocks in each.
    bottleneck: bool
    downsample_in_first_stage: bool
    downsample_in_bottleneck: bool
    base_prefix, image_processor = "resnet.", "ConvNext"

    @classmethod
    def read(cls, settings: Settings) -> Self:
        widths, depths = settings.sizes("hidden_sizes"), settings.sizes("depths")
        if len(widths) != len(depths):
            raise InputError(f"{CONFIG} needs as many hidden_sizes as depths. Correct it.")
        return cls(
            layers=settings.layer_count("depths"),
            hidden_size=widths[-1],
            activation=settings.choice("hidden_act", ACTIVATIONS, "relu"),
            channels=settings.size("num_channels", 3),
            stem_width=settings.size("embedding_size", 64),
            stages=tuple(zip(widths, depths, strict=True)),
            bottleneck=settings.choice("layer_type", ("basic", "bottleneck"), "bottleneck")
            != "basic",
            downsample_in_first_stage=settings.get("downsample_in_first_stage", bool, False),
            downsample_in_bottleneck=settings.get("downsample_in_bottleneck", bool, False),
        )

    def shapes(self) -> Shapes:
        tensors: Shapes = {}
        for prefix, (name, taps, inputs, outputs, _) in self._layers():
            tensors[f"{prefix}{name}.convolution.weight"] = (taps, taps, inputs, outputs)
            tensors |= {f"{prefix}{name}.normalization.{part}": (outputs,) for part in _STATISTICS}
        return tensors | with_biases(
            {_HEAD: (self.hidden_size, len(self.labels))} if self.labels else {}
        )

    def folded(self, params: Params) -> Params:
        norms = [f"{prefix}{layer.name}.normalization." for prefix, layer in self._layers()]
        params = dict(params)
        for norm in norms:
            statistics = [params.pop(norm + part) for part in _STATISTICS]
            params[f"{norm}scale"], params[f"{norm}shift"] = _affine(*statistics)
        return params

    def forward(self, params: Params, pixels: jax.Array) -> jax.Array:
        x = _layer(self._stem(), scope(params, self.prefix), pixels)
        x = _max_pool(ACTIVATIONS[self.activation](x))
        for prefix, block in self._blocks():
            x = _block(block, self.activation, scope(params, prefix), x)
        x = jnp.mean(x, axis=(1, 2))
        return linear(params, _HEAD, x[:, None])[:, 0] if self.labels else x

    def _stem(self) -> _ConvNorm:
        return _ConvNorm(_STEM, 7, self.channels, self.stem_width, 2)

    def _layers(self) -> Iterator[tuple[str, _ConvNorm]]:
        yield self.prefix, self._stem()
        for prefix, block in self._blocks():
            yield from ((prefix, layer) for layer in (block.shortcut, *block.layers) if layer)

    def _blocks(self) -> Iterator[tuple[str, _Block]]:
        """Yields each block, with the prefix of its tensors."""
        inputs = self.stem_width
        for stage, (width, depth) in enumerate(self.stages):
            for i in range(depth):
                stride = 2 if i == 0 and (stage > 0 or self.downsample_in_first_stage) else 1
                if self.bottleneck:
                    first, second = (stride, 1) if self.downsample_in_bottleneck else (1, stride)
                    neck = width // 4
                    sizes = [(1, inputs, neck, first), (3, neck, neck, second), (1, neck, width, 1)]
                else:
                    sizes = [(3, inputs, width, stride), (3, width, width, 1)]
                layers = tuple(_ConvNorm(f"layer.{j}", *size) for j, size in enumerate(sizes))
                reshapes = inputs != width or stride > 1
                shortcut = _ConvNorm("shortcut", 1, inputs, width, stride) if reshapes else None
                yield f"{self.prefix}encoder.stages.{stage}.layers.{i}.", _Block(layers, shortcut)
                inputs = width


def _max_pool(x: jax.Array) -> jax.Array:
    margins = [(0, 0), (1, 1), (1, 1), (0, 0)]
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), margins)


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that equal blocks are traced once
def _block(block: _Block, activation: str, params: Params, x: jax.Array) -> jax.Array:
    *hidden, last = block.layers
    residual = _layer(block.shortcut, params, x) if block.shortcut else x
    for layer in hidden:
        x = ACTIVATIONS[activation](_layer(layer, params, x))
    return ACTIVATIONS[activation](_layer(last, params, x) + residual)


def _layer(layer: _ConvNorm, params: Params, x: jax.Array) -> jax.Array:
    x = convolve(params, f"{layer.name}.convolution", x, (layer.stride,) * 2, padded=True)
    scale, shift = (params[f"{layer.name}.normalization.{part}"] for part in ("scale", "shift"))
    return x * scale.reshape(1, 1, 1, -1) + shift.reshape(1, 1, 1, -1)


@jax.jit
def _affine(
    weight: jax.Array, bias: jax.Array, mean: jax.Array, variance: jax.Array
) -> tuple[jax.Array, jax.Array]:
    scale = weight * jax.lax.rsqrt(variance + _EPSILON)
    return scale, bias - mean * scale
