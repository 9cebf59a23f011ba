"""Admits sequences, gives them slots and pages, shares their prefixes, and preempts them.

The scheduler handles only integers. Layers with the same window have the same page table, and
one pool of page indices. Only a prompt's pages are cached: attention sums in another order for
generated tokens, so a later prompt that reused theirs would get other numbers than it gets alone.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from bitfold.formats.layout import ceil_div
from bitfold.models.generation.jobs import Job
from bitfold.models.generation.pools import Pool
from bitfold.ops.backends.pages import PAGE

MAX_STEPS = 64  # In a run of decoding steps.
NO_WINDOW = 0
_PROMPT_END = 8  # A chat's next prompt may lack this many tokens of the generation prompt.
_AGEING = 32  # Each step of waiting counts as a prompt that is so many tokens shorter.


class Limits(NamedTuple):
    """What the memory holds."""

    context: int  # Tokens in a sequence.
    slots: int  # Running sequences.
    pages: Mapping[int, int]  # By window.
    snapshots: int | None  # Of recurrent states, or None if no layer has one.
    chunk: int  # Tokens in a step.


def pages_for(window: int, computed: int, end: int) -> range:
    """Returns the entries of a page table that the tokens from `computed` to `end` use."""
    first = max(computed + 1 - window, 0) if window else 0
    return range(first // PAGE, ceil_div(end, PAGE))


def max_pages(window: int, tokens: int, chunk: int) -> int:
    """Returns the most pages that a sequence holds at once on its way to so many tokens."""
    return ceil_div(min(tokens, window + chunk + PAGE) if window else tokens, PAGE)


@dataclasses.dataclass(eq=False)
class Sequence:
    """A job in the scheduler. The memory holds its first `computed` tokens."""

    job: Job
    prefill_length: int  # The job's length when it was added.
    end: int  # The length that it may reach.
    keys: list[Hashable]  # For each whole page of its prompt, if prefixes are cached.
    arrival: int
    slot: int = -1
    computed: int = 0
    held: dict[int, range] = dataclasses.field(default_factory=dict)  # Table entries, by window.
    pauses: tuple[int, ...] = ()  # The lengths at which its recurrent state gets a snapshot.

    @property
    def pending(self) -> int:
        return self.job.length - self.computed

    @property
    def remaining(self) -> int:
        return self.end - self.job.length

    @property
    def is_decoding(self) -> bool:
        return self.pending == 1 and bool(self.job.ids)

    @property
    def chunk(self) -> int:
        """How many tokens it can prefill in one go."""
        return min([self.pending, *(n - self.computed for n in self.pauses if n > self.computed)])


class Scheduler:
    """First come, first served. When pages run out, the newest sequence is computed again later.

    Attributes:
      tables: By window, the page table `[slots, pages]`.
      restores: For each slot that must be set before the next step, its snapshot, or None for the
        initial state.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self._time = limits, 0
        self.waiting: collections.deque[Sequence] = collections.deque()
        shape = limits.slots, ceil_div(limits.context, PAGE)
        self.tables = {window: np.zeros(shape, np.int32) for window in limits.pages}
        self.clear()

    def clear(self) -> None:
        """Drops the running sequences, and all that is cached."""
        self.running: list[Sequence] = []
        self.pools = {window: Pool(size) for window, size in self.limits.pages.items()}
        self.restores: dict[int, int | None] = {}
        self._snapshots = Pool(self.limits.snapshots or 0)

    def add(self, job: Job, namespace: Hashable | None) -> None:
        """Queues a job, first if it has begun. Prefixes match within a `namespace` and a source."""
        keys: list[Hashable] = []
        digest = hashlib.sha256()
        if namespace is not None and job.source is not None:
            namespace = namespace, hashlib.sha256(job.source.tobytes()).digest()
        for index in range(0 if namespace is None else len(job.prompt) // PAGE):
            digest.update(job.prompt[index * PAGE :][:PAGE].tobytes())
            keys.append((namespace, digest.digest()))
        end = min(len(job.prompt) + job.max_tokens, self.limits.context)
        sequence = Sequence(job, job.length, end, keys, self._time)
        self.waiting.insert(0 if job.ids else len(self.waiting), sequence)

    def admit(self) -> None:
        """Retires the jobs that are over, and starts those for which there is room."""
        self._time += 1
        for sequence in [each for each in self.running if each.job.is_over]:
            self.remove(sequence)
        self.waiting = collections.deque(each for each in self.waiting if not each.job.is_over)
        for sequence in self.running:  # Another may have computed more of its prompt by now.
            self._skip_cached_prefix(sequence)
        while self.waiting and len(self.running) < self.limits.slots:
            sequence = self.waiting[0]
            sequence.slot = min(set(range(self.limits.slots)) - {s.slot for s in self.running})
            self.running.append(sequence)
            self.restores[sequence.slot] = None
            if not sequence.job.ids:
                sequence.job.cached_tokens = 0
            self._skip_cached_prefix(sequence)
            if len(self.running) > 1 and not self._has_room():
                self.remove(sequence)
                return
            self.waiting.popleft()

    def prefill_order(self) -> list[Sequence]:
        """Shortest remaining prompt first, with ageing so that none starves."""
        prefilling = (each for each in self.running if not each.is_decoding)
        return sorted(prefilling, key=lambda each: each.pending + _AGEING * each.arrival)

    def allocate(self, counts: Mapping[Sequence, int]) -> list[Sequence]:
        """Gives each sequence pages for so many more tokens. Returns those not preempted."""
        for sequence in [each for each in self.running if each in counts]:
            end = min(sequence.computed + counts[sequence], sequence.end)
            while sequence in self.running and not self._hold(sequence, end):
                self.waiting.appendleft(self.running[-1])
                self.remove(self.running[-1])
        return [each for each in counts if each in self.running]

    def advance(self, sequence: Sequence, computed: int) -> int | None:
        """Keeps the first `computed` tokens, and rolls back the rest.

        Returns the snapshot in which to save the sequence's recurrent state, if any.
        """
        for index in range(sequence.computed // PAGE, min(computed // PAGE, len(sequence.keys))):
            for window, pool in self.pools.items():
                pool.publish(int(self.tables[window][sequence.slot, index]), sequence.keys[index])
        # A step that is rolled back whole has moved the recurrent state past `computed`.
        is_paused = computed > sequence.computed and computed in sequence.pauses
        sequence.computed = computed
        self._hold(sequence, computed)
        if not is_paused:
            return None
        if (key := sequence.keys[computed // PAGE - 1]) in self._snapshots:
            return None
        self._snapshots.publish(snapshot := self._snapshots.take(), key)
        self._snapshots.release(snapshot)
        return snapshot

    def remove(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.running.remove(sequence)
        self.restores.pop(sequence.slot, None)

    def _release(self, sequence: Sequence) -> None:
        sequence.computed = 0
        self._hold(sequence, 0)

    def _hold(self, sequence: Sequence, end: int) -> bool:
        """Makes a sequence hold just the pages for its tokens up to `end`, if there are enough."""
        for window, pool in self.pools.items():
            old, new = sequence.held.get(window, ()), pages_for(window, sequence.computed, end)
            if old == new:
                continue
            if len(missing := [index for index in new if index not in old]) > pool.available:
                return False
            table = self.tables[window][sequence.slot]
            # Last to first, so that a prefix is evicted from its end.
            for index in (index for index in reversed(old) if index not in new):
                pool.release(int(table[index]))
            table[missing] = [pool.take() for _ in missing]
            sequence.held[window] = new
        return True

    def _has_room(self) -> bool:
        """Whether all running sequences can finish their prefill, and decode for a while."""

        def missing(each: Sequence, window: int) -> int:
            end = min(each.job.length + MAX_STEPS, each.end)
            return max_pages(window, end, self.limits.chunk) - len(each.held.get(window, ()))

        return all(
            sum(missing(each, window) for each in self.running) <= pool.available
            for window, pool in self.pools.items()
        )

    def _skip_cached_prefix(self, sequence: Sequence) -> None:
        job = sequence.job
        # The last token, and those still to be scored, must be computed for their logits.
        keys = sequence.keys[: job.first_unpredicted // PAGE]
        if len(keys) * PAGE <= sequence.computed:
            return
        usable = list(range(len(keys) + 1))  # Lengths, in pages.
        for window, pool in self.pools.items():
            gaps = np.cumsum([0, *(key not in pool for key in keys)]).tolist()
            usable = [n for n in usable if gaps[n] == gaps[pages_for(window, n * PAGE, 0).start]]
        if self.limits.snapshots and sequence.keys:
            # A recurrent state is saved where prompts have diverged, or may diverge next.
            sequence.pauses = usable[-1] * PAGE, (len(job.prompt) - _PROMPT_END) // PAGE * PAGE
        if self.limits.snapshots is not None:
            usable = [n for n in usable if not n or keys[n - 1] in self._snapshots]
        if (tokens := usable[-1] * PAGE) <= sequence.computed:
            return
        job.cached_tokens += 0 if job.ids else tokens - sequence.computed
        self._release(sequence)
        sequence.computed = tokens
        for window, pool in self.pools.items():
            sequence.held[window] = held = pages_for(window, tokens, tokens)
            self.tables[window][sequence.slot, held] = [pool.share(keys[index]) for index in held]
        if self.limits.snapshots:
            self.restores[sequence.slot] = snapshot = self._snapshots.share(keys[usable[-1] - 1])
            self._snapshots.release(snapshot)
