"""What sequences keep on the device: pages of keys and values, and slots of any other state."""

import bisect
import collections
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.errors import InputError
from bitfold.formats.layout import ceil_div, next_power_of_two
from bitfold.models.families.building_blocks import scope
from bitfold.models.families.kv_cache import KvCache
from bitfold.models.families.protocol import EncoderDecoderFamily
from bitfold.models.generation.scheduler import NO_WINDOW, Limits, max_pages
from bitfold.models.generation.sources import Sources
from bitfold.models.language_model import LanguageModel
from bitfold.models.network import State, is_packed
from bitfold.ops.allocation import uninitialized
from bitfold.ops.backends.dispatch import current
from bitfold.ops.backends.pages import CACHE_DTYPES, HEAD_AXIS, PAGE

MAX_CHUNK = 256  # Tokens in a step.
# For many rows an accelerator unpacks each weight once, and only so many repay that.
_ACCELERATOR_CHUNK = 2048
_PREFIX_COPIES = 4  # A prefix cache has at most this many times the pages of the running sequences.
_MAX_SNAPSHOTS, _SNAPSHOT_SHARE = 128, 0.25
_DEVICE_SHARE = 0.8  # Of what the weights leave of an accelerator. The rest is scratch.


class Arrays(NamedTuple):
    """What a step updates in place."""

    layers: State  # A `KvCache` has a pool of pages, and any other array a row for each slot.
    history: Any  # int32 [slots, context]: the tokens, for penalties and bad words.
    sources: Sources | None = None

    @property
    def states(self) -> list[Any]:
        """The arrays of the layers that are no KV cache."""
        return _split(self.layers)[1]

    def with_states(self, states: list[Any]) -> Self:
        new = iter(states)
        layers = jax.tree.map(
            lambda x: x if is_cache(x) else next(new), self.layers, is_leaf=is_cache
        )
        return self._replace(layers=layers)


