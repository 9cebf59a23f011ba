"""The compiled steps of generation, on token ids: prefill, and a loop of decoding."""

import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold import meshes
from bitfold.caller import warn
from bitfold.models import network
from bitfold.models.checks import NOT_FINITE
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily
from bitfold.models.generation.compile_cache import CachedJit
from bitfold.models.generation.sampling import Sampling, sample
from bitfold.models.generation.state import (
    CACHE_DTYPES,
    fitting_dtype,
    initial_state,
    join_states,
    with_row,
)
from bitfold.models.language_model import LanguageModel
from bitfold.models.network import State

# Every shape costs a compilation, so there are few: prompt chunks, and the capacities of caches,
# are powers of two. `_LARGEST_CHUNK` must divide `_LEAST_CAPACITY`.
_LEAST_CHUNK, _LARGEST_CHUNK = 32, 256
_LEAST_CAPACITY = 512
# A cache starts with room for at most this many new tokens, and doubles when they are used.
_HEADROOM = 1024
MOST_STEPS = 64
_ENDED, _OVERFLOWED = -1, -2  # In place of a token.

_int8_layouts: weakref.WeakKeyDictionary[LanguageModel, list[str]] = weakref.WeakKeyDictionary()


class Rows(NamedTuple):
    """For each sequence: its last token, where that goes in the cache, and how many may follow."""

    token: jax.Array | np.ndarray
    position: jax.Array | np.ndarray
    remaining: jax.Array | np.ndarray


@CachedJit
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
) -> tuple[State, jax.Array]:
    """Adds `ids [T]` to the cache from `start` on, and picks the token that follows `ids[last]`.

    They are part of a sequence that has `length` tokens.
    """
    mask = jnp.arange(len(ids))[None] <= last
    hidden, cache = network.hidden_states(
        config, params, ids[None], start[None], cache, mask, length[None]
    )
    return cache, _next_tokens(config, params, hidden[:, last], sampling, draw[None])[0]


@CachedJit
def decode_steps(
    config: DecoderFamily,
    params: Params,
    cache: State,
    rows: Rows,
    steps: jax.Array,
    stops: jax.Array,
    sampling: Sampling,
    draws: jax.Array,
) -> tuple[State, Rows, jax.Array]:
    """Takes up to `steps` steps, and returns tokens `[MOST_STEPS, B]` with -1 after a row's end.

    `stops` `[vocabulary]` is true for the tokens that end a row.
    """
    Loop = tuple[jax.Array, State, Rows, jax.Array]

    def unfinished(loop: Loop) -> jax.Array:
        step, _, rows, _ = loop
        return (step < steps) & jnp.any(rows.remaining > 0)

    def advance(loop: Loop) -> Loop:
        step, cache, rows, tokens = loop
        hidden, cache = network.hidden_states(
            config, params, jnp.asarray(rows.token)[:, None], jnp.asarray(rows.position), cache
        )
        token = _next_tokens(config, params, hidden[:, 0], sampling, draws[step])
        live = (rows.remaining > 0) & ((token == _OVERFLOWED) | ~stops[token])
        rows = Rows(
            token,
            jnp.where(live, rows.position + 1, rows.position),
            jnp.where(live, rows.remaining - 1, 0),
        )
        return step + 1, cache, rows, tokens.at[step].set(jnp.where(live, token, _ENDED))

    start = jnp.int32(0), cache, rows, jnp.full(draws.shape, _ENDED, jnp.int32)
    return jax.lax.while_loop(unfinished, advance, start)[1:]


def _next_tokens(
    config: DecoderFamily, params: Params, hidden: jax.Array, sampling: Sampling, draws: jax.Array
) -> jax.Array:
    logits = network.logits(config, params, hidden)
    return jnp.where(
        jnp.isfinite(logits.sum(axis=-1)), sample(logits, sampling, draws), _OVERFLOWED
    )


