"""Makes, places and batches the state that a decoder carries from token to token."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.models.families.building_blocks import scope
from bitfold.models.families.kv_cache import CachedVectors
from bitfold.models.language_model import LanguageModel
from bitfold.models.network import State

CACHE_DTYPES = ("float32", "float16", "bfloat16", "int8")
_MIN_TYPICAL_CODE = 4  # Below it, rounding errors are over 7% of a head's typical channel.


def initial_state(
    lm: LanguageModel, capacity: int, dtypes: Sequence[str], saved: State | None = None
) -> State:
    """Returns room for `capacity` tokens of one sequence, given a cache dtype for each layer.

    The state is empty, or resumes from a `snapshot`.
    """
    state = _on_host(lm, capacity, dtypes)
    return _placed(lm, state if saved is None else jax.tree.map(_fill, state, saved))


def state_bytes(lm: LanguageModel, capacity: int, dtypes: Sequence[str]) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(_on_host(lm, capacity, dtypes)))


def snapshot(state: State, tokens: int) -> State:
    """Returns a copy on the host, with no more room than `tokens` take."""
    return jax.tree.map(np.array, shortened(jax.tree.map(meshes.to_host, state), tokens))


def shortened(state: State, tokens: int) -> State:
    def cut(node: Any) -> Any:
        return jax.tree.map(lambda x: x[:, :tokens], node) if _is_cached(node) else node

    return jax.tree.map(cut, state, is_leaf=_is_cached)


def can_rewind(state: State, tokens: int) -> bool:
    """Whether a state that holds `tokens` can be rolled back to any earlier token.

    A recurrent layer's cannot, nor can a ring buffer that has wrapped around.
    """
    nodes = jax.tree.leaves(state, _is_cached)
    return all(_is_cached(node) and node.data.shape[1] >= tokens for node in nodes)


def join_states(
    lm: LanguageModel,
    sources: Sequence[tuple[State, int]],
    rows: int,
    capacity: int,
    dtypes: Sequence[str],
) -> State:
    """Stacks a row of each source into a state for `rows` sequences of `capacity` tokens each.

    The old arrays are deleted as it goes, so that the two never lie in memory together.
    """

    def join(initial: np.ndarray, *parts: jax.Array) -> jax.Array:
        joined, sharding = np.repeat(initial, rows, axis=0), meshes.sharding_of(parts[0])
        for index, (part, (_, row)) in enumerate(zip(parts, sources, strict=True)):
            _fill(joined[index], meshes.to_host(part)[row])
        for part in parts:
            if not part.is_deleted():
                part.delete()
        return meshes.put(joined, sharding)

    return jax.tree.map(join, _on_host(lm, capacity, dtypes), *(state for state, _ in sources))


def with_row(batch: State, row: int, state: State) -> State:
    """Returns `batch` with all of one row replaced. The old batch is deleted."""

    def replace(old: jax.Array, new: Any) -> jax.Array:
        if new.shape[1:] != old.shape[1:]:
            new = _fill(np.zeros((1, *old.shape[1:]), old.dtype), meshes.to_host(new))
        if (sharding := meshes.sharding_of(old)) is None:
            return _write_row(old, jax.device_put(new), np.int32(row))
        rows = meshes.to_host(old).copy()
        rows[row] = meshes.to_host(new)[0]
        old.delete()
        return meshes.put(rows, sharding)

    return jax.tree.map(replace, batch, state)


@functools.partial(jax.jit, donate_argnums=0)
def _write_row(batch: jax.Array, new: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_slice_in_dim(batch, new, row, axis=0)


def _fill(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    shared = tuple(slice(min(sizes)) for sizes in zip(target.shape, source.shape, strict=True))
    target[shared] = source[shared]
    return target


def fitting_dtype(layer: Any, tokens: int) -> str:
    """Returns "int8", unless in its first `tokens` a few channels take up all of a head's codes."""
    cached = [node for node in jax.tree.leaves(layer, _is_cached) if _is_cached(node)]
    codes = [np.abs(meshes.to_host(each.data)[0, :tokens], dtype=np.int32) for each in cached]
    if not any((x.any((0, 2)) & (np.median(x, (0, 2)) < _MIN_TYPICAL_CODE)).any() for x in codes):
        return "int8"
    largest = 127 * max(meshes.to_host(each.scale).max() for each in cached)
    return "float16" if largest < np.finfo(np.float16).max / 4 else "float32"


def _on_host(lm: LanguageModel, capacity: int, dtypes: Sequence[str]) -> State:
    """The arrays are NumPy's, because even `jnp.zeros` compiles a program."""
    return [lm.config.initial_state(index, capacity, dtype) for index, dtype in enumerate(dtypes)]


def _placed(lm: LanguageModel, state: State) -> State:
    """Splits keys and values by head, as the first layer splits its first matrix's outputs."""
    first = (w for w in scope(lm.params, lm.config.layer_prefix(0)).values() if w.ndim == 2)
    matrix = next(first, lm.params[lm.config.head])
    if (sharding := meshes.sharding_of(matrix)) is None:
        return jax.device_put(state)
    axes = meshes.axes_of(matrix)[1]

    def place(node: Any) -> Any:
        divides = _is_cached(node) and not node.data.shape[2] % meshes.count_shards(
            sharding.mesh, axes
        )
        spec = PartitionSpec(None, None, axes) if divides else PartitionSpec()
        return jax.tree.map(lambda x: meshes.put(x, sharding.update(spec=spec)), node)

    return jax.tree.map(place, state, is_leaf=_is_cached)


def _is_cached(node: Any) -> bool:
    return isinstance(node, CachedVectors)
