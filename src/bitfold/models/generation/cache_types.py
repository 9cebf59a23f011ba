"""Chooses the type in which each layer keeps its keys and values."""

import weakref
from typing import Any

import jax
import numpy as np

from bitfold import meshes
from bitfold.caller import warn
from bitfold.errors import InputError
from bitfold.models import network
from bitfold.models.families.protocol import EncoderDecoderFamily
from bitfold.models.generation.memory import Memory, is_cache
from bitfold.models.generation.programs import Batch, forward
from bitfold.models.language_model import LanguageModel
from bitfold.ops.backends.dispatch import current
from bitfold.ops.backends.pages import CACHE_DTYPES, PAGE, read_page

_MIN_TYPICAL_CODE = 4  # Below it, rounding errors are over 7% of a head's typical channel.

_int8_layouts: weakref.WeakKeyDictionary[LanguageModel, list[str]] = weakref.WeakKeyDictionary()


def cache_dtypes(lm: LanguageModel, cache: str | None) -> list[str]:
    """Returns a dtype for each layer's cache, given the user's choice."""
    if cache is None:
        half = "bfloat16" if current().is_accelerator else "float16"
        cache = half if network.is_packed(lm.params) else "float32"
    if cache not in CACHE_DTYPES:
        raise InputError(f"Unknown cache type {cache!r}. Use {', '.join(CACHE_DTYPES)}.")
    if cache != "int8":
        return [cache] * lm.config.layers
    if isinstance(lm.config, EncoderDecoderFamily):
        raise InputError("An encoder-decoder has no int8 cache. Use another type.")
    if lm not in _int8_layouts:
        _int8_layouts[lm] = _try_int8(lm)
    if wide := sum(dtype != "int8" for dtype in _int8_layouts[lm]):
        warn(
            f"In {wide} of {lm.config.layers} layers, int8 cannot hold the outliers of the keys or "
            "values. Their cache stays in float."
        )
    return _int8_layouts[lm]


def _try_int8(lm: LanguageModel) -> list[str]:
    """Gives each layer int8, unless a trial on a page of random tokens shows outliers.

    An int8 vector has one scale, so a huge channel, as from a key's bias, rounds the others away.
    """
    config, tokens = lm.config, min(PAGE, lm.config.context)
    memory = Memory(lm, ["int8"] * config.layers, 1, tokens)
    memory.restore(0, None)
    ids = np.random.default_rng(0).integers(config.vocabulary, size=(1, tokens), dtype=np.int32)
    zero, length = np.zeros(1, np.int32), np.full(1, tokens, np.int32)
    tables = dict.fromkeys(memory.limits.pages, zero[None])
    batch = Batch(ids, np.zeros_like(ids), zero, length, tables, length)
    arrays, _ = forward(config, lm.params, memory.arrays, batch)
    return [_fitting_dtype(jax.tree.map(meshes.to_host, layer), tokens) for layer in arrays.layers]


def _fitting_dtype(layer: Any, tokens: int) -> str:
    """Returns "int8", unless in its first `tokens` a few channels take up all of a head's codes."""
    caches = filter(is_cache, jax.tree.leaves(layer, is_cache))
    vectors = [each for cache in caches for each in read_page(cache.pages, 0)]
    codes = [np.abs(data[:tokens], dtype=np.int32) for data, _ in vectors]
    if not any((x.any((0, 2)) & (np.median(x, (0, 2)) < _MIN_TYPICAL_CODE)).any() for x in codes):
        return "int8"
    largest = 127 * max(scales[:tokens].max() for _, scales in vectors)
    return "float16" if largest < np.finfo(np.float16).max / 4 else "float32"
