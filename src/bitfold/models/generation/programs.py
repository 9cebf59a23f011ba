"""The compiled programs of generation, and the few shapes that they come in."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.models import network
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily, Positions
from bitfold.models.generation.sampling import Sampling, sample
from bitfold.models.generation.state import CACHE_DTYPES, fitting_dtype, initial_state
from bitfold.models.language_model import LanguageModel
from bitfold.models.network import State

# Every shape costs a compilation, so there are few: prompt chunks, and the capacities of caches,
# are powers of two. `_MAX_CHUNK` must divide `_MIN_CAPACITY`.
MIN_CHUNK, _MAX_CHUNK = 32, 256
_MIN_CAPACITY = 512
# A cache starts with room for at most this many new tokens, and doubles when they are used.
_HEADROOM = 1024
MAX_STEPS = 64
ENDED, OVERFLOWED = -1, -2  # Sentinels in place of a token.

_int8_layouts: weakref.WeakKeyDictionary[LanguageModel, list[str]] = weakref.WeakKeyDictionary()


def program(function: Callable[..., Any]) -> jax.stages.Wrapped:
    """Jits a function of a static config, weights and other arrays, and donates any `cache`.

    On explicit mesh axes the results are replicated, but a cache keeps its sharding.
    """

    @functools.wraps(function)
    def run(config: Any, params: Any, *args: Any) -> Any:
        def specs(results: Any) -> Any:
            known = {x.shape: meshes.axes_of(x) for x in jax.tree.leaves(args)}
            return jax.tree.map(lambda y: PartitionSpec(*known.get(y.shape, ())), results)

        return meshes.automatically(functools.partial(function, config), specs, params, *args)

    return jax.jit(run, static_argnums=0, donate_argnames={"cache"} & set(function.__annotations__))


class Rows(NamedTuple):
    """For each sequence: its last token, that token's position, and how many may follow."""

    token: jax.Array | np.ndarray
    position: jax.Array | np.ndarray
    remaining: jax.Array | np.ndarray


@program
def prefill_chunk(
    config: DecoderFamily,
    params: Params,
    cache: State,
    ids: jax.Array,
    start: jax.Array,
    last: jax.Array,
    length: jax.Array,
    sampling: Sampling,
    draw: jax.Array,
) -> tuple[State, jax.Array, jax.Array, jax.Array]:
    """Adds `ids [T]` to the cache from `start` on, and picks the token that follows `ids[last]`.

    The whole sequence has `length` tokens. Returns the cache, the token, its logits, and the
    chunk's hidden states.
    """
    mask = jnp.arange(len(ids))[None] <= last
    hidden, cache = network.hidden_states(
        config, params, ids[None], start[None], cache, mask, length[None]
    )
    tokens, logits = _next_tokens(config, params, hidden[:, last], sampling, draw[None])
    return cache, tokens[0], logits[0], hidden[0]


