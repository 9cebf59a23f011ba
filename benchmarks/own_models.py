"""Models that bitfold did not write, after one call of `quantize`, against their float selves."""

import functools
import os
import time
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import bitfold
from benchmarks.measure import Table, race, warm

FORMAT = "int4"
CONVNETS = ("MobileNetV2", "EfficientNetB0")
_call = jax.jit(lambda model, x: model(x))


class LinenEncoder(nn.Module):
    """Four pre-norm layers, 384 wide, of Flax's stock parts."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(4):
            x += nn.MultiHeadDotProductAttention(num_heads=6)(nn.LayerNorm()(x))
            x += nn.Dense(384)(nn.gelu(nn.Dense(1536)(nn.LayerNorm()(x))))
        return x


def compare(rounds: int) -> None:
    headings = "Model", "Input", "JAX float32", FORMAT, "Speed-up", "Speed-up with `fuse=False`"
    table = Table("Users' own models, milliseconds", *headings, "Seconds to quantize")
    rng = np.random.default_rng(0)

    def add(name: str, model: Any, as_float: Any, shape: tuple[int, ...]) -> None:
        x, start = jax.device_put(rng.normal(size=shape).astype(np.float32)), time.perf_counter()
        example = jax.ShapeDtypeStruct(shape, x.dtype)
        contenders = {"float": as_float, "fused": bitfold.quantize(model, FORMAT, example)}
        seconds = time.perf_counter() - start
        contenders["unfused"] = bitfold.quantize(model, FORMAT, example, fuse=False)
        timers = {key: warm(functools.partial(_call, m, x)) for key, m in contenders.items()}
        before, after, unfused = (1e3 * each for each in race(timers, rounds).values())
        figures = (f"{n:.1f}" for n in (before, after, before / after, before / unfused, seconds))
        table.add([name, " x ".join(map(str, shape[:-1])), *figures])

    variables = LinenEncoder().init(jax.random.key(0), np.zeros((1, 2, 384), np.float32))
    encoder = jax.tree_util.Partial(LinenEncoder().apply, variables)
    for tokens in ((1, 1500), (8, 200)):
        add("A Linen encoder", encoder, encoder, (*tokens, 384))

    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    for name in CONVNETS:
        model = getattr(keras.applications, name)(weights=None)
        groups = model.trainable_variables, model.non_trainable_variables
        values = [[variable.value for variable in group] for group in groups]
        as_float = jax.tree_util.Partial(lambda v, x, m=model: m.stateless_call(*v, x)[0], values)
        add(f"Keras's {name}", model, as_float, (1, 224, 224, 3))
