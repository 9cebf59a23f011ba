"""GPT-2 in float JAX."""

import functools

import jax
import jax.numpy as jnp

from bitfold.models.cache import Cache, LayerCache, attend, positions_of, visible_keys
from bitfold.models.config import Config
from bitfold.models.layers import (
    ACTIVATIONS,
    Half,
    Params,
    Shapes,
    embed,
    layer_norm,
    linear,
    scope,
    with_biases,
)

PREFIX = "transformer."
LAYERS = "h"
TABLE = "wte.weight"
POSITIONS = "wpe.weight"
HALVES = Half(("attn.c_attn",), "attn.c_proj"), Half(("mlp.c_fc",), "mlp.c_proj")


def shapes(config: Config) -> Shapes:
    """Returns the shape of each tensor but the vocabulary tables, by its name without a prefix."""
    width, inner = config.width, config.mlp_width
    block: Shapes = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, inner),
        "mlp.c_proj": (inner, width),
    }
    modules = {f"h.{i}.{name}": block[name] for i in range(config.layers) for name in block}
    return {POSITIONS: (width, config.context)} | with_biases(modules | {"ln_f": (width,)})


def hidden_states(
    config: Config, params: Params, ids: jax.Array, positions: jax.Array, cache: Cache | None
) -> tuple[jax.Array, Cache]:
    """Returns the normalized last states `[B, T, width]`, and the cache with `ids` added."""
    x = embedded(config, params, ids, positions)
    key_range = visible_keys(positions, None)
    updated = []
    for i, scale in enumerate(config.attention_scales):
        past = None if cache is None else cache[i]
        block = scope(params, f"{config.prefix}{LAYERS}.{i}.")
        x, past = _block(config, scale, block, x, past, positions, key_range)
        updated.append(past)
    return normalized(config, params, x), updated


def embedded(
    config: Config, params: Params, ids: jax.Array, positions: jax.Array | None = None
) -> jax.Array:
    positions = positions_of(ids) if positions is None else positions
    return embed(params[config.table], ids) + embed(params[config.prefix + POSITIONS], positions)


def layer_alone(
    config: Config, window: int | None, scale: float, params: Params, x: jax.Array
) -> jax.Array:
    """Runs one layer on whole sequences, given its own `params`."""
    positions = positions_of(x)
    return _block(config, scale, params, x, None, positions, visible_keys(positions, window))[0]


def half_alone(
    config: Config, window: int | None, scale: float, half: Half, params: Params, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the input of a half's readers, and that of its writer."""
    if half == HALVES[1]:
        return _mlp(config, params, x)
    positions = positions_of(x)
    key_range = visible_keys(positions, window)
    return _attention(config, scale, params, x, None, positions, key_range)[:2]


def normalized(config: Config, params: Params, x: jax.Array) -> jax.Array:
    return layer_norm(params, config.prefix + "ln_f", x, config.epsilon)


@functools.partial(jax.jit, static_argnums=(0, 1))  # so that it is traced once, not once a layer
def _block(
    config: Config,
    scale: float,
    params: Params,
    x: jax.Array,
    cache: LayerCache | None,
    positions: jax.Array,
    key_range: jax.Array,
) -> tuple[jax.Array, LayerCache | None]:
    _, mixed, cache = _attention(config, scale, params, x, cache, positions, key_range)
    x += linear(params, "attn.c_proj", mixed)
    return x + linear(params, "mlp.c_proj", _mlp(config, params, x)[1]), cache


def _attention(
    config: Config,
    scale: float,
    params: Params,
    x: jax.Array,
    cache: LayerCache | None,
    positions: jax.Array,
    key_range: jax.Array,
) -> tuple[jax.Array, jax.Array, LayerCache | None]:
    h = layer_norm(params, "ln_1", x, config.epsilon)
    heads = linear(params, "attn.c_attn", h).reshape(*x.shape[:2], -1, config.head_size)
    q, k, v = jnp.split(heads, 3, axis=2)
    return h, *attend(q, k, v, cache, positions, key_range, scale)


def _mlp(config: Config, params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    h = layer_norm(params, "ln_2", x, config.epsilon)
    return h, ACTIVATIONS[config.activation](linear(params, "mlp.c_fc", h))
