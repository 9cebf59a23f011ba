"""Constraints and biases in the engine, where a job gets the tokens that it gets alone."""

import json
import types
from typing import Literal

import jax
import numpy as np
import pydantic
import pytest
from pydantic import Field

from bitfold import models
from bitfold.errors import InputError
from bitfold.models.generation.constraints import masks
from bitfold.models.generation.engine import Engine
from bitfold.models.generation.memory import sequence_bytes
from bitfold.models.generation.scheduler import Scheduler
from bitfold.ops.backends import callbacks
from bitfold.ops.backends.dispatch import current

from ..checkpoints import write_checkpoint
from ..families.test_decoders import VARIANTS
from .test_engine import TEXT, alone, job, run, serving

needs_kernels = pytest.mark.skipif(current().library != "cpu", reason="it needs the CPU kernels")


class Pet(pydantic.BaseModel):
    species: Literal["cat", "dog"]
    nickname: str = Field(max_length=12)
    weights: list[bool] = Field(min_length=6, max_length=9)


SAMPLED = {"schema": Pet, "temperature": 1, "seed": 0, "logprobs": 1}


def stepwise(lm, prompt=TEXT[:9]):
    """Returns what a job gets when each step is a call of its own."""
    only = job(lm, prompt, 200, **SAMPLED)
    return run(serving(lm, steps=1, stops=[1]), only)[0]


def spy(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args[1:]) or method(*args))
    return calls


def test_answers_fit_a_schema_in_every_call(int4):
    answers = models.generate_batch(int4, ["a cat", "a dog"], **SAMPLED)
    for answer in answers:
        Pet.model_validate_json(answer.text, strict=True)
        assert answer.ended_by == "stop" and len(answer.logprobs) == len(answer.ids)
    assert answers[0].text != answers[1].text
    pieces = models.stream(int4, "a cat", **SAMPLED)
    assert "".join(pieces) == answers[0].text
    cut = models.generate(int4, "a cat", raw=True, max_tokens=3, **SAMPLED)
    assert cut.ended_by == "max_tokens" and '{"species'.startswith(cut.text)


def test_any_stop_token_ends_a_whole_answer_and_none_a_part(int4):
    [letter] = int4.tokenizer.encode("x")
    options = SAMPLED | {"schema": {"type": "string", "minLength": 3, "maxLength": 3}}
    only = job(int4, "a", stop_ids=[1, letter], logit_bias={letter: 100}, **options)
    run(serving(int4, stops=[1, letter]), only)
    assert len(json.loads(int4.tokenizer.decode(only.ids))) == 3 and only.logprobs[-1].id == letter
    with pytest.raises(InputError, match="needs a stop token"):
        models.generate(int4, "a", schema=Pet, stop_ids=())


def check_company(lm, monkeypatch, **settings):
    expected = [stepwise(lm), alone(lm, TEXT[:20], 40)]
    calls = spy(monkeypatch, Engine, "_run")
    jobs = job(lm, TEXT[:9], 200, **SAMPLED), job(lm, TEXT[:20], 40)
    assert run(serving(lm, steps=16, stops=[1], **settings), *jobs) == expected
    return len(jobs[0].ids) / len(calls)


@needs_kernels
def test_masks_are_made_within_a_run_and_bind_only_their_job(int4, monkeypatch):
    monkeypatch.setattr(masks.Constraint, "is_resting", False)
    assert check_company(int4, monkeypatch) > 5


@needs_kernels
def test_a_job_with_slow_masks_sits_out_while_another_runs(int4, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0, thread_time=iter(range(9999)).__next__)
    monkeypatch.setattr(masks, "time", clock)  # Each mask takes a second.
    slow, free = job(int4, TEXT[:9], 200, **SAMPLED), job(int4, TEXT[:20], 60)
    for _ in serving(int4, steps=16, stops=[1]).run([slow, free]):
        assert free.is_over or len(slow.ids) <= len('{"species": "')  # So far, all is forced.
    assert slow.ids == stepwise(int4)[0] and len(free.ids) == 60


@pytest.mark.parametrize("calls_back", [True, False])
def test_forced_tokens_and_copied_text_are_drafts_that_change_nothing(
    int4, calls_back, monkeypatch
):
    prompt = TEXT[:5] + int4.tokenizer.encode('"weights": [true, true, 12, false, true, cat')
    expected, engine = stepwise(int4, prompt), serving(int4, stops=[1], drafts=True)
    engine._calls_back &= calls_back
    previews, steps = (
        spy(monkeypatch, masks.Constraint, "preview"),
        spy(monkeypatch, Engine, "_run"),
    )
    assert run(engine, job(int4, prompt, 200, **SAMPLED)) == [expected]
    assert len(previews) > 8 and len(steps) < 0.6 * len(expected[0])


def test_a_draft_is_cut_where_the_grammar_forbids_it(int4):
    constraint = job(int4, "a", schema={"type": "array", "items": {"type": "integer"}}).constraint
    before = constraint.allowed
    draft = [id for text in "[7x" for id in int4.tokenizer.encode(text)]
    allowed = constraint.preview(draft)
    assert len(allowed) == 2 and constraint.follow([]) is before
    np.testing.assert_array_equal(constraint.follow(draft[:2]), allowed[1])


