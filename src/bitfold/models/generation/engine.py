"""The scheduler: continuous batching, with chunked prefill, prefix caching and speculation.

A prompt is prefilled into a state of its own, which then becomes a row of the decode batch. The
batch has one of a few sizes and capacities, so the compiled programs are a fixed set.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Self

import numpy as np

from bitfold import meshes
from bitfold.errors import InputError
from bitfold.models.checks import NOT_FINITE
from bitfold.models.families.building_blocks import DRAFT_STEP
from bitfold.models.generation import programs
from bitfold.models.generation.drafts import Drafter
from bitfold.models.generation.jobs import Job
from bitfold.models.generation.logits import read_logprobs
from bitfold.models.generation.prefixes import Found, PrefixCache, whole_chunks
from bitfold.models.generation.programs import MAX_STEPS, MIN_CHUNK, round_capacity
from bitfold.models.generation.sampling import Sampling
from bitfold.models.generation.state import (
    can_rewind,
    initial_state,
    join_states,
    state_bytes,
    with_row,
)
from bitfold.models.language_model import ContextError, LanguageModel
from bitfold.models.network import State

# Each batch size is compiled, so there are few. Larger batches would not raise throughput.
BATCH_SIZES = 1, 2, 4, 8, 16, 32
# A server alternates between prefilling this many tokens, and decoding for as many steps as stream
# this many bytes of weights.
_PREFILL_BUDGET, _DECODE_BYTES, _MAX_SERVING_STEPS = 256, 2e9, 8
_RUNNING_SHARE = 0.75  # Running jobs get at most this share of the memory, and prefixes the rest.
_PROMPT_END = 8  # A chat's next prompt may lack this many tokens of the generation prompt.


@dataclasses.dataclass(eq=False)
class _Sequence:
    """An admitted job. Until it joins the batch, `state` holds the first `prefilled` of `ids`."""

    job: Job
    drafter: Drafter
    arrival: int
    ids: np.ndarray
    length: int  # The job's length when its prefill began.
    capacity: int = 0
    state: State | None = None
    prefilled: int = 0
    snapshots: tuple[int, ...] = ()  # The lengths at which the prefix cache gets the state.


class Engine:
    """Belongs to one thread. A job's failure is put in its `error`, and ends no other job.

    Args:
      sizes: The allowed batch sizes. Jobs beyond the largest wait.
      steps: The most decode steps in one call of `step`.
      prefill_budget: The prompt tokens that may be prefilled before the batch decodes again.
      memory: The bytes for KV caches. It limits `context`, and the prefix cache gets what is left.
    """

    def __init__(
        self,
        lm: LanguageModel,
        sizes: Sequence[int],
        *,
        stops: Sequence[int] = (),
        cache: str | None = None,
        drafts: bool = False,
        steps: int = MAX_STEPS,
        prefill_budget: float = math.inf,
        memory: float | None = None,
    ) -> None:
        self._lm, self._sizes, self.slots = lm, sizes, max(sizes)
        self._drafts, self._steps, self._prefill_budget = drafts, steps, prefill_budget
        self._dtypes = programs.cache_dtypes(lm, cache)
        self._stops = np.isin(np.arange(lm.config.vocabulary), list(stops))
        self.context = lm.config.context
        self.prefixes = None if memory is None else PrefixCache(self._divide_memory(memory))
        self._waiting: collections.deque[Job] = collections.deque()
        self._prefilling: list[_Sequence] = []
        self._ready: list[_Sequence] = []
        self._rows: list[_Sequence | None] = []
        self._batch: State = []
        self._capacity = self._step_count = self._prefilled_since_decode = 0

    @classmethod
    def serving(
        cls, lm: LanguageModel, slots: int, memory: float, cache: str | None, drafts: bool
    ) -> Self:
        """Returns an engine that interleaves prefill with decoding, and caches prefixes."""
        return cls(
            lm,
            [*(size for size in BATCH_SIZES if size < slots), slots],
            stops=lm.tokenizer.named_ids("eos_token"),
            cache=cache,
            drafts=drafts,
            steps=int(np.clip(_DECODE_BYTES / lm.weight_bytes, 1, _MAX_SERVING_STEPS)),
            prefill_budget=_PREFILL_BUDGET,
            memory=memory,
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._prefilling or self._ready or self._rows)

    def check(self, job: Job) -> None:
        if self.context < self._lm.config.context and len(job.prompt) >= self.context:
            raise ContextError(
                f"The prompt has {len(job.prompt)} tokens, and within the memory limit the context "
                f"holds {self.context}. Shorten it, or allow more memory or fewer slots."
            )

    def add(self, job: Job) -> None:
        self.check(job)
        self._waiting.append(job)
        self._admit()

    def run(self, jobs: Sequence[Job] = ()) -> Iterator[None]:
        """Adds `jobs`, and yields after each step until all is done. It raises their errors."""
        for job in jobs:
            self.add(job)
        while self.is_busy:
            self.step()
            if error := next((job.error for job in jobs if job.error), None):
                raise error
            yield

    def step(self) -> None:
        """Prefills one chunk of one prompt, or decodes the batch for some steps."""
        self._retire()
        self._admit()
        is_decode_due = self._prefilled_since_decode >= self._prefill_budget
        if self._prefilling and not (is_decode_due and (any(self._rows) or self._ready)):
            # Shortest remaining prompt first, with ageing so that none starves.
            first = min(
                self._prefilling, key=lambda r: len(r.ids) - r.prefilled + MIN_CHUNK * r.arrival
            )
            with _failing([first]):
                self._prefill(first)
        elif running := [*filter(None, self._rows), *self._ready]:
            self._prefilled_since_decode = 0
            with _failing(running):
                steps = self._steps_for(running)
                self._add_to_batch(running, steps)
                if not self._verify_draft():
                    self._decode(steps)
        self._step_count += 1

    def _divide_memory(self, memory: float) -> int:
        """Lowers `context` until the running jobs fit, and returns the bytes left for prefixes."""
        # The batch keeps its size while prompts are prefilled for its free rows.
        states = 2 * self.slots - 1

        def needed(capacity: int) -> int:
            return states * state_bytes(self._lm, capacity, self._dtypes)

        capacity = round_capacity(1)
        if (minimum := needed(capacity) / _RUNNING_SHARE) > memory:
            raise InputError(
                f"{self.slots} sequences of this model need at least {minimum / 1e9:.2g} GB for "
                "their caches. Allow more memory, or fewer slots."
            )
        while capacity < self.context and needed(2 * capacity) <= _RUNNING_SHARE * memory:
            capacity *= 2
        self.context = min(self.context, capacity)
        return int(memory - needed(capacity))

    def _size(self, rows: int) -> int:
        return min(size for size in self._sizes if size >= rows)

    def _remaining(self, job: Job) -> int:
        return min(job.max_tokens - len(job.ids), self.context - job.length)

    def _retire(self) -> None:
        """Caches new prefixes, drops finished jobs, and prefills again those whose RoPE changed."""
        for each in self._ready:
            if each.snapshots and not each.job.error:
                with _failing([each]):
                    self._cache_prefix(each, each.snapshots[-1])
            each.snapshots = ()

        def stays(each: _Sequence) -> bool:
            job, switches = each.job, self._lm.config.rereads_after
            is_stale = any(each.length <= switch < job.length for switch in switches)
            if is_stale and not job.is_over:
                ids = np.append(job.prompt, job.ids[:-1]).astype(np.int32)
                self._prefilling.append(_Sequence(job, each.drafter, each.arrival, ids, job.length))
            return not (is_stale or job.is_over)

        self._prefilling = [each for each in self._prefilling if not each.job.is_over]
        self._ready = list(filter(stays, self._ready))
        self._rows = [each if each and stays(each) else None for each in self._rows]
        if not any(self._rows):
            self._rows, self._batch = [], []
        self._waiting = collections.deque(job for job in self._waiting if not job.is_over)

    def _admit(self) -> None:
        taken = len(self._prefilling) + len(self._ready) + sum(map(bool, self._rows))
        for _ in range(min(len(self._waiting), self.slots - taken)):
            job = self._waiting.popleft()
            new = _Sequence(job, Drafter(job), self._step_count, job.prompt, job.length)
            self._prefilling.append(new)
            if self.prefixes is None:  # Otherwise it waits, as an earlier job may cache its prefix.
                with _failing([new]):
                    self._begin(new)

    def _begin(self, running: _Sequence) -> None:
        """Allocates the sequence's state, starting from the longest cached prefix."""
        job, ids, found = running.job, running.ids, Found()
        prefixes = None if job.ids else self.prefixes
        if prefixes and job.prompt_logprobs is None:
            found = prefixes.find(self._key(running), ids[:-1])
            running.prefilled = job.cached_tokens = found.tokens
        running.capacity = programs.first_capacity(job.length, self._remaining(job))
        running.state = initial_state(self._lm, running.capacity, self._dtypes, found.state)
        if prefixes:
            # A state that cannot roll back is saved where prompts diverged, or may diverge next.
            rewinds = can_rewind(running.state, len(ids))
            places = [len(ids)] if rewinds else [found.shared, len(ids) - _PROMPT_END]
            ahead = {n for n in map(whole_chunks, places) if n > found.tokens}
            running.snapshots = tuple(sorted(ahead))

    def _key(self, running: _Sequence) -> Hashable:
        return running.job.scope, programs.rope_variant(self._lm.config, running.length)

    def _cache_prefix(self, running: _Sequence, tokens: int) -> None:
        assert self.prefixes and running.state is not None
        self.prefixes.keep(self._key(running), running.ids[:tokens], running.state)

    def _prefill(self, running: _Sequence) -> None:
        if running.state is None:
            self._begin(running)
        assert running.state is not None
        job, start, token, logits = running.job, running.prefilled, 0, None
        if len(running.ids):  # With no prompt, as when timing, any token will do.
            pauses = () if can_rewind(running.state, len(running.ids)) else running.snapshots
            size = programs.chunk_size(min([*pauses, len(running.ids)]) - start)
            ids = running.ids[start : start + size]
            # What the padding leaves in a KV cache is overwritten before any query can see it.
            running.state, token, logits, hidden = programs.prefill_chunk(
                self._lm.config,
                self._lm.params,
                running.state,
                np.pad(ids, (0, size - len(ids))),
                np.int32(start),
                np.int32(len(ids) - 1),
                np.int32(running.length),
                job.sampling,
                job.draws(1)[0],
            )
            token, running.prefilled = int(meshes.to_host(token)), start + len(ids)
            self._prefilled_since_decode += size
            if job.prompt_logprobs is not None and not job.ids:
                self._score(job, meshes.to_host(hidden), job.prompt[start + 1 : start + size + 1])
            if running.prefilled in pauses:
                running.snapshots = running.snapshots[1:]
                self._cache_prefix(running, running.prefilled)
        if running.prefilled == len(running.ids):
            self._prefilling.remove(running)
            self._ready.append(running)
            if not job.ids:
                self._accept(job, token, meshes.to_host(logits) if job.needs_logits else None)

    def _score(self, job: Job, hidden: np.ndarray, following: np.ndarray) -> None:
        assert job.prompt_logprobs is not None
        for start in range(0, len(following), MIN_CHUNK):
            part = slice(start, start + MIN_CHUNK)
            logits = programs.head_logits(self._lm.config, self._lm.params, hidden[part])
            for row, id in zip(meshes.to_host(logits), following[part].tolist(), strict=False):
                if not np.isfinite(row).all():
                    raise InputError(f"{NOT_FINITE}.")
                job.prompt_logprobs.append(read_logprobs(row, id, job.top or 0))

    def _steps_for(self, running: Sequence[_Sequence]) -> int:
        if any(each.job.needs_logits for each in running):
            return 1
        switches = self._lm.config.rereads_after
        ahead = (switch + 1 - each.job.length for switch in switches for each in running)
        limit = MAX_STEPS
        if self._drafts and len(running) == 1:
            limit = DRAFT_STEP if running[0].drafter.is_warm else _MAX_SERVING_STEPS
        elif any(each.job.transcript and each.job.transcript.stops for each in running):
            limit = _MAX_SERVING_STEPS  # Steps after a stop string are wasted.
        return min([self._steps, limit, *(steps for steps in ahead if steps > 0)])

    def _add_to_batch(self, running: Sequence[_Sequence], steps: int) -> None:
        """Gives each sequence a row of the batch with room for `steps` more tokens."""
        had_room = True
        for each in running:
            needed = each.job.length + min(self._remaining(each.job), steps)
            if needed > each.capacity:
                each.capacity, had_room = round_capacity(needed), False
        size, capacity = self._size(len(running)), max(each.capacity for each in running)
        arrived = [each.state for each in self._ready if each.state is not None]
        if size == len(self._rows) and capacity <= self._capacity:
            for each, state in zip(self._ready, arrived, strict=True):
                row = self._rows.index(None)
                self._batch, self._rows[row] = with_row(self._batch, row, state), each
        else:
            if size == 1 and arrived and had_room:
                self._batch = arrived[0]
            else:
                sources = [(self._batch, row) for row, each in enumerate(self._rows) if each]
                sources += [(state, 0) for state in arrived]
                self._batch = join_states(self._lm, sources, size, capacity, self._dtypes)
            self._rows, self._capacity = [*running, *[None] * (size - len(running))], capacity
        for each in self._ready:
            each.state = None
        self._ready = []

    def _decode(self, steps: int) -> None:
        jobs = {row: each.job for row, each in enumerate(self._rows) if each}
        rows = np.zeros((3, len(self._rows)), np.int32)
        draws = np.zeros((MAX_STEPS, len(self._rows)), np.float32)
        for row, job in jobs.items():
            rows[:, row] = job.ids[-1], job.length - 1, self._remaining(job)
            draws[:steps, row] = job.draws(steps)
        settings = [each.job.sampling if each else Sampling.of() for each in self._rows]
        self._batch, tokens, logits = programs.decode_steps(
            self._lm.config,
            self._lm.params,
            self._batch,
            programs.Rows(*rows),
            np.int32(steps),
            self._stops,
            Sampling(*np.transpose(settings)),
            draws,
        )
        tokens = meshes.to_host(tokens)
        if any(job.needs_logits for job in jobs.values()):
            logits = meshes.to_host(logits)
        for row, job in jobs.items():
            for token in tokens[:steps, row].tolist():
                self._accept(job, token, logits[row] if job.needs_logits else None)

    def _verify_draft(self) -> bool:
        """Takes a speculative step if there is a draft. It speculates only at batch size 1."""
        if not self._drafts or len(self._rows) > 1 or not (only := self._rows[0]):
            return False
        job, config = only.job, self._lm.config
        if self._remaining(job) < DRAFT_STEP or not (draft := only.drafter.propose()):
            return False
        # A sliding window's ring buffer cannot roll back a rejected draft.
        end = job.length + DRAFT_STEP - 1
        if end > self._capacity or not can_rewind(self._batch, self._capacity):
            return False
        if programs.rope_variant(config, job.length) != programs.rope_variant(config, end):
            return False
        self._batch, tokens, logits = programs.verify_draft(
            config,
            self._lm.params,
            self._batch,
            np.array([job.ids[-1], *draft], np.int32),
            np.int32(job.length - 1),
            job.sampling,
            job.draws(DRAFT_STEP),
        )
        rows = meshes.to_host(logits) if job.needs_logits else [None] * DRAFT_STEP
        for accepted, token in enumerate(meshes.to_host(tokens).tolist()):
            self._accept(job, token, rows[accepted])
            if job.is_over or job.ids[-1:] != draft[accepted : accepted + 1]:
                break
        only.drafter.record(accepted)
        return True

    def _accept(self, job: Job, token: int, logits: np.ndarray | None) -> None:
        """Appends the token sampled on the device or, given `logits`, one sampled on the host."""
        if job.is_over:
            return
        try:
            if token == programs.OVERFLOWED:
                advice = ', or try cache="float32"' * (set(self._dtypes) != {"float32"})
                raise InputError(f"{NOT_FINITE}{advice}.")
            if self._remaining(job):
                token = token if logits is None else job.choose(logits)
                if token == programs.ENDED or self._stops[token]:
                    job.end("stop")
                else:
                    job.append(token)
            if not (job.is_over or self._remaining(job)):
                job.end("max_tokens" if len(job.ids) == job.max_tokens else "context")
        except Exception as error:
            job.error = error


@contextlib.contextmanager
def _failing(running: Sequence[_Sequence]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for each in running:
            each.job.error = error
