"""Whatever an engine shares, caches or speculates, each job gets the tokens that it gets alone."""

import dataclasses
import itertools
import types

import jax
import numpy as np
import pytest

from bitfold import models
from bitfold.models import network
from bitfold.models.generation import programs
from bitfold.models.generation.completions import Request
from bitfold.models.generation.drafts import Drafter
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.memory import sequence_bytes
from bitfold.models.generation.scheduler import Scheduler

from ..checkpoints import random_ids, write_checkpoint
from ..families.test_decoders import VARIANTS

TEXT = random_ids(600).tolist()
# For each: the tokens that the prompts of `check_prefixes` reuse, and whether it takes drafts.
FAMILIES = {
    "ministral": ([0, 64, 32, 32], True),
    "qwen3_5_text": ([0, 64, 0, 32], False),
    "gemma4_text-sharing": ([0, 64, 32, 32], True),
    "granitemoe": ([0, 64, 32, 32], True),
    "phi3-partial-longrope": ([0, 64, 0, 32], True),
}


@dataclasses.dataclass
class Scores:
    values: list[float]
    tolerance: float

    def __eq__(self, other):
        return self.values == pytest.approx(other.values, rel=0, abs=self.tolerance)


def job(lm, prompt, max_tokens=12, **options):
    return Request(lm, [prompt], max_tokens=max_tokens, **options).jobs[0]


def serving(lm, slots=2, **settings):
    return Engine(lm, slots, lm.config.context, **{"steps": 4, "memory": 1e9} | settings)


def run(engine, *jobs):
    """Returns their tokens and logprobs. Those of a quantized Llama must agree to the bit."""
    list(engine.run(jobs))
    tolerance = 0 if network.is_packed(engine._lm.params) else 2e-4
    return [(each.ids, Scores([x.logprob for x in each.logprobs], tolerance)) for each in jobs]


def alone(lm, *args, cache=None, **options):
    only = job(lm, *args, **options)
    return run(Engine.for_jobs(lm, [only], cache=cache), only)[0]


def check_prefixes(lm, reused, cache=None):
    """A conversation goes on, and then two others part from it."""
    engine, jobs = serving(lm, cache=cache), []
    for prompt in (TEXT[:75], TEXT[:90], TEXT[:40] + [5] * 9, TEXT[:40] + [6] * 20):
        jobs.append(job(lm, prompt, logprobs=1))
        assert run(engine, jobs[-1]) == [alone(lm, prompt, logprobs=1, cache=cache)]
    assert [each.cached_tokens for each in jobs] == reused


def check_company(lm, cache=None):
    asked = [
        (TEXT[:50], 30, {}),
        (TEXT[100:103], 5, {"temperature": 1.0, "top_k": 9, "seed": 1}),
        (TEXT[200:260], 9, {"temperature": 0.7, "top_p": 0.8, "min_p": 0.01, "seed": 2}),
        (TEXT[300:305], 6, {"repetition_penalty": 1.5, "logprobs": 2}),
    ]
    jobs = [job(lm, prompt, count, **options) for prompt, count, options in asked]
    expected = [
        alone(lm, prompt, count, cache=cache, **options) for prompt, count, options in asked
    ]
    assert run(serving(lm, cache=cache), *jobs) == expected


def check_preemption(lm, monkeypatch, cache=None):
    """The pool holds the three prompts, and not all that follows them."""
    options = [{"logprobs": 1}, {"temperature": 1.0, "seed": 1}, {"presence_penalty": 1.0}]
    asked = [(TEXT[40 * i :][:33], {"stop_ids": ()} | own) for i, own in enumerate(options)]
    engine, preempted = serving(lm, 3, cache=cache), []
    limits = engine.scheduler.limits
    engine.scheduler = Scheduler(limits._replace(pages=dict.fromkeys(limits.pages, 12)))
    remove = engine.scheduler.remove

    def watch(sequence):
        preempted.append(bool(sequence.job.ids) and not sequence.job.is_over)
        remove(sequence)

    monkeypatch.setattr(engine.scheduler, "remove", watch)
    expected = [alone(lm, prompt, 150, cache=cache, **own) for prompt, own in asked]
    assert run(engine, *(job(lm, prompt, 150, **own) for prompt, own in asked)) == expected
    return any(preempted)


