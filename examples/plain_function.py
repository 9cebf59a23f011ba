"""Quantizes a plain function with scanned layers and a tied table, then saves and loads it."""

import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp

import bitfold


def init(key):
    table, up, down = jax.random.split(key, 3)
    return {
        "table": jax.random.normal(table, (1000, 128)),
        "up": jax.random.normal(up, (4, 128, 512)) / 128**0.5,
        "down": jax.random.normal(down, (4, 512, 128)) / 512**0.5,
    }


def forward(params, ids):
    def layer(x, weights):
        up, down = weights
        return x + jax.nn.gelu(x @ up) @ down, None

    x, _ = jax.lax.scan(layer, params["table"][ids], (params["up"], params["down"]))
    return x @ params["table"].T


key, ids = jax.random.key(0), jnp.arange(16)
model = partial(forward, init(key))
qmodel = bitfold.quantize(model, lambda path, _: "int8" if path == "table" else "int4", ids)
print(bitfold.report(qmodel))

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.safetensors")
    bitfold.save(path, qmodel)
    loaded = bitfold.load(path, like=partial(forward, jax.eval_shape(init, key)))

agreement = jnp.mean(loaded(ids).argmax(-1) == model(ids).argmax(-1))
print(f"the loaded model picks the float model's token {agreement:.0%} of the time")