class Memory:
    """Room for `slots` sequences of up to `context` tokens, as far as `size` bytes allow.

    `dtype` is that of the keys and values. On a CPU, memory is taken only as it is used.
    An encoder-decoder's slots each hold a source of up to `source_context` positions.
    """

    def __init__(
        self,
        lm: LanguageModel,
        dtype: str,
        slots: int,
        context: int,
        size: float | None = None,
        caches_prefixes: bool = False,
        source_context: int | None = None,
    ) -> None:
        size = _device_bytes(lm) if size is None else size
        layers = _initial_layers(lm, dtype, context)
        # A family may keep keys and values in arrays of its own, which grow with the context.
        while slots * _bytes(_split(layers)[1]) > size / 2 and context > PAGE:
            shorter = _initial_layers(lm, dtype, context // 2)
            if _bytes(_split(shorter)[1]) == _bytes(_split(layers)[1]):
                break
            layers, context = shorter, context // 2
        self._lm, self._layers, self._initial = lm, layers, _split(layers)[1]
        self._sources, self.source_context = _sources(lm, dtype, slots, source_context, size / 2)
        self.limits = _divide(layers, slots, context, size, _bytes(self._sources), caches_prefixes)
        self.clear()

    def clear(self) -> None:
        """Makes new arrays, whose contents mean nothing."""
        limits = self.limits

        def shapes(node: Any) -> Any:
            return _stacked(limits.pages[node.window] if is_cache(node) else limits.slots, node)

        history = jax.ShapeDtypeStruct((limits.slots, limits.context), np.int32)
        layers = jax.tree.map(shapes, self._layers, is_leaf=is_cache)
        arrays = Arrays(layers, history, self._sources)
        snapshots = _stacked(limits.snapshots, self._initial) if limits.snapshots else []
        self.arrays, self._snapshots = _allocate(self._lm, (arrays, snapshots))

    def restore(self, slot: int, snapshot: int | None) -> None:
        """Sets a slot's recurrent state from a snapshot, or to the initial state."""
        if self._initial:
            source = self._initial if snapshot is None else self._snapshots
            states = _copy_row(self.arrays.states, slot, source, snapshot or 0)
            self.arrays = self.arrays.with_states(states)

    def save(self, slot: int, snapshot: int) -> None:
        self._snapshots = _copy_row(self._snapshots, snapshot, self.arrays.states, slot)

    def write_history(self, slot: int, ids: Sequence[int]) -> None:
        row = np.pad(np.array(ids, np.int32), (0, self.limits.context - len(ids)))[None]
        self.arrays = self.arrays._replace(history=_copy_row(self.arrays.history, slot, row, 0))


def cache_dtype(lm: LanguageModel, cache: str | None) -> str:
    """Returns the type of the keys and values, given the user's choice."""
    if cache is None:
        half = "bfloat16" if current().is_accelerator else "float16"
        return half if is_packed(lm.params) else "float32"
    if cache not in CACHE_DTYPES:
        raise InputError(f"Unknown cache type {cache!r}. Use {', '.join(CACHE_DTYPES)}.")
    return cache


def sequence_bytes(lm: LanguageModel, tokens: int, dtype: str) -> int:
    """Returns the most memory that one sequence of so many tokens takes."""
    caches, states = _split(_initial_layers(lm, dtype, tokens))
    pages = (max_pages(each.window, tokens, _max_chunk()) * _bytes(each) for each in caches)
    return _bytes(states) + sum(pages)


def _max_chunk() -> int:
    return _ACCELERATOR_CHUNK if current().is_accelerator else MAX_CHUNK


def is_cache(node: Any) -> bool:
    return isinstance(node, KvCache)


def map_caches(function: Callable[[KvCache], KvCache], layers: State) -> State:
    return jax.tree.map(lambda x: function(x) if is_cache(x) else x, layers, is_leaf=is_cache)


def _split(layers: State) -> tuple[list[KvCache], list[Any]]:
    """Returns the KV caches, and the other arrays."""
    nodes = jax.tree.leaves(layers, is_cache)
    return list(filter(is_cache, nodes)), [node for node in nodes if not is_cache(node)]


def _stacked(count: int, tree: Any) -> Any:
    """Returns the shapes of arrays with `count` entries like the one of each leaf."""

    def stacked(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((count, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))

    return jax.tree.map(stacked, tree)


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _initial_layers(lm: LanguageModel, dtype: str, context: int) -> State:
    capacity = (ceil_div(context, PAGE) + 1) * PAGE  # Padding may reach a page past the last.

    def marked(cache: KvCache) -> KvCache:
        return dataclasses.replace(cache, window=NO_WINDOW) if cache.window >= context else cache

    layers = [lm.config.initial_state(i, capacity, dtype) for i in range(lm.config.layers)]
    return map_caches(marked, layers)


def _sources(
    lm: LanguageModel, dtype: str, slots: int, wanted: int | None, size: float
) -> tuple[Sources | None, int]:
    """Returns the shapes of any sources, and their length. A text's shrinks to fit `size`."""
    if not isinstance(config := lm.config, EncoderDecoderFamily):
        return None, 0
    length = wanted or config.source_context
    while True:
        shapes = Sources.shapes(config, dtype, slots, length)
        if _bytes(shapes) <= size or config.source_features or length <= PAGE:
            return shapes, length
        length = next_power_of_two(length) // 2


def _divide(
    layers: State, slots: int, context: int, size: float, taken: int, caches_prefixes: bool
) -> Limits:
    """Shares `size` bytes, less those `taken`, among slots, snapshots and the pools of pages."""
    caches, states = _split(layers)
    page_bytes = collections.Counter[int]({} if caches else {NO_WINDOW: 0})
    for cache in caches:
        page_bytes[cache.window] += _bytes(cache)
    left, snapshots = size - taken - slots * _bytes(states), 0
    if states and caches_prefixes:
        snapshots = int(np.clip(_SNAPSHOT_SHARE * left // _bytes(states), 0, _MAX_SNAPSHOTS))
        left -= snapshots * _bytes(states)
    chunk = _max_chunk()
    whole = max_pages(NO_WINDOW, context, chunk)
    needs = {window: max_pages(window, context, chunk) for window in page_bytes}
    copies = slots * (_PREFIX_COPIES if caches_prefixes else 1)

    def pools(full: int) -> dict[int, int]:
        """One whole context of full attention is worth a sliding window for every slot."""
        return {
            window: min(full, copies * need, max(need, full * slots * need // whole))
            for window, need in needs.items()
        }

    def cost(full: int) -> int:
        return sum(page_bytes[window] * count for window, count in pools(full).items())

    if not (full := bisect.bisect_right(range(1, copies * whole + 1), left, key=cost)):
        least, advice = (size - left + cost(1)) / 1e9, ", or fewer slots" * (slots > 1)
        raise InputError(f"The caches need at least {least:.2g} GB. Allow more memory{advice}.")
    pages = pools(full)
    short = (n * PAGE for window, n in pages.items() if n < needs[window])
    return Limits(min(short, default=context), slots, pages, snapshots if states else None, chunk)


def _device_bytes(lm: LanguageModel) -> float:
    if not (stats := jax.local_devices()[0].memory_stats()):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    mesh = meshes.mesh_of(lm.params)
    return _DEVICE_SHARE * (stats["bytes_limit"] * (mesh.size if mesh else 1) - lm.weight_bytes)


def _allocate(lm: LanguageModel, shapes: Any) -> Any:
    """On a mesh, pages are split by head, as the first layer splits its first matrix's outputs."""
    first = (w for w in scope(lm.params, lm.config.layer_prefix(0)).values() if w.ndim == 2)
    matrix = next(first, lm.params[lm.config.head])
    if (sharding := meshes.sharding_of(matrix)) is None:
        weight = jax.tree.leaves(matrix)[0]
        is_committed = getattr(weight, "committed", False)  # Then so is all that a step returns.
        return uninitialized(shapes, weight.sharding if is_committed else None)
    axes = meshes.axes_of(matrix)[1]
    shards = meshes.count_shards(sharding.mesh, axes)

    def zeros(node: Any) -> Any:
        divides = is_cache(node) and not node.pages.data.shape[HEAD_AXIS] % shards
        spec = PartitionSpec(*[None] * HEAD_AXIS, axes) if divides else PartitionSpec()
        own = sharding.update(spec=spec)
        return jax.tree.map(lambda x: meshes.put(np.zeros(x.shape, x.dtype), own), node)

    return jax.tree.map(zeros, shapes, is_leaf=is_cache)


@functools.partial(jax.jit, donate_argnums=0)
def _copy_row(target: Any, to: int, source: Any, row: int) -> Any:
    return jax.tree.map(lambda old, new: old.at[to].set(new[row]), target, source)