def check_drafts(lm, monkeypatch, cache=None, **options):
    """Drafts that are right for 0 to 3 tokens. Returns how many were accepted each time."""
    expected, accepted = alone(lm, TEXT[:50], 40, cache=cache, **options), []
    drafted = job(lm, TEXT[:50], 40, **options)

    def propose(_):
        right = expected[0][len(drafted.ids) :][:3]
        return [id + (place == len(accepted) % 4) for place, id in enumerate(right)]

    monkeypatch.setattr(Drafter, "propose", propose)
    monkeypatch.setattr(Drafter, "record", lambda _, count: accepted.append(count))
    assert run(serving(lm, drafts=True, cache=cache), drafted) == [expected]
    return accepted


def test_a_reused_prefix_gives_the_same_numbers(int4):
    check_prefixes(int4, [0, 64, 32, 32])


def test_jobs_that_join_and_leave_change_no_other(int4):
    check_company(int4)


def test_a_preempted_job_goes_on_with_the_same_numbers(int4, monkeypatch):
    assert check_preemption(int4, monkeypatch)


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1.0, "seed": 0}, {"frequency_penalty": 0.5, "logprobs": 1}]
)
def test_speculative_decoding_changes_nothing(int4, options, monkeypatch):
    assert check_drafts(int4, monkeypatch, **options)[:4] == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("variant", FAMILIES)
def test_every_kind_of_state_is_shared_and_reused_or_left_alone(variant, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, variant.partition("-")[0], **VARIANTS[variant])
    lm, (reused, takes_drafts) = models.load(tmp_path), FAMILIES[variant]
    check_prefixes(lm, reused)
    check_company(lm)
    assert check_preemption(lm, monkeypatch)
    assert bool(check_drafts(lm, monkeypatch, logprobs=0)) == takes_drafts


@pytest.mark.slow
def test_under_dynamic_rope_a_long_prompt_reuses_only_its_own_length(tmp_path, monkeypatch):
    write_checkpoint(tmp_path, **VARIANTS["llama-dynamic-stretched"])
    lm = models.load(tmp_path)
    check_prefixes(lm, [0, 0, 0, 0])
    assert check_drafts(lm, monkeypatch, logprobs=0)[:4] == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["int8", "int4"])
def test_a_cache_of_codes_is_shared_and_reused(int4, monkeypatch, cache):
    check_prefixes(int4, [0, 64, 32, 32], cache)
    check_company(int4, cache)
    assert check_drafts(int4, monkeypatch, cache, logprobs=0)


@pytest.mark.slow
@pytest.mark.devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_model_is_shared_and_reused(int4, kind, monkeypatch):
    lm = models.shard(int4, jax.make_mesh((2,), ("model",), (jax.sharding.AxisType[kind],)))
    check_prefixes(lm, [0, 64, 32, 32])
    check_company(lm)
    assert check_drafts(lm, monkeypatch, temperature=1.0, seed=0, logprobs=0)


def test_each_step_of_a_long_prefill_also_decodes(int4):
    engine, first, long = serving(int4), job(int4, TEXT[:490], 60), job(int4, TEXT[::-1], 5)
    engine.add(first)
    while not first.ids:
        engine.step()
    engine.add(long)
    steps = 0
    while not long.ids:
        engine.step()
        steps += 1
    assert steps >= 3 and len(first.ids) == 1 + steps
    late = job(int4, TEXT[:3], 70)
    run(engine, late)
    for each in (first, long, late):
        assert each.ids == alone(int4, each.prompt, each.max_tokens)[0]


def test_a_run_of_steps_is_as_long_as_fits_its_time(int4, monkeypatch):
    clock = types.SimpleNamespace(perf_counter=itertools.count(step=0.125).__next__)
    monkeypatch.setattr("bitfold.models.generation.engine.time", clock)  # Each call takes 1/8 s.
    engine, only = serving(int4, steps=8, seconds=0.25), job(int4, TEXT[:5], 24, stop_ids=())
    assert [len(only.ids) for _ in engine.run([only])][:6] == [1, 2, 4, 8, 16, 24]


