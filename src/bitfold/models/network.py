"""Runs the network of either family, on float or packed weights."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.models import gpt2, llama
from bitfold.models.cache import Cache, positions_of
from bitfold.models.config import Config
from bitfold.models.layers import Params
from bitfold.ops.losses import Logits
from bitfold.transform import intercept
from bitfold.transform.hooks.hooked import Packed

HEAD = "lm_head.weight"


def family_of(config: Config) -> ModuleType:
    return gpt2 if config.family == "gpt2" else llama


def layer_prefix(config: Config, index: int | str) -> str:
    return f"{config.prefix}{family_of(config).LAYERS}.{index}."


def is_packed(params: Params) -> bool:
    return any(isinstance(w, Packed) for w in params.values())


def hidden_states(
    config: Config,
    params: Params,
    ids: jax.Array,
    start: jax.Array | None = None,
    cache: Cache | None = None,
) -> tuple[jax.Array, Cache]:
    """Returns the last states `[B, T, width]` of `ids`, and the cache with `ids` added.

    Row `b` of `ids` follows the `start[b]` tokens that `cache` holds for it.
    """
    positions = positions_of(ids)
    if start is not None:
        positions += start[:, None]
    body = functools.partial(family_of(config).hidden_states, config)
    return run(body, params, ids, positions, cache)


def logits(config: Config, params: Params, hidden: jax.Array) -> jax.Array:
    """Returns `[..., vocabulary]` for the last states `[..., width]`."""
    return run(lambda params, x: x @ params[config.head].astype(jnp.float32), params, hidden)


def lazy_logits(head: Any, hidden: jax.Array) -> Logits:
    """As `logits` with the matrix `head`, for a loss to compute a block at a time."""
    return Logits(hidden, head, axis=1, multiply=_multiply)


_multiply = intercept(lambda x, head: x @ head.astype(jnp.float32))


def run(function: Callable[..., Any], params: Params, *args: Any) -> Any:
    """Calls a float function of `params`, through the kernels if any of them is packed."""
    return (intercept(function) if is_packed(params) else function)(params, *args)
