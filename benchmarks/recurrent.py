"""A Mamba and an LSTM as their users write them, with a `scan` over the tokens."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

_STATE, _TAPS, _VOCABULARY = 16, 4, 4096


def mamba(width: int, layers: int, chunk: int = 1) -> Callable[[jax.Array], jax.Array]:
    """Returns a function from ids `[tokens, batch]` to logits, by `chunk` tokens at a time."""
    rng, inner, rank = np.random.default_rng(0), 2 * width, width // 16

    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5)

    def layer() -> dict[str, jax.Array]:
        return {
            "norm": jnp.ones(width),
            "in": normal(width, 2 * inner),
            "conv": normal(_TAPS, inner),
            "x": normal(inner, rank + 2 * _STATE),
            "dt": normal(rank, inner),
            "dt_bias": jnp.full(inner, -3.0),
            "A_log": jnp.log(jnp.tile(jnp.arange(1.0, _STATE + 1), (inner, 1))),
            "D": jnp.ones(inner),
            "out": normal(inner, width),
        }

    params = {"table": normal(_VOCABULARY, width), "layers": [layer() for _ in range(layers)]}
    return jax.tree_util.Partial(functools.partial(_run_mamba, chunk=chunk), params)


def lstm(width: int, layers: int) -> Callable[[jax.Array], jax.Array]:
    """As `mamba`, of Flax's stock parts."""
    cells = [nn.RNN(nn.OptimizedLSTMCell(width), time_major=True) for _ in range(layers)]
    network = nn.Sequential([nn.Embed(_VOCABULARY, width), *cells, nn.Dense(_VOCABULARY)])
    variables = jax.jit(network.init)(jax.random.key(0), np.zeros((1, 1), np.int32))
    return jax.tree_util.Partial(functools.partial(type(network).apply, network), variables)


def _run_mamba(params: Any, ids: jax.Array, chunk: int) -> jax.Array:
    def step(states: list[Any], tokens: jax.Array) -> tuple[list[Any], jax.Array]:
        x, updated = params["table"][tokens], []
        for layer, state in zip(params["layers"], states, strict=True):
            x, state = _mamba_layer(layer, x, *state)
            updated.append(state)
        return updated, x[-1] @ params["table"].T

    batch, inner = ids.shape[1], len(params["layers"][0]["D"])
    empty = jnp.zeros((_TAPS, batch, inner)), jnp.zeros((batch, inner, _STATE))
    return jax.lax.scan(step, [empty] * len(params["layers"]), ids.reshape(-1, chunk, batch))[1]


def _mamba_layer(p: Any, x: jax.Array, window: jax.Array, h: jax.Array) -> tuple[jax.Array, Any]:
    def advance(h: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        decay, added, c = inputs
        h = decay * h + added
        return h, (h * c[:, None]).sum(-1)

    normed = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * p["norm"]
    u, gate = jnp.split(normed @ p["in"], 2, -1)
    window = jnp.concatenate([window[1:], u])
    u = jax.nn.silu(sum(window[tap : tap + len(x)] * p["conv"][tap] for tap in range(_TAPS)))
    dt, b, c = jnp.split(u @ p["x"], [len(p["dt"]), len(p["dt"]) + _STATE], -1)
    dt = jax.nn.softplus(dt @ p["dt"] + p["dt_bias"])
    decay = jnp.exp(jnp.einsum("tbd,dn->tbdn", dt, -jnp.exp(p["A_log"])))
    h, y = jax.lax.scan(advance, h, (decay, jnp.einsum("tbd,tbn->tbdn", dt * u, b), c))
    return x + ((y + p["D"] * u) * jax.nn.silu(gate)) @ p["out"], (window[-_TAPS:], h)