def test_a_mask_is_read_before_each_token_and_binds_only_its_job(int4):
    engine, masked, free = serving(int4), job(int4, TEXT[:5], 6), job(int4, TEXT[:5], 6)
    engine.add(masked), engine.add(free)
    while not masked.is_over:
        only = np.arange(352) == 100 + 7 * len(masked.ids)
        masked.allowed = np.packbits(only, bitorder="little").view(np.uint32)
        engine.step()
    assert masked.ids == list(range(100, 142, 7)) and free.ids == alone(int4, TEXT[:5], 6)[0]
    (stuck := job(int4, TEXT[:5])).allowed = np.zeros(11, np.uint32)
    with pytest.raises(ValueError, match="Every token is banned or masked"):
        run(engine, stuck)


def test_a_step_that_fails_ends_its_jobs_and_not_those_that_wait(int4, monkeypatch):
    engine, jobs = serving(int4), [job(int4, TEXT[: 40 + i]) for i in range(3)]
    for each in jobs:
        engine.add(each)
    engine.step()

    def fail(config, params, memory, *_):
        jax.tree.map(lambda x: x.delete(), memory)
        raise RuntimeError

    with monkeypatch.context() as patch:
        patch.setattr(programs, "step", fail)
        engine.step()
    run(engine)
    assert [bool(each.error) for each in jobs] == [True, True, False]
    assert (jobs[2].ids, jobs[2].cached_tokens) == (alone(int4, TEXT[:42])[0], 0)


def test_a_job_that_fails_or_is_cancelled_harms_no_other(int4):
    engine, jobs = serving(int4), [job(int4, TEXT[i : i + 5], 20, logprobs=0) for i in range(4)]
    jobs[1].append = lambda token: 1 / 0
    for each in jobs:
        engine.add(each)
    for _ in engine.run():
        if len(jobs[2].ids) >= 3:
            jobs[2].cancel()
    assert isinstance(jobs[1].error, ZeroDivisionError) and 3 <= len(jobs[2].ids) < 3 + 4
    assert [each.ids for each in jobs[::3]] == [
        alone(int4, each.prompt, 20)[0] for each in jobs[::3]
    ]


def test_one_request_may_use_all_the_memory(int4):
    page = sequence_bytes(int4, 32, "float16")
    with pytest.raises(ValueError, match="Allow more memory"):
        serving(int4, memory=page - 1)
    engine = serving(int4, memory=16 * page)
    assert engine.context == 512
    with pytest.raises(ValueError, match="context holds 512"):
        engine.add(job(int4, TEXT))
    jobs = [job(int4, TEXT[i:500], 99, stop_ids=()) for i in (0, 1)]
    assert run(engine, *jobs) == [alone(int4, TEXT[i:500], 12 + i) for i in (0, 1)]
    assert [each.ended_by for each in jobs] == ["context"] * 2


def test_a_draft_continues_the_latest_longest_match_and_backs_off(int4):
    growing = job(int4, [9, 1, 2, 3, 4, 5, 6, 1, 2, 3, 7, 7, 9, 1, 2, 3])
    drafter = Drafter(growing)
    assert drafter.propose() == [4, 5, 6]
    drafter.record(0)
    assert drafter.propose() == []
    growing.ids += [8, 4, 5, 6]
    assert drafter.propose() == []  # Three tokens are no longer enough.
    growing.ids += [1]
    assert drafter.propose() == [2, 3, 7]
    assert Drafter(job(int4, [5] * 4)).propose() == [5] * 3
    assert Drafter(job(int4, np.arange(2, 50))).propose() == []


def test_an_accelerator_prefills_in_few_large_steps(tmp_path, monkeypatch):
    settings = VARIANTS["ministral"] | {"max_position_embeddings": 4096, "num_attention_heads": 2}
    lm = models.load(write_checkpoint(tmp_path, "ministral", **settings))
    prompt, sizes, step = random_ids(2048 + 300).tolist(), [], programs.step

    def recorded(config, params, memory, batch, *others):
        sizes.append(batch.tokens.size)
        return step(config, params, memory, batch, *others)

    expected = models.generate(lm, prompt, max_tokens=3, stop_ids=())
    monkeypatch.setenv("BITFOLD_KERNELS", "jax")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(programs, "step", recorded)
    assert models.generate(lm, prompt, max_tokens=3, stop_ids=()).ids == expected.ids
    assert sizes == [2048, 512, 1]