def test_a_draft_that_leads_to_a_failure_is_dropped(int4):
    schema = {"type": "string", "pattern": "^(a|bc{11000})$"}
    constraint = job(int4, "a", schema=schema).constraint
    quote, a, b = (int4.tokenizer.encode(text)[0] for text in '"ab')
    assert len(constraint.preview([quote, b])) == 1
    assert constraint.follow([quote, a, quote])[0] == 1 << 1  # Only the stop token is left.


def test_a_preempted_job_keeps_its_place_in_the_grammar(int4, monkeypatch):
    options = SAMPLED | {"schema": {"type": "string", "minLength": 300}}
    memory = 1.01 * sequence_bytes(int4, 256, "float16")
    engine, removed = serving(int4, stops=[1], memory=memory), spy(monkeypatch, Scheduler, "remove")
    monkeypatch.setattr(masks.Constraint, "is_resting", False)
    lengths, jobs = [], [job(int4, TEXT[i : i + 9], 150, **options) for i in range(2)]
    for _ in engine.run(jobs):
        lengths += [len(each.job.ids) for [each] in removed[len(lengths) :]]
    assert 0 < lengths[0] < 150
    again = job(int4, TEXT[1:10], 150, **options)
    assert run(serving(int4, stops=[1]), again)[0][0] == jobs[1].ids


def test_a_grammar_that_fails_midway_ends_only_its_job(int4):
    endless = {"type": "string", "pattern": "^[ab]{3}c{100000}$"}
    engine = serving(int4, stops=[1])
    engine.add(failing := job(int4, TEXT[:9], schema=endless))
    assert run(engine, job(int4, TEXT[:20])) == [alone(int4, TEXT[:20])]
    assert "cannot be enforced" in str(failing.error) and failing.ended_by is None


def test_a_bias_changes_the_pick_but_not_the_logprobs_or_a_neighbour(int4):
    free, engine = job(int4, TEXT[:9], 3, logprobs=2), serving(int4)
    run(engine, free)
    (best, _), (second, logprob) = free.logprobs[0].top
    jobs = [job(int4, TEXT[:9], 3, logprobs=2, logit_bias=b) for b in ({best: -100}, {}, {0: 100})]
    run(engine, *jobs)
    assert (jobs[0].ids[0], jobs[0].logprobs[0].logprob) == (second, logprob)
    assert jobs[0].logprobs[0].top == free.logprobs[0].top
    assert jobs[1].logprobs == free.logprobs and jobs[2].ids == [0, 0, 0]


@pytest.mark.parametrize(
    "bias", [{333: 1}, {-1: 1}, {"5": 1}, {5: 101}, {5: np.nan}, dict.fromkeys(range(1025), 1)]
)
def test_a_bad_bias_is_refused(int4, bias):
    with pytest.raises(InputError, match="logit_bias takes"):
        models.generate(int4, "a", logit_bias=bias)


@needs_kernels
def test_a_callback_changes_its_values_and_its_error_reaches_the_caller():
    def double(x, values):
        np.frombuffer(values, np.int32)[:] += 2 * np.frombuffer(x, np.int32)

    call, x = jax.jit(callbacks.call_back), np.arange(3, dtype=np.int32)
    with callbacks.registered(double) as key:
        assert call(key, x, x).tolist() == [0, 3, 6]
    assert call(key, x, x).tolist() == call(callbacks.NO_CALLBACK, x, x).tolist() == [0, 1, 2]
    with pytest.raises(ZeroDivisionError), callbacks.registered(lambda *_: 1 / 0) as key:
        call(key, x, x).block_until_ready()


@pytest.mark.devices
def test_a_sharded_model_takes_a_constraint_and_a_bias(int4):
    split = models.shard(int4, jax.make_mesh((2,), ("model",), devices=jax.devices()[:2]))
    [letter] = int4.tokenizer.encode("x")
    answer = models.generate(split, "a cat", logit_bias={letter: 100}, **SAMPLED)
    assert Pet.model_validate_json(answer.text, strict=True).nickname == "x" * 12


@pytest.mark.slow
def test_a_recurrent_model_takes_a_constraint(tmp_path, monkeypatch):
    lm = models.load(write_checkpoint(tmp_path, "qwen3_5_text", **VARIANTS["qwen3_5_text"]))
    rests = iter(np.random.default_rng(0).random(9999) < 0.2)
    monkeypatch.setattr(masks.Constraint, "is_resting", property(lambda _: next(rests)))
    check_company(lm, monkeypatch, drafts=True)


@pytest.mark.slow
def test_a_vocabulary_from_gguf_takes_a_constraint(llama_folder, tmp_path):
    models.export_gguf(tmp_path / "a.gguf", models.quantize(llama_folder, "int8"))
    answer = models.generate(models.load(tmp_path / "a.gguf"), "a cat", **SAMPLED)
    Pet.model_validate_json(answer.text, strict=True)
