"""Quantizes a wide Equinox MLP with one call, and compares it with the original."""

import timeit

import equinox as eqx
import jax
import jax.numpy as jnp

import bitfold

model_key, input_key = jax.random.split(jax.random.key(0))
model = eqx.nn.MLP(2048, 2048, width_size=2048, depth=2, key=model_key)
x = jax.random.normal(input_key, (2048,))

qmodel = bitfold.quantize(model, "int4", x)
print(bitfold.report(qmodel))

error = jnp.linalg.norm(qmodel(x) - model(x)) / jnp.linalg.norm(model(x))
print(f"relative error: {error:.3f}")
for name, run in {"float32": eqx.filter_jit(model), "int4": qmodel}.items():
    seconds = min(timeit.repeat(lambda run=run: run(x).block_until_ready(), number=1, repeat=20))
    print(f"{name}: {1000 * seconds:.2f} ms")
