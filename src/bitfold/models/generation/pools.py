"""Counts who uses each page of a pool, and finds the pages of cached prefixes."""

import collections
from collections.abc import Hashable


class Pool:
    """Hands out the indices below `size`. A published one stays cached until its room is needed."""

    def __init__(self, size: int) -> None:
        # A stack, so that memory which was never touched is the last to be used.
        self._free = list(reversed(range(size)))
        self._users = [0] * size
        self._indices: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._evictable: collections.OrderedDict[int, None] = collections.OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._indices

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def take(self) -> int:
        """Returns a free index, or else evicts the least recently used one."""
        if self._free:
            index = self._free.pop()
        else:
            index, _ = self._evictable.popitem(last=False)
            del self._indices[self._keys.pop(index)]
        self._users[index] = 1
        return index

    def share(self, key: Hashable) -> int:
        index = self._indices[key]
        self._evictable.pop(index, None)
        self._users[index] += 1
        return index

    def publish(self, index: int, key: Hashable) -> None:
        """Lets others share `index`, whose contents must no longer change."""
        if key not in self._indices:
            self._indices[key], self._keys[index] = index, key

    def release(self, index: int) -> None:
        self._users[index] -= 1
        if self._users[index]:
            return
        if index in self._keys:
            self._evictable[index] = None
        else:
            self._free.append(index)
