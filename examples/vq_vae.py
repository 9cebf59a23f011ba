"""Trains a small VQ-VAE on 28 x 28 images, and draws its reconstructions to vq_vae.png.

    python examples/vq_vae.py [IMAGES.npz]

The file holds uint8 `x_train` and `x_test`, as Keras's MNIST does. Without one, it learns stripes.
"""

import sys

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure

from bitfold import nn

CODES, FEATURES, WIDTH, BATCH, RATE, BETA = 512, 16, 64, 64, 2e-3, 0.25


class VQVAE(nnx.Module):
    """Each 4 x 4 patch becomes one id, and is decoded with the help of its neighbours."""

    def __init__(self, rngs):
        patches = nnx.Conv(1, WIDTH, (4, 4), strides=4, rngs=rngs)
        self.encoder = nnx.Sequential(
            patches, nnx.relu, nnx.Conv(WIDTH, FEATURES, (3, 3), rngs=rngs)
        )
        self.quantizer = nn.MovingAverageVQ(CODES, FEATURES, beta=BETA, rngs=rngs)
        context = nnx.Conv(FEATURES, WIDTH, (3, 3), rngs=rngs)
        self.decoder = nnx.Sequential(context, nnx.relu, nnx.Linear(WIDTH, 16, rngs=rngs))

    def __call__(self, images):
        result = self.quantizer(self.encoder(images[..., None]))
        patches = self.decoder(result.vectors).reshape(-1, 7, 7, 4, 4)
        return patches.swapaxes(2, 3).reshape(images.shape), result


@nnx.jit
def step(model, optimizer, images):
    def loss(model):
        rebuilt, result = model(images)
        return jnp.square(rebuilt - images).mean() + result.loss

    optimizer.update(model, nnx.grad(loss)(model))


def train(model, batches):
    adam = optax.adam(optax.cosine_decay_schedule(RATE, len(batches)))
    optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for images in batches:
        step(model, optimizer, images)
    model.eval()


def stripes(count, rng):
    across, down, phase = rng.normal(size=(3, count, 1, 1)) * [[[[0.3]]], [[[0.3]]], [[[3]]]]
    return np.float32(
        0.5 + 0.5 * np.sin(across * np.arange(28) + down * np.arange(28)[:, None] + phase)
    )


def main(path=None):
    rng = np.random.default_rng(0)
    if path is None:
        seen, unseen, steps = stripes(1024, rng), stripes(256, rng), 100
    else:
        seen, unseen = (np.load(path)[name] / np.float32(255) for name in ("x_train", "x_test"))
        steps = 1500
    model = VQVAE(nnx.Rngs(0))
    train(model, seen[rng.integers(len(seen), size=(steps, BATCH))])
    rebuilt, result = nnx.jit(VQVAE.__call__)(model, unseen)
    error = np.square(rebuilt - unseen).mean()
    print(f"On unseen images: squared error {error:.5f}, {result.usage.coverage:.1%} of codes used")

    figure = Figure(figsize=(10, 2.2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(np.block([list(unseen[:10]), list(rebuilt[:10])]), "gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[14, 42], yticklabels=["Image", "From 49 ids"])
    figure.savefig("vq_vae.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
