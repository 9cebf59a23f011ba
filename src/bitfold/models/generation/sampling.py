"""Picks the next token from logits."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.models.families.building_blocks import row_sums

_RUN = 256


class Sampling(NamedTuple):
    """The settings are arrays, so that one compiled program serves all. Each row may differ."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any

    @classmethod
    def of(
        cls, temperature: float = 0, top_k: int | None = None, top_p: float = 1, min_p: float = 0
    ) -> "Sampling":
        if not 0 <= temperature < math.inf:
            raise InputError(f"The temperature must be 0 (greedy) or more, not {temperature}.")
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be at least 1, or None for no limit, not {top_k}.")
        if not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")
        if not 0 <= min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, not {min_p}.")
        return cls(*map(np.float32, (temperature, top_k or math.inf, top_p, min_p)))


def sample(logits: jax.Array, sampling: Sampling, draws: jax.Array) -> jax.Array:
    """Returns a token for each row of `logits [B, V]`, given a uniform draw in [0, 1) for each."""

    rows = jnp.arange(len(logits))
    temperature, top_k, top_p, min_p = (jnp.reshape(each, (-1, 1)) for each in sampling)

    def greedy() -> jax.Array:
        runs = _in_runs(logits, -jnp.inf)
        run = runs.max(axis=-1).argmax(axis=-1)
        return _token(run, runs[rows, run].argmax(axis=-1))

    def random() -> jax.Array:
        mass = jnp.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
        mass = jax.lax.cond(
            jnp.any(top_k < logits.shape[-1]),
            lambda: _keep_heaviest(mass, jnp.ones_like(mass), top_k),
            lambda: mass,
        )
        mass = jax.lax.cond(
            jnp.any(top_p < 1),
            lambda: jnp.where(top_p < 1, _keep_heaviest(mass, mass, top_p * row_sums(mass)), mass),
            lambda: mass,
        )
        runs = _in_runs(jnp.where(mass < min_p, 0, mass), 0)
        totals = row_sums(runs)[..., 0]
        run, rest = _locate(totals, draws * row_sums(totals)[:, 0])
        return _token(run, _locate(runs[rows, run], rest)[0])

    is_random, best = temperature[:, 0] > 0, greedy()
    return jax.lax.cond(is_random.any(), lambda: jnp.where(is_random, random(), best), lambda: best)


def _in_runs(x: jax.Array, padding: float) -> jax.Array:
    """Cuts `[B, V]` into `[B, runs, _RUN]`. XLA's argmax and cumsum are slow over a long axis."""
    padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % _RUN)], constant_values=padding)
    return padded.reshape(len(x), -1, _RUN)


def _token(run: jax.Array, place: jax.Array) -> jax.Array:
    return (run * _RUN + place).astype(jnp.int32)


def _locate(mass: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns where the running sum of `mass` reaches `target`, and how far into that entry."""
    # Rounding in the sums must not let an entry of no mass be drawn.
    running = jnp.where(mass > 0, jnp.cumsum(mass, axis=-1), -1)
    place = jnp.argmax(running >= jnp.minimum(target, running.max(axis=-1))[:, None], axis=-1)
    return place, target - (running - mass)[jnp.arange(len(mass)), place]


def _keep_heaviest(mass: jax.Array, worth: jax.Array, enough: jax.Array) -> jax.Array:
    """Keeps the fewest of the heaviest tokens whose `worth` adds up to `enough`, and their ties.

    Floats in [0, 1] order as their 30 low bits do, so the threshold is found a bit at a time.
    That is far cheaper than sorting the vocabulary.
    """
    bits = jax.lax.bitcast_convert_type(mass, jnp.int32)

    def refine(i: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - i)).astype(jnp.int32)
        kept = jnp.where(bits >= higher, worth, 0).sum(axis=-1, keepdims=True)
        return jnp.where((kept >= enough) & (kept > 0), higher, threshold)

    threshold = jax.lax.fori_loop(0, 30, refine, jnp.zeros((len(mass), 1), jnp.int32))
    return jnp.where(bits >= threshold, mass, 0)
