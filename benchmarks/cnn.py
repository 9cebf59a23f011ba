"""A small CNN for Fashion-MNIST, in JAX and in Brevitas, trained on the same batches."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bitfold import qat

BATCH, RATE = 128, 2e-3
SHAPES = {
    "conv1": (3, 3, 1, 16),
    "conv2": (3, 3, 16, 32),
    "conv3": (3, 3, 32, 64),
    "dense1": (576, 64),
    "dense2": (64, 10),
}
OUTER = "conv1", "dense2"
Params = dict[str, dict[str, jax.Array]]


class Images(NamedTuple):
    pixels: np.ndarray  # [n, 28, 28, 1], from 0 to 1.
    labels: np.ndarray

    @staticmethod
    def load(path: Path, part: str) -> "Images":
        with np.load(path) as arrays:
            pixels = arrays[f"x_{part}"].reshape(-1, 28, 28, 1) / np.float32(255)
            return Images(pixels, arrays[f"y_{part}"].astype(np.int32))

    def batches(self, epochs: int, seed: int) -> list["Images"]:
        rng, whole = np.random.default_rng(seed), len(self.labels) // BATCH * BATCH
        order = np.concatenate([rng.permutation(len(self.labels))[:whole] for _ in range(epochs)])
        return [Images(self.pixels[ids], self.labels[ids]) for ids in order.reshape(-1, BATCH)]

    def accuracy(self, model: Callable[[np.ndarray], Any]) -> float:
        logits = np.concatenate([model(part) for part in np.array_split(self.pixels, 8)])
        return 100 * float(np.mean(logits.argmax(-1) == self.labels))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Network:
    """Plain float layers, or with `schemes` the quantization-aware ones."""

    params: Params
    schemes: dict[str, qat.Scheme] | None = None

    @staticmethod
    def random(seed: int) -> "Network":
        keys, draw = jax.random.split(jax.random.key(seed), 5), jax.nn.initializers.he_normal()
        layers = zip(SHAPES.items(), keys, strict=True)
        return Network({n: {"w": draw(k, s), "b": jnp.zeros(s[-1])} for (n, s), k in layers})

    def __call__(self, x: jax.Array) -> jax.Array:
        for name in ("conv1", "conv2", "conv3"):
            x = jax.nn.relu(_pool(self._layer(name, x)))
        return self._layer("dense2", jax.nn.relu(self._layer("dense1", x.reshape(len(x), -1))))

    def _layer(self, name: str, x: jax.Array) -> jax.Array:
        w, b = self.params[name]["w"], self.params[name]["b"]
        if self.schemes:
            return (qat.dense if w.ndim == 2 else qat.conv)(self.schemes[name], x, w, b)
        if w.ndim == 2:
            return x @ w + b
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout) + b


def _pool(x: jax.Array) -> jax.Array:
    """The largest of each 2 x 2. On a CPU, the derivative of `reduce_window` is much slower."""
    half = x.shape[1] // 2
    return x[:, : 2 * half, : 2 * half].reshape(len(x), half, 2, half, 2, -1).max((2, 4))


@functools.cache  # So that `step` is compiled once.
def adam(steps: int, rate: float = RATE) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(rate, steps))


@jax.jit(static_argnums=0)
def step(optimizer: Any, model: Any, state: Any, batch: Images) -> tuple[Any, Any]:
    def loss(model: Any) -> jax.Array:
        logits = model(batch.pixels)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels).mean()

    updates, state = optimizer.update(jax.grad(loss)(model), state, model)
    return optax.apply_updates(model, updates), state


def train(model: Any, optimizer: optax.GradientTransformation, batches: list[Images]) -> Any:
    state = optimizer.init(model)
    for batch in batches:
        model, state = step(optimizer, model, state, batch)
    return model


def train_in_brevitas(
    start: Network, batches: list[Images], bits: int, rate: float
) -> Callable[[np.ndarray], np.ndarray]:
    """Uses all levels, and learns a scale for each output. The outer layers have 8 bits."""
    import torch
    from brevitas import nn, quant

    layers: list[torch.nn.Module] = []
    for name, (*window, inputs, outputs) in SHAPES.items():
        options = {
            "weight_quant": quant.Int8WeightPerChannelFloatMSE,
            "weight_scaling_impl_type": "parameter_from_stats",
            "weight_bit_width": 8 if name in OUTER else bits,
            "weight_narrow_range": False,
        }
        w, b = (torch.tensor(np.asarray(start.params[name][part])) for part in "wb")
        if window:
            layer = nn.QuantConv2d(inputs, outputs, 3, padding=1, **options)
            layer.weight.data, after = w.permute(3, 2, 0, 1).contiguous(), [torch.nn.MaxPool2d(2)]
        else:
            if name == "dense1":  # PyTorch flattens channels first.
                w = w.reshape(9, -1, outputs).transpose(0, 1).reshape(inputs, outputs)
            layer, after = nn.QuantLinear(inputs, outputs, **options), []
            layer.weight.data = w.T.contiguous()
        layer.bias.data = b
        layers += [layer, *after, *[torch.nn.Flatten()] * (name == "conv3")]
        layers.append(
            nn.QuantReLU(bit_width=8 if name == "dense1" else bits, collect_stats_steps=30)
        )
    model = torch.nn.Sequential(*layers[:-1])

    def run(pixels: np.ndarray) -> torch.Tensor:
        return model(torch.tensor(pixels).permute(0, 3, 1, 2))

    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for pixels, labels in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(run(pixels), torch.tensor(labels).long()).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    return lambda pixels: run(pixels).detach().numpy()