class Decoder:
    """Continues a batch of prompts. It owns their cache, so each thread needs its own.

    With `rows`, the batch is padded to that size.
    """

    def __init__(
        self,
        lm: LanguageModel,
        prompts: Sequence[np.ndarray],
        max_tokens: int,
        *,
        sampling: Sampling | None = None,
        seed: int | None = None,
        stops: Sequence[int] = (),
        cache: str | None = None,
        rows: int | None = None,
    ) -> None:
        if cache is None:
            cache = "float16" if network.is_packed(lm.params) else "float32"
        if cache not in CACHE_DTYPES:
            raise ValueError(f"Unknown cache type {cache!r}. Use {', '.join(CACHE_DTYPES)}.")
        if seed is not None and seed < 0:
            raise ValueError(f"The seed must be 0 or more, not {seed}.")
        self._lm, self._prompts, self._rows = lm, prompts, rows or len(prompts)
        self._cache_dtype = cache
        self._sampling = sampling or Sampling.of()
        self._stops = np.isin(np.arange(lm.config.vocabulary), list(stops))
        # A stream of draws for each row, so that a row's tokens do not depend on its neighbours.
        self._streams = [
            np.random.default_rng(None if seed is None else seed + row)
            for row in range(len(prompts))
        ]
        self._budgets = [min(max_tokens, lm.config.context - len(prompt)) for prompt in prompts]
        self._capacities = [
            _round_capacity(len(prompt) + min(budget, _HEADROOM))
            for prompt, budget in zip(prompts, self._budgets, strict=True)
        ]
        self._dtypes = _int8_layout(lm) if cache == "int8" else [cache] * lm.config.layers
        self._caches = [initial_state(lm, n, self._dtypes) for n in self._capacities]

    def run(self, steps: int = MOST_STEPS) -> Iterator[np.ndarray]:
        """Yields the new tokens as arrays `[at most steps, B]`, with -1 after a row's end."""
        # Each prompt is read alone: a chunk fills the kernels, and none is padded to the longest.
        first = np.array([self._prefill(row) for row in range(len(self._prompts))], np.int32)
        live = ~self._stops[self._checked(first)]
        yield np.where(live, first, _ENDED)[None]

        lengths, count = [len(prompt) for prompt in self._prompts], len(first)
        fields = first, lengths, np.where(live, np.array(self._budgets) - 1, 0)
        rows = Rows(*(np.pad(np.array(x, np.int32), (0, self._rows - count)) for x in fields))
        caches, capacity, made = self._caches, max(self._capacities), [first[None]]
        switches = np.array(self._lm.config.rereads_after, np.int32)[:, None]
        while rows.remaining.any():
            to_switch = np.where(rows.remaining > 0, switches - rows.position, -1)
            taken = int(to_switch[to_switch > 0].min(initial=steps))
            needed = _round_capacity(
                int((rows.position + np.minimum(rows.remaining, taken)).max() + 1)
            )
            if needed > capacity or (caches is self._caches and self._rows > 1):
                capacity = max(capacity, needed)
                caches = [join_states(self._lm, caches, self._rows, capacity, self._dtypes)]
            for row in np.flatnonzero((to_switch == 0).any(axis=0)).tolist():
                ids = np.concatenate([self._prompts[row], *(block[:, row] for block in made)])
                empty = initial_state(self._lm, capacity, self._dtypes)
                caches = [with_row(caches[0], row, self._read(ids[:-1], empty, len(ids))[0])]
            draws = np.zeros((MOST_STEPS, self._rows), np.float32)
            draws[:taken, :count] = np.transpose(
                [s.random(taken, np.float32) for s in self._streams]
            )
            cache, *results = decode_steps(
                self._lm.config,
                self._lm.params,
                caches[0],
                rows,
                np.int32(taken),
                self._stops,
                self._sampling,
                draws,
            )
            caches, (rows, tokens) = [cache], jax.tree.map(meshes.to_host, results)
            made.append(self._checked(tokens[:taken, :count]))
            yield made[-1]

    def _checked(self, tokens: np.ndarray) -> np.ndarray:
        if (tokens == _OVERFLOWED).any():
            advice = "" if self._cache_dtype == "float32" else ', or try cache="float32"'
            raise ValueError(f"{NOT_FINITE}{advice}.")
        return tokens

    def _prefill(self, row: int) -> int:
        """Returns the token after a prompt. With no prompt, as when timing, any token will do."""
        prompt, draw = self._prompts[row], self._streams[row].random(dtype=np.float32)
        self._caches[row], token = self._read(prompt, self._caches[row], len(prompt), draw)
        return token

    def _read(
        self, prompt: np.ndarray, cache: State, length: int, draw: float = 0.0
    ) -> tuple[State, int]:
        """Fills an empty cache with the start of a sequence that has `length` tokens."""
        start, token = 0, 0
        while start < len(prompt):
            size = _chunk_size(len(prompt) - start)
            ids = prompt[start : start + size]
            # What the padding leaves in a KV cache is overwritten before any query can see it.
            cache, token = prefill_chunk(
                self._lm.config,
                self._lm.params,
                cache,
                np.pad(ids, (0, size - len(ids))),
                np.int32(start),
                np.int32(len(ids) - 1),
                np.int32(length),
                self._sampling,
                np.float32(draw),
            )
            start += size
        return cache, int(token)


def _int8_layout(lm: LanguageModel) -> list[str]:
    """Returns a dtype for each layer's cache: int8, unless a trial on random tokens shows outliers.

    An int8 vector has one scale, so a huge channel, as from a key's bias, rounds the others away.
    """
    if lm not in _int8_layouts:
        config, tokens = lm.config, min(_LEAST_CHUNK, lm.config.context)
        ids = np.random.default_rng(0).integers(
            config.vocabulary, size=_LEAST_CHUNK, dtype=np.int32
        )
        cache, zero = initial_state(lm, _LEAST_CAPACITY, ["int8"] * config.layers), np.int32(0)
        last, length = np.int32(tokens - 1), np.int32(tokens)
        cache, _ = prefill_chunk(
            config, lm.params, cache, ids, zero, last, length, Sampling.of(), np.float32(0)
        )
        _int8_layouts[lm] = [fitting_dtype(layer, tokens) for layer in cache]
    if wide := sum(dtype != "int8" for dtype in _int8_layouts[lm]):
        warn(
            f"In {wide} of {lm.config.layers} layers, int8 cannot hold the outliers of the keys or "
            "values. Their cache stays in float."
        )
    return _int8_layouts[lm]


def _chunk_size(tokens: int) -> int:
    """Returns the largest chunk that these tokens fill, but for less padding than the least one."""
    return min(_LARGEST_CHUNK, 1 << (tokens + _LEAST_CHUNK - 1).bit_length() - 1)


def _round_capacity(tokens: int) -> int:
    return max(_LEAST_CAPACITY, 1 << (tokens - 1).bit_length())
