"""Runs a decoder of any family, on float or packed weights."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.models.families.building_blocks import Params, positions_of, scope
from bitfold.models.families.protocol import DecoderFamily, EncoderDecoderFamily, Positions
from bitfold.models.families.sources import Source, WholeSource
from bitfold.ops.losses import Logits, soft_capped
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.interception import intercept

State = Sequence[Any]  # Each layer's, as its family defines it.


def is_packed(params: Params) -> bool:
    return any(isinstance(w, Packed) for w in params.values())


def run(function: Callable[..., Any], params: Params, *args: Any) -> Any:
    """Calls a float function of `params`, through the kernels if any of them is packed."""
    return (intercept(function) if is_packed(params) else function)(params, *args)


def hidden_states(
    config: DecoderFamily,
    params: Params,
    ids: jax.Array,
    start: jax.Array | None = None,
    state: State | None = None,
    mask: jax.Array | None = None,
    lengths: jax.Array | None = None,
    sources: Sequence[Source] | None = None,
) -> tuple[jax.Array, State]:
    """Returns what the head multiplies, `[B, T, hidden_size]`, and the state after `ids`.

    Row `b` of `ids` follows the `start[b]` tokens that `state` holds. `mask` is false on padding.
    If more of a prompt is to follow, `lengths` are those of the whole prompts. An encoder-decoder
    needs the `sources` of its layers.
    """
    offsets = positions_of(ids) if start is None else positions_of(ids) + start[:, None]
    mask = jnp.ones(ids.shape, bool) if mask is None else mask
    if lengths is None:
        lengths = offsets[:, 0] + mask.sum(axis=1, dtype=jnp.int32)
    positions = Positions(offsets, mask, lengths)
    return run(functools.partial(_hidden_states, config), params, ids, positions, state, sources)


def source_keys(
    config: EncoderDecoderFamily, params: Params, source: jax.Array, mask: jax.Array | None
) -> Iterator[tuple[jax.Array, jax.Array]]:
    """Yields the keys and values for each layer's cross-attention. It is a float function."""
    encoded = config.encode(params, source, mask)
    for index in range(config.layers):
        yield _source_keys(config, scope(params, config.layer_prefix(index)), encoded)


def whole_sources(
    config: EncoderDecoderFamily, params: Params, source: jax.Array, mask: jax.Array | None
) -> list[WholeSource]:
    found = run(lambda *args: list(source_keys(config, *args)), params, source, mask)
    return [WholeSource(keys, values, mask) for keys, values in found]


def logits(config: DecoderFamily, params: Params, hidden: jax.Array) -> jax.Array:
    """Returns `[..., vocabulary]` for the result of `hidden_states`."""
    raw = run(lambda params, x: x @ params[config.head].astype(jnp.float32), params, hidden)
    return soft_capped(raw, config.soft_cap)


def lazy_logits(config: DecoderFamily, head: Any, hidden: jax.Array) -> Logits:
    """As `logits` with the matrix `head`, for a loss to compute a block at a time."""
    return Logits(hidden, head, axis=1, soft_cap=config.soft_cap, multiply=_multiply)


def embed_alone(config: DecoderFamily, params: Params, ids: jax.Array) -> Any:
    """Embeds whole sequences."""
    return config.embed(params, ids, positions_of(ids))


def whole_sequences(config: DecoderFamily, index: int, x: Any) -> Positions:
    """Returns the positions that layer `index` needs, if `x` holds sequences from their start."""
    positions = Positions.of(jax.tree.leaves(x)[0])
    return positions._replace(shared=config.precompute(index, positions))


def first_of_each_kind(config: DecoderFamily) -> list[int]:
    """Returns for each layer the index of the first of its kind, whose trace it shares."""
    firsts: dict[Any, int] = {}
    return [firsts.setdefault(config.layer_kind(index), index) for index in range(config.layers)]


def outside_layers(config: DecoderFamily, params: Params) -> Params:
    """Returns the tensors that belong to no layer."""
    layers = tuple(map(config.layer_prefix, range(config.layers)))
    return {name: w for name, w in params.items() if not name.startswith(layers)}


def _hidden_states(
    config: DecoderFamily,
    params: Params,
    ids: jax.Array,
    positions: Positions,
    state: State | None,
    sources: Sequence[Source] | None,
) -> tuple[jax.Array, State]:
    x, firsts = config.embed(params, ids, positions.ids), first_of_each_kind(config)
    by_kind = {
        first: positions._replace(shared=config.precompute(first, positions))
        for first in dict.fromkeys(firsts)
    }
    inputs, updated = config.layer_inputs(params, ids, x), []
    for index, first in enumerate(firsts):
        own, before = scope(params, config.layer_prefix(index)), state and state[index]
        positions = by_kind[first]._replace(inputs=inputs[index], source=sources and sources[index])
        x, after = block(config, first, own, x, before, positions)
        updated.append(after)
    return config.final_norm(params, x), updated


@functools.partial(jax.jit, static_argnums=(0, 1))  # So that a kind of layer is traced only once.
def block(config: DecoderFamily, index: int, *args: Any) -> tuple[Any, Any]:
    return config.block(index, *args)


@functools.partial(jax.jit, static_argnums=0)
def _source_keys(config: EncoderDecoderFamily, *args: Any) -> tuple[jax.Array, jax.Array]:
    return config.source_keys(*args)


_multiply = intercept(lambda x, head: x @ head.astype(jnp.float32))
