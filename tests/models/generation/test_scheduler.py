"""The scheduler alone, beside a model of the memory that notes which prefix each place holds."""

import numpy as np
import pytest

from bitfold.models.generation.jobs import Job
from bitfold.models.generation.scheduler import Limits, Scheduler, max_pages
from bitfold.ops.backends.pages import PAGE
from bitfold.ops.sampling import Sampling

CHUNK = 256


class Machine:
    """Runs a scheduler's steps, and checks that each token would read its own sequence's past."""

    def __init__(self, limits):
        self.scheduler, self.preemptions = Scheduler(limits), 0
        self.pages = {window: np.zeros((n, PAGE), np.int64) for window, n in limits.pages.items()}
        self.slots, self.snapshots = {}, {}

    def add(self, prompt, max_tokens=1, scope="mine"):
        (job := Job(np.int32(prompt), max_tokens, Sampling.of())).scope = scope
        self.scheduler.add(job, scope)
        return job

    def step(self, chunk=CHUNK, wasted=0):
        """A decoding sequence also writes `wasted` tokens, which it then rolls back."""
        scheduler = self.scheduler
        scheduler.admit()
        for slot, snapshot in scheduler.restores.items():
            self.slots[slot] = 0 if snapshot is None else self.snapshots[snapshot]
        scheduler.restores.clear()
        counts = {each: 1 + wasted for each in scheduler.running if each.is_decoding}
        counts |= {each: min(each.chunk, chunk) for each in scheduler.prefill_order()[:2]}
        kept = scheduler.allocate(counts)
        self.preemptions += len(counts) - len(kept)
        for each in kept:
            self.compute(each, min(each.computed + counts[each], each.end))

    def compute(self, sequence, end):
        job, start, slot = sequence.job, sequence.computed, sequence.slot
        ids = np.int64([len(job.scope), *job.tokens(0, end), *[7] * end][: end + 1])
        prefixes = np.cumsum(ids * np.arange(1, end + 2) ** 3)[1:]
        for window, pages in self.pages.items():
            table = self.scheduler.tables[window][slot]
            written = np.arange(start, end)
            pages[table[written // PAGE], written % PAGE] = prefixes[written]
            seen = np.arange(max(start + 1 - window, 0) if window else 0, end)
            assert (pages[table[seen // PAGE], seen % PAGE] == prefixes[seen]).all()
        if self.scheduler.limits.snapshots is not None:
            assert self.slots[slot] == (prefixes[start - 1] if start else 0)
        if end >= job.length:
            job.append(len(job.ids) % 5)
        computed = min(end, job.length - 1)
        self.slots[slot] = prefixes[computed - 1]
        if (snapshot := self.scheduler.advance(sequence, computed)) is not None:
            self.snapshots[snapshot] = self.slots[slot]
        if not sequence.remaining:
            job.end("max_tokens")

    def finish(self):
        for _ in range(5000):
            self.step()
            if not (self.scheduler.running or self.scheduler.waiting):
                return
        pytest.fail("The scheduler makes no progress.")

    def cached(self, *args, **kwargs):
        job = self.add(*args, **kwargs)
        self.finish()
        return job.cached_tokens


@pytest.mark.parametrize("snapshots", [None, 0, 3])
@pytest.mark.parametrize("windows", [(0,), (40,), (0, 1, 70)])
def test_under_any_load_each_job_ends_and_reads_only_its_own_past(windows, snapshots):
    rng, sizes = (
        np.random.default_rng(0),
        {window: max_pages(window, 512, CHUNK) for window in windows},
    )
    machine, jobs = Machine(Limits(512, 4, sizes, snapshots, CHUNK)), []
    openings = rng.integers(99, size=(3, 300))
    for _ in range(400):
        if rng.random() < 0.1:
            opening = openings[rng.integers(3), : rng.choice([0, 5, 64, 100, 300])]
            prompt = [*opening, *rng.integers(99, size=rng.integers(1, 40))]
            jobs.append(machine.add(prompt, rng.choice([1, 9, 250]), rng.choice(["a", "bb"])))
        if jobs and rng.random() < 0.02:
            jobs[rng.integers(len(jobs))].cancel()
        machine.step(int(rng.choice([1, 31, 256])), int(rng.choice([0, 3, 63])))
    machine.finish()
    assert all(job.is_over for job in jobs)
    assert {window: pool.available for window, pool in machine.scheduler.pools.items()} == sizes
    assert machine.preemptions or 0 not in windows
    assert any(job.cached_tokens for job in jobs) == (snapshots != 0)


def test_the_prefix_unused_longest_goes_and_scopes_do_not_mix():
    machine, prompts = Machine(Limits(96, 1, {0: 3}, None, CHUNK)), [[i] * 33 for i in range(3)]
    assert [machine.cached(prompts[i]) for i in (0, 1, 0, 2, 0, 2, 1)] == [0, 0, 32, 0, 32, 32, 0]
    assert machine.cached(prompts[1], scope="yours") == 0


def test_choices_for_one_prompt_share_its_pages():
    machine = Machine(Limits(2048, 4, {0: 64}, None, CHUNK))
    jobs = [machine.add(range(1500), 50) for _ in range(4)]
    while not jobs[0].is_over:
        machine.step()
    assert all(job.ids for job in jobs) and not machine.preemptions


def test_a_sliding_layer_needs_no_more_pages_for_a_longer_text():
    machine = Machine(Limits(4096, 1, {64: max_pages(64, 4096, CHUNK)}, None, CHUNK))
    job = machine.add(range(3000), 500)
    machine.finish()
    assert len(job.ids) == 500 and len(machine.pages[64]) == 11


def test_a_step_that_is_rolled_back_leaves_no_snapshot():
    """Its job's first token is a stop token, and another job has evicted the snapshot before it."""
    scheduler = Scheduler(Limits(96, 2, {0: 6}, 1, CHUNK))
    for token in (1, 2):
        scheduler.add(Job(np.full(33, token, np.int32), 1, Sampling.of()), "mine")
    scheduler.admit()
    for each in scheduler.allocate(dict.fromkeys(scheduler.running, 32)):
        each.pauses = (32,)
        assert scheduler.advance(each, 32) == 0
    [first] = scheduler.allocate({scheduler.running[0]: 1})
    assert scheduler.advance(first, 32) is None
