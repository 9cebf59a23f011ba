"""Runs jobs that come and go: it reads their prompts a chunk at a time, and decodes them together.

A prompt is read into a state of its own, which then becomes a row of the batch. The batch has one
of a few sizes and capacities, so the compiled programs are a fixed set.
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
from bitfold.models.generation.prefixes import Found, Prefixes, whole_chunks
from bitfold.models.generation.programs import LEAST_CHUNK, MOST_STEPS, round_capacity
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

# Each size of batch is compiled, so there are few. Past the largest, a row gets no cheaper.
BATCH_SIZES = 1, 2, 4, 8, 16, 32
# While serving, a turn reads this many tokens of prompts, or this many bytes of weights to decode.
_TURN_TOKENS, _TURN_BYTES, _MOST_TURN_STEPS = 256, 2e9, 8
_RUNNING_SHARE = 0.75  # Of the memory, at most. Prefixes get the rest.
_PROMPT_END = 8  # The tokens that open an answer, which a chat's next prompt may lack.


@dataclasses.dataclass(eq=False)
class _Running:
    """A job that has a place. Until it has a row too, `state` holds the first `read` of `ids`."""

    job: Job
    drafter: Drafter
    arrival: int
    ids: np.ndarray
    length: int  # Of the sequence when `ids` were read.
    capacity: int = 0
    state: State | None = None
    read: int = 0
    snapshots: tuple[int, ...] = ()  # After how many tokens to keep the state.


class Engine:
    """Belongs to one thread. A job's failure is put in its `error`, and ends no other job.

    Args:
      sizes: Those that the batch may have. Jobs beyond the largest wait.
      steps: The most decoding steps in a turn.
      patience: The tokens of prompts that may be read before decoding has a turn.
      memory: The bytes that states may take. It limits `context`, and what is left keeps prefixes.
    """

    def __init__(
        self,
        lm: LanguageModel,
        sizes: Sequence[int],
        *,
        stops: Sequence[int] = (),
        cache: str | None = None,
        drafts: bool = False,
        steps: int = MOST_STEPS,
        patience: float = math.inf,
        memory: float | None = None,
    ) -> None:
        self._lm, self._sizes, self.slots = lm, sizes, max(sizes)
        self._drafts, self._steps, self._patience = drafts, steps, patience
        self._dtypes = programs.cache_dtypes(lm, cache)
        self._stops = np.isin(np.arange(lm.config.vocabulary), list(stops))
        self.context = lm.config.context
        self.prefixes = None if memory is None else Prefixes(self._share_out(memory))
        self._waiting: collections.deque[Job] = collections.deque()
        self._reading: list[_Running] = []
        self._ready: list[_Running] = []
        self._rows: list[_Running | None] = []
        self._batch: State = []
        self._capacity = self._turns = self._read_this_turn = 0

    @classmethod
    def serving(
        cls, lm: LanguageModel, slots: int, memory: float, cache: str | None, drafts: bool
    ) -> Self:
        """Returns one that takes short turns, and reuses prefixes."""
        return cls(
            lm,
            [*(size for size in BATCH_SIZES if size < slots), slots],
            stops=lm.tokenizer.named_ids("eos_token"),
            cache=cache,
            drafts=drafts,
            steps=int(np.clip(_TURN_BYTES / lm.weight_bytes, 1, _MOST_TURN_STEPS)),
            patience=_TURN_TOKENS,
            memory=memory,
        )

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._reading or self._ready or self._rows)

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
        """Reads a chunk of a prompt, or gives the batch its turn."""
        self._tidy()
        self._admit()
        is_awaited = any(self._rows) or self._ready
        if self._reading and not (is_awaited and self._read_this_turn >= self._patience):
            # The shortest goes first, but waiting counts for something, so that none starves.
            first = min(self._reading, key=lambda r: len(r.ids) - r.read + LEAST_CHUNK * r.arrival)
            with _failing([first]):
                self._read(first)
        elif running := [*filter(None, self._rows), *self._ready]:
            self._read_this_turn = 0
            with _failing(running):
                steps = self._steps_for(running)
                self._seat(running, steps)
                if not self._verify_draft():
                    self._decode(steps)
        self._turns += 1

    def _share_out(self, memory: float) -> int:
        """Lowers `context` until the running jobs fit, and returns the bytes left for prefixes."""
        # The batch keeps its size while prompts are read for the rows that it has lost.
        states = 2 * self.slots - 1

        def needed(capacity: int) -> int:
            return states * state_bytes(self._lm, capacity, self._dtypes)

        capacity = round_capacity(1)
        if (least := needed(capacity) / _RUNNING_SHARE) > memory:
            raise InputError(
                f"{self.slots} sequences of this model need at least {least / 1e9:.2g} GB for "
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

    def _tidy(self) -> None:
        """Keeps the prompts just read, drops what is over, and rereads states that are stale."""
        for each in self._ready:
            if each.snapshots and not each.job.error:
                with _failing([each]):
                    self._keep(each, each.snapshots[-1])
            each.snapshots = ()

        def stays(each: _Running) -> bool:
            job, switches = each.job, self._lm.config.rereads_after
            is_stale = any(each.length <= switch < job.length for switch in switches)
            if is_stale and not job.is_over:
                ids = np.append(job.prompt, job.ids[:-1]).astype(np.int32)
                self._reading.append(_Running(job, each.drafter, each.arrival, ids, job.length))
            return not (is_stale or job.is_over)

        self._reading = [each for each in self._reading if not each.job.is_over]
        self._ready = list(filter(stays, self._ready))
        self._rows = [each if each and stays(each) else None for each in self._rows]
        if not any(self._rows):
            self._rows, self._batch = [], []
        self._waiting = collections.deque(job for job in self._waiting if not job.is_over)

    def _admit(self) -> None:
        taken = len(self._reading) + len(self._ready) + sum(map(bool, self._rows))
        for _ in range(min(len(self._waiting), self.slots - taken)):
            job = self._waiting.popleft()
            new = _Running(job, Drafter(job), self._turns, job.prompt, job.length)
            self._reading.append(new)
            if self.prefixes is None:  # Otherwise an earlier prompt may yet leave it a prefix.
                with _failing([new]):
                    self._begin(new)

    def _begin(self, running: _Running) -> None:
        """Makes its state, from the longest prefix that is kept."""
        job, ids, found = running.job, running.ids, Found()
        prefixes = None if job.ids else self.prefixes
        if prefixes and job.prompt_logprobs is None:
            found = prefixes.find(self._key(running), ids[:-1])
            running.read = job.reused = found.tokens
        running.capacity = programs.first_capacity(job.length, self._remaining(job))
        running.state = initial_state(self._lm, running.capacity, self._dtypes, found.state)
        if prefixes:
            # A state that cannot rewind is kept where prompts have parted, and may part next.
            rewinds = can_rewind(running.state, len(ids))
            places = [len(ids)] if rewinds else [found.shared, len(ids) - _PROMPT_END]
            ahead = {n for n in map(whole_chunks, places) if n > found.tokens}
            running.snapshots = tuple(sorted(ahead))

    def _key(self, running: _Running) -> Hashable:
        return running.job.scope, programs.regime(self._lm.config, running.length)

    def _keep(self, running: _Running, tokens: int) -> None:
        assert self.prefixes and running.state is not None
        self.prefixes.keep(self._key(running), running.ids[:tokens], running.state)

    def _read(self, running: _Running) -> None:
        if running.state is None:
            self._begin(running)
        assert running.state is not None
        job, start, token, logits = running.job, running.read, 0, None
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
            token, running.read = int(meshes.to_host(token)), start + len(ids)
            self._read_this_turn += size
            if job.prompt_logprobs is not None and not job.ids:
                self._score(job, meshes.to_host(hidden), job.prompt[start + 1 : start + size + 1])
            if running.read in pauses:
                running.snapshots = running.snapshots[1:]
                self._keep(running, running.read)
        if running.read == len(running.ids):
            self._reading.remove(running)
            self._ready.append(running)
            if not job.ids:
                self._accept(job, token, meshes.to_host(logits) if job.needs_logits else None)

    def _score(self, job: Job, hidden: np.ndarray, following: np.ndarray) -> None:
        assert job.prompt_logprobs is not None
        for start in range(0, len(following), LEAST_CHUNK):
            part = slice(start, start + LEAST_CHUNK)
            logits = programs.head_logits(self._lm.config, self._lm.params, hidden[part])
            for row, id in zip(meshes.to_host(logits), following[part].tolist(), strict=False):
                if not np.isfinite(row).all():
                    raise InputError(f"{NOT_FINITE}.")
                job.prompt_logprobs.append(read_logprobs(row, id, job.top or 0))

    def _steps_for(self, running: Sequence[_Running]) -> int:
        if any(each.job.needs_logits for each in running):
            return 1
        switches = self._lm.config.rereads_after
        ahead = (switch + 1 - each.job.length for switch in switches for each in running)
        most = MOST_STEPS
        if self._drafts and len(running) == 1:
            most = DRAFT_STEP if running[0].drafter.is_warm else _MOST_TURN_STEPS
        elif any(each.job.transcript and each.job.transcript.stops for each in running):
            most = _MOST_TURN_STEPS  # Steps after a stop string are wasted.
        return min([self._steps, most, *(steps for steps in ahead if steps > 0)])

    def _seat(self, running: Sequence[_Running], steps: int) -> None:
        """Gives each a row that has room for `steps` more tokens."""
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
        draws = np.zeros((MOST_STEPS, len(self._rows)), np.float32)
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
        """Takes a step with a draft, if there is one. Only a lone job has rows to spare."""
        if not self._drafts or len(self._rows) > 1 or not (lone := self._rows[0]):
            return False
        job, config = lone.job, self._lm.config
        if self._remaining(job) < DRAFT_STEP or not (draft := lone.drafter.propose()):
            return False
        # A cache that has less room than the batch's capacity is a ring.
        end = job.length + DRAFT_STEP - 1
        if end > self._capacity or not can_rewind(self._batch, self._capacity):
            return False
        if programs.regime(config, job.length) != programs.regime(config, end):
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
        lone.drafter.record(accepted)
        return True

    def _accept(self, job: Job, token: int, logits: np.ndarray | None) -> None:
        """Gives a job the token that a program picked, or with `logits`, its own choice."""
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
def _failing(running: Sequence[_Running]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for each in running:
            each.job.error = error
