"""The Llama family in float JAX: Llama, SmolLM, Mistral, Qwen2 and Qwen3."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.models.cache import Cache, LayerCache, attend, positions_of, visible_keys
from bitfold.models.config import Config, Rope
from bitfold.models.layers import ACTIVATIONS, Half, Params, Shapes, embed, linear, rms_norm, scope

PREFIX = "model."
LAYERS = "layers"
TABLE = "embed_tokens.weight"
HALVES = (
    Half(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"),
    Half(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
)


def shapes(config: Config) -> Shapes:
    """Returns the shape of each tensor but the vocabulary tables, by its name without a prefix."""
    width, inner = config.width, config.mlp_width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    matrices = {
        "self_attn.q_proj": (width, queries),
        "self_attn.k_proj": (width, keys),
        "self_attn.v_proj": (width, keys),
        "self_attn.o_proj": (queries, width),
        "mlp.gate_proj": (width, inner),
        "mlp.up_proj": (width, inner),
        "mlp.down_proj": (inner, width),
    }
    block: Shapes = {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    for name, shape in matrices.items():
        block[f"{name}.weight"] = shape
        if name.endswith(config.biased):
            block[f"{name}.bias"] = shape[1:]
    if config.family == "qwen3":
        block |= {f"self_attn.{name}_norm.weight": (config.head_size,) for name in "qk"}
    blocks = {f"layers.{i}.{name}": block[name] for i in range(config.layers) for name in block}
    return blocks | {"norm.weight": (width,)}


def hidden_states(
    config: Config, params: Params, ids: jax.Array, positions: jax.Array, cache: Cache | None
) -> tuple[jax.Array, Cache]:
    """Returns the normalized last states `[B, T, width]`, and the cache with `ids` added."""
    assert config.rope is not None
    x = embedded(config, params, ids)
    rotation = _rotation(config.rope, positions)
    ranges = {window: visible_keys(positions, window) for window in dict.fromkeys(config.windows)}
    updated = []
    for i, window in enumerate(config.windows):
        block = scope(params, f"{config.prefix}{LAYERS}.{i}.")
        past = None if cache is None else cache[i]
        x, past = _block(config, block, x, past, positions, ranges[window], rotation)
        updated.append(past)
    return normalized(config, params, x), updated


def embedded(config: Config, params: Params, ids: jax.Array) -> jax.Array:
    return embed(params[config.table], ids)


def layer_alone(
    config: Config, window: int | None, scale: float, params: Params, x: jax.Array
) -> jax.Array:
    """Runs one layer on whole sequences, given its own `params`."""
    assert config.rope is not None and scale == config.attention_scales[0]
    positions = positions_of(x)
    rotation = _rotation(config.rope, positions)
    return _block(config, params, x, None, positions, visible_keys(positions, window), rotation)[0]


def half_alone(
    config: Config, window: int | None, scale: float, half: Half, params: Params, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the input of a half's readers, and that of its writer."""
    if half == HALVES[1]:
        return _mlp(config, params, x)
    assert config.rope is not None
    positions = positions_of(x)
    ranges, rotation = visible_keys(positions, window), _rotation(config.rope, positions)
    return _attention(config, params, x, None, positions, ranges, rotation)[:2]


def normalized(config: Config, params: Params, x: jax.Array) -> jax.Array:
    return rms_norm(params, config.prefix + "norm", x, config.epsilon)


def _rotation(rope: Rope, positions: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the factors `[B, T, 1, 2, H / 2]` of a head's two halves, and of the two swapped."""

    def factors(frequencies: jax.Array) -> tuple[jax.Array, jax.Array]:
        angles = positions.astype(jnp.float32)[..., None, None] * frequencies.reshape(1, 1, 1, -1)
        return rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles)

    # A loop, because XLA would otherwise compute them again inside each layer.
    cos, sin = jax.lax.map(factors, np.stack([-rope.frequencies(), rope.frequencies()]))
    return jnp.moveaxis(cos, 0, -2), jnp.moveaxis(sin, 0, -2)


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves * cos + jnp.flip(halves, axis=-2) * sin).reshape(x.shape)


@functools.partial(jax.jit, static_argnums=0)  # so that it is traced once, not once a layer
def _block(
    config: Config,
    params: Params,
    x: jax.Array,
    cache: LayerCache | None,
    positions: jax.Array,
    key_range: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, LayerCache | None]:
    _, mixed, cache = _attention(config, params, x, cache, positions, key_range, rotation)
    x += linear(params, "self_attn.o_proj", mixed)
    return x + linear(params, "mlp.down_proj", _mlp(config, params, x)[1]), cache


def _attention(
    config: Config,
    params: Params,
    x: jax.Array,
    cache: LayerCache | None,
    positions: jax.Array,
    key_range: jax.Array,
    rotation: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array, LayerCache | None]:
    h = rms_norm(params, "input_layernorm", x, config.epsilon)
    q, k, v = [linear(params, f"self_attn.{name}_proj", h) for name in "qkv"]
    q, k, v = [y.reshape(*x.shape[:2], -1, config.head_size) for y in (q, k, v)]
    if config.family == "qwen3":
        q = rms_norm(params, "self_attn.q_norm", q, config.epsilon)
        k = rms_norm(params, "self_attn.k_norm", k, config.epsilon)
    q, k = _rotate(q, *rotation), _rotate(k, *rotation)
    return h, *attend(q, k, v, cache, positions, key_range, config.attention_scales[0])


def _mlp(config: Config, params: Params, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    h = rms_norm(params, "post_attention_layernorm", x, config.epsilon)
    gate, up = linear(params, "mlp.gate_proj", h), linear(params, "mlp.up_proj", h)
    return h, ACTIVATIONS[config.activation](gate) * up
