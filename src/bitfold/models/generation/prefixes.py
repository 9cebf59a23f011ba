"""Prefix caching: a prompt that starts as an earlier one did resumes from that one's state.

Only prompts are cached, and prefill resumes at a multiple of `MIN_CHUNK`. So a reused state comes
from the same arithmetic as a fresh one, which is not true of a generated token's state.
"""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from bitfold.models.generation.programs import MIN_CHUNK
from bitfold.models.generation.state import can_rewind, shortened, snapshot
from bitfold.models.network import State

_MAX_PREFIXES = 128


class Found(NamedTuple):
    """The `state` after the first `tokens` of a prompt, of which `shared` were seen before."""

    tokens: int = 0
    state: State | None = None
    shared: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class _Prefix:
    key: Hashable
    ids: np.ndarray
    state: State
    rewinds: bool
    nbytes: int

    def shared(self, key: Hashable, ids: np.ndarray) -> int:
        size = min(len(ids), len(self.ids)) if key == self.key else 0
        return whole_chunks(int(np.append(ids[:size] != self.ids[:size], True).argmax()))

    def usable(self, key: Hashable, ids: np.ndarray) -> int:
        shared = self.shared(key, ids)
        return shared if self.rewinds or shared == len(self.ids) else 0


class PrefixCache:
    """Holds at most `room` bytes, and evicts the least recently used prefix."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: list[_Prefix] = []

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._kept)

    def find(self, key: Hashable, ids: np.ndarray) -> Found:
        shared = max((each.shared(key, ids) for each in self._kept), default=0)
        best = max(self._kept, key=lambda each: each.usable(key, ids), default=None)
        if best is None or not (tokens := best.usable(key, ids)):
            return Found(shared=shared)
        self._kept.remove(best)
        self._kept.append(best)
        return Found(tokens, shortened(best.state, tokens), shared)

    def keep(self, key: Hashable, ids: np.ndarray, state: State) -> None:
        """Caches `state`, which holds `ids`. If it can roll back, it may hold later tokens too."""
        if self.find(key, ids).tokens == len(ids):
            return
        shapes = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), state)
        nbytes = sum(x.nbytes for x in jax.tree.leaves(shortened(shapes, len(ids))))
        if nbytes > self._room:
            return
        if rewinds := can_rewind(state, len(ids)):
            self._kept = [each for each in self._kept if each.shared(key, ids) < len(each.ids)]
        while self.nbytes + nbytes > self._room or len(self._kept) >= _MAX_PREFIXES:
            del self._kept[0]
        self._kept.append(_Prefix(key, ids, snapshot(state, len(ids)), rewinds, nbytes))


def whole_chunks(tokens: int) -> int:
    return tokens - tokens % MIN_CHUNK