@program
def decode_steps(
    config: DecoderFamily,
    params: Params,
    cache: State,
    rows: Rows,
    steps: jax.Array,
    stops: jax.Array,
    sampling: Sampling,
    draws: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """Takes up to `steps` steps, and returns tokens `[MAX_STEPS, B]` with -1 after a row's end.

    `stops` `[vocabulary]` is true for the tokens that end a row. Last come the logits
    `[B, vocabulary]` of the final step.
    """
    Loop = tuple[jax.Array, State, Rows, jax.Array, jax.Array]

    def unfinished(loop: Loop) -> jax.Array:
        step, _, rows, _, _ = loop
        return (step < steps) & jnp.any(rows.remaining > 0)

    def advance(loop: Loop) -> Loop:
        step, cache, rows, tokens, _ = loop
        hidden, cache = network.hidden_states(
            config, params, jnp.asarray(rows.token)[:, None], jnp.asarray(rows.position), cache
        )
        token, logits = _next_tokens(config, params, hidden[:, 0], sampling, draws[step])
        live = (rows.remaining > 0) & ((token == OVERFLOWED) | ~stops[token])
        rows = Rows(
            token,
            jnp.where(live, rows.position + 1, rows.position),
            jnp.where(live, rows.remaining - 1, 0),
        )
        return step + 1, cache, rows, tokens.at[step].set(jnp.where(live, token, ENDED)), logits

    tokens = jnp.full(draws.shape, ENDED, jnp.int32)
    logits = jnp.zeros((draws.shape[1], config.vocabulary), jnp.float32)
    start = jnp.int32(0), cache, rows, tokens, logits
    _, cache, _, tokens, logits = jax.lax.while_loop(unfinished, advance, start)
    return cache, tokens, logits


@program
def verify_draft(
    config: DecoderFamily,
    params: Params,
    cache: State,
    ids: jax.Array,
    start: jax.Array,
    sampling: Sampling,
    draws: jax.Array,
) -> tuple[State, jax.Array, jax.Array]:
    """Adds `ids [T]` to the cache, and returns the token that follows each, and their logits."""
    hidden, cache = network.hidden_states(config, params, ids[None], start[None], cache)
    return cache, *_next_tokens(config, params, hidden[0], sampling, draws)


head_logits = program(network.logits)


def _next_tokens(
    config: DecoderFamily, params: Params, hidden: jax.Array, sampling: Sampling, draws: jax.Array
) -> tuple[jax.Array, jax.Array]:
    settings = Sampling(*(jnp.broadcast_to(each, len(hidden)) for each in sampling))
    return _sample_head(config, {config.head: params[config.head]}, hidden, settings, draws)


@functools.partial(jax.jit, static_argnums=0)  # So that prefill and decoding share one trace.
def _sample_head(
    config: DecoderFamily, head: Params, hidden: jax.Array, sampling: Sampling, draws: jax.Array
) -> tuple[jax.Array, jax.Array]:
    logits = network.logits(config, head, hidden)
    is_finite = jnp.isfinite(logits.sum(axis=-1))
    return jnp.where(is_finite, sample(logits, sampling, draws), OVERFLOWED), logits


def rope_variant(config: DecoderFamily, length: int) -> Hashable:
    """Returns a key that two sequence lengths share only if RoPE rotates alike at both."""
    angles = jax.tree.leaves(_shared_at(config, np.int32(length)))
    passed = sum(length > switch for switch in config.rereads_after)
    return passed, *(np.asarray(each).tobytes() for each in angles)


@functools.partial(jax.jit, static_argnums=0)
def _shared_at(config: DecoderFamily, length: jax.Array) -> list[object]:
    second = Positions(jnp.ones((1, 1), jnp.int32), jnp.ones((1, 1), bool), length[None])
    kinds = dict.fromkeys(network.first_of_each_kind(config))
    return [config.precompute(index, second) for index in kinds]


def cache_dtypes(lm: LanguageModel, cache: str | None) -> list[str]:
    """Returns a dtype for each layer's cache, given the user's choice."""
    if cache is None:
        half = "float16" if jax.default_backend() == "cpu" else "bfloat16"
        cache = half if network.is_packed(lm.params) else "float32"
    if cache not in CACHE_DTYPES:
        raise InputError(f"Unknown cache type {cache!r}. Use {', '.join(CACHE_DTYPES)}.")
    return _int8_layout(lm) if cache == "int8" else [cache] * lm.config.layers


def _int8_layout(lm: LanguageModel) -> list[str]:
    """Returns a dtype for each layer's cache: int8, unless a trial on random tokens shows outliers.

    An int8 vector has one scale, so a huge channel, as from a key's bias, rounds the others away.
    """
    if lm not in _int8_layouts:
        config, tokens = lm.config, min(MIN_CHUNK, lm.config.context)
        ids = np.random.default_rng(0).integers(config.vocabulary, size=MIN_CHUNK, dtype=np.int32)
        cache, zero = initial_state(lm, _MIN_CAPACITY, ["int8"] * config.layers), np.int32(0)
        last, length = np.int32(tokens - 1), np.int32(tokens)
        cache, *_ = prefill_chunk(
            config, lm.params, cache, ids, zero, last, length, Sampling.of(), np.float32(0)
        )
        _int8_layouts[lm] = [fitting_dtype(layer, tokens) for layer in cache]
    if wide := sum(dtype != "int8" for dtype in _int8_layouts[lm]):
        warn(
            f"In {wide} of {lm.config.layers} layers, int8 cannot hold the outliers of the keys or "
            "values. Their cache stays in float."
        )
    return _int8_layouts[lm]


def chunk_size(tokens: int) -> int:
    """Returns the largest chunk that these tokens fill with under `MIN_CHUNK` of padding."""
    return min(_MAX_CHUNK, 1 << (tokens + MIN_CHUNK - 1).bit_length() - 1)


def first_capacity(tokens: int, new_tokens: int) -> int:
    return round_capacity(tokens + min(new_tokens, _HEADROOM))


def round_capacity(tokens: int) -> int:
    return max(_MIN_CAPACITY, 1 << (tokens - 1).bit_length())
