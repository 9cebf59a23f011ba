"""Runs jobs by continuous batching: it plans each step, runs it, and hands out the tokens."""

import functools
import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import jax
import numpy as np

from bitfold import meshes
from bitfold.defaults import MAX_SLOTS
from bitfold.errors import InputError
from bitfold.formats.layout import ceil_div, next_power_of_two
from bitfold.models.checks import NOT_FINITE
from bitfold.models.families.protocol import EncoderDecoderFamily
from bitfold.models.generation import programs, sources
from bitfold.models.generation.batches import Shape, Work, lay_out, lay_out_biases
from bitfold.models.generation.constraints import vocabularies
from bitfold.models.generation.constraints.masks import Constraint, Masker
from bitfold.models.generation.drafts import DRAFT_STEP, Drafter, forced_draft
from bitfold.models.generation.jobs import Job, Logprobs
from bitfold.models.generation.memory import Memory, cache_dtype
from bitfold.models.generation.scheduler import MAX_STEPS, Scheduler, Sequence
from bitfold.models.language_model import ContextError, LanguageModel
from bitfold.ops import sampling
from bitfold.ops.backends import callbacks
from bitfold.ops.backends.dispatch import current
from bitfold.ops.sampling import Bans, Picked

_MIN_CHUNK = _MAX_PADDING = 32
_STEP_COST = 8  # In tokens: what a step costs however few it has, to read the weights.
_SCORED_CHUNK = 64  # The tokens in a step that scores a prompt, all of which have logits.
_MIN_CONTEXT = 512  # A context is a power of two, so that few are compiled.
_USUAL_TOP = 20  # Logprobs, the most that OpenAI's API gives.
# Decoding steps in a run, where some may be wasted: after a stop string, or instead of a draft.
_SHORT_RUN = 16
RESPONSIVE = 0.1  # Seconds for a run while someone reads along, or a request may arrive.


class Engine:
    """Belongs to one thread. A job's failure is put in its `error`, and ends no other job.

    Args:
      slots: The most jobs that run at once. The others wait.
      context: The most tokens in a sequence, if the memory holds them.
      memory: The bytes for caches. With it the engine is a server's: it caches prefixes, scores
        prompts, and has a step for every power of two.
      steps: The most decoding steps in one call of `step`.
      seconds: If set, a call takes only as many of those as lasted this long the last time.
      top: The most logprobs that a job may ask for.
      source_context: The most positions of an encoder-decoder's source, if not the model's.
      narrow: As in `programs.Rules`.
    """

    def __init__(
        self,
        lm: LanguageModel,
        slots: int,
        context: int,
        *,
        memory: float | None = None,
        steps: int = MAX_STEPS,
        seconds: float | None = None,
        top: int = _USUAL_TOP,
        stops: Collection[int] = (),
        bans: Bans | None = None,
        cache: str | None = None,
        drafts: bool = False,
        source_context: int | None = None,
        narrow: Any = None,
    ) -> None:
        self._lm, self._serves, self._dtype = lm, memory is not None, cache_dtype(lm, cache)
        self._memory = Memory(lm, self._dtype, slots, context, memory, self._serves, source_context)
        self.scheduler = Scheduler(limits := self._memory.limits)
        self.slots, self.context = slots, limits.context
        self._is_recurrent = limits.snapshots is not None
        # On an accelerator, padding costs less than another step and its compilation. But a
        # family's own KV cache has room for only a page of it.
        self._pads = current().is_accelerator and not self._is_recurrent
        # A recurrent state cannot roll back a rejected draft.
        self._drafts = drafts and not self._is_recurrent
        self._drafter: Drafter | None = None
        # Otherwise each step with a constraint is a run. On a mesh, every device would call back.
        self._calls_back = current().library == "cpu" and not meshes.mesh_of(lm.params)
        self._max_steps = MAX_STEPS if top <= _USUAL_TOP else 1  # Or the results would be large.
        self._steps, self._is_decoding_due = min(steps, self._max_steps), False
        self._seconds, self._steps_in_time = seconds, 1 if seconds else MAX_STEPS
        self._stops, self._vocabulary = set(stops), lm.config.vocabulary
        is_stop = np.isin(np.arange(self._vocabulary), list(stops))
        rules = programs.Rules(is_stop, bans or Bans.of(), min(top, self._vocabulary), narrow)
        self._rules = jax.device_put(rules)
        self._decoding_shapes, self._prefill_shapes = self._shapes()

    @classmethod
    def for_jobs(
        cls, lm: LanguageModel, jobs: Collection[Job], slots: int | None = None, **settings: Any
    ) -> Self:
        """Returns an engine that is just large enough for these jobs."""
        longest = max(len(job.prompt) + job.max_tokens for job in jobs)
        context = min(max(next_power_of_two(longest), _MIN_CONTEXT), lm.config.context)
        top = max(job.top or 0 for job in jobs)
        top = next_power_of_two(top) if top > _USUAL_TOP else top and _USUAL_TOP
        slots = slots or min(next_power_of_two(len(jobs)), MAX_SLOTS)
        if isinstance(config := lm.config, EncoderDecoderFamily):
            longest = max(
                _MIN_CONTEXT, *(len(job.source) for job in jobs if job.source is not None)
            )
            settings["source_context"] = sources.padded_length(config, longest)
        return cls(lm, slots, context, top=top, **settings)

    @classmethod
    def serving(cls, lm: LanguageModel, slots: int, memory: float, **settings: Any) -> Self:
        return cls(lm, slots, lm.config.context, memory=memory, seconds=RESPONSIVE, **settings)

    @property
    def is_busy(self) -> bool:
        return bool(self.scheduler.waiting or self.scheduler.running)

    def check(self, job: Job) -> None:
        if len(job.prompt) >= self.context:
            raise ContextError(
                f"The prompt has {len(job.prompt)} tokens, and within the memory limit the context "
                f"holds {self.context}. Shorten it, or allow more memory."
            )
        room = self._memory.source_context
        if job.source is not None and job.source.ndim == 1 and len(job.source) > room:
            raise ContextError(
                f"The prompt has {len(job.source)} tokens, and within the memory limit the encoder "
                f"reads {room}. Shorten it, or allow more memory."
            )

    def add(self, job: Job) -> None:
        self.check(job)
        variant = self._serves and programs.rope_variant(self._lm.config, job.length)
        self.scheduler.add(job, (job.scope, variant) if self._serves else None)

    def run(self, jobs: Collection[Job] = ()) -> Iterator[None]:
        """Adds `jobs`, and yields after each step until all is done. It raises their errors."""
        for job in jobs:
            self.add(job)
        while self.is_busy:
            self.step()
            if error := next((job.error for job in jobs if job.error), None):
                raise error
            yield

    def warm_ups(self) -> list[Callable[[], object]]:
        """Returns calls that together compile all that an idle server's engine can need."""

        def others() -> None:
            programs.rope_variant(self._lm.config, 1)
            vocabularies.prepare(self._lm.tokenizer, self._vocabulary, frozenset(self._stops))
            self._memory.write_history(0, [0])
            self._memory.restore(0, None)
            if self._memory.limits.snapshots:
                self._memory.save(0, 0)
                self._memory.restore(0, 0)

        shapes = dict.fromkeys([*self._decoding_shapes, *self._prefill_shapes, self._scored_shape])
        encodings = [functools.partial(self._encode, x, 0) for x in self._source_examples()]
        return [others, *encodings, *(functools.partial(self._run, {}, shape) for shape in shapes)]

    def idle_arguments(self, tokens: int) -> tuple[Any, ...]:
        """Returns `programs.step`'s, after the weights, for a step with room for so many tokens."""
        shape = _fitting([*self._decoding_shapes, *self._prefill_shapes], tokens)
        batch, outputs, _ = self._lay_out({}, shape)
        return self._memory.arrays, batch, outputs, self._rules

    def step(self) -> None:
        """Runs one step with chunks of prompts, or a run of decoding steps."""
        self.scheduler.admit()
        try:
            self._set_slots()
            work, shapes = self._plan()
            counts = {each: len(ids) + steps - 1 for each, (ids, steps, _) in work.items()}
            if work := {each: work[each] for each in self.scheduler.allocate(counts)}:
                self._run(work, _fitting(shapes, sum(len(each.tokens) for each in work.values())))
        except Exception as error:  # The memory may have been donated to the step that failed.
            for each in self.scheduler.running:
                each.job.error = error
            self.scheduler.clear()
            self._memory.clear()

    def _shapes(self) -> tuple[list[Shape], list[Shape]]:
        """Returns those for decoding and those for prefill, smallest first.

        Each token is a row, so that any mix of sequences fits. A recurrent layer needs a row for
        each sequence instead, and so its model prefills one prompt at a time.
        """
        powers = [2**n for n in range(self.scheduler.limits.chunk.bit_length())]
        chunks = [size for size in powers if size >= _MIN_CHUNK]
        few = [n for n in powers if n < self.slots] if self._serves else [ceil_div(self.slots, 4)]
        sizes = sorted({*few, self.slots, *[DRAFT_STEP] * self._drafts})
        decoding = [Shape(size, 1, size) for size in sizes]
        if self._is_recurrent:
            return decoding, [Shape(1, size, 1) for size in chunks]
        larger = [size for size in (powers if self._serves else chunks) if size > sizes[-1]]
        return decoding, [*decoding, *(Shape(size, 1, self.slots) for size in larger)]

    @property
    def _scored_shape(self) -> Shape:
        rows = 1 if self._is_recurrent else _SCORED_CHUNK
        return Shape(rows, _SCORED_CHUNK // rows, _SCORED_CHUNK)

    def _set_slots(self) -> None:
        for each in self.scheduler.running:
            if each.slot in self.scheduler.restores:
                self._memory.restore(each.slot, self.scheduler.restores.pop(each.slot))
                if self._rules.bans.prefixes.size or each.job.sampling.has_penalty:
                    self._memory.write_history(each.slot, each.job.tokens(0, each.end))
                if each.job.source is not None:
                    self._encode(each.job.source, each.slot)

    def _encode(self, source: np.ndarray, slot: int) -> None:
        config, arrays = self._lm.config, self._memory.arrays
        assert isinstance(config, EncoderDecoderFamily)
        where = np.int32(len(source) // config.source_stride), np.int32(slot)
        padded = sources.padded(config, source)
        encoded = programs.encode(config, self._lm.params, arrays.sources, padded, *where)
        self._memory.arrays = arrays._replace(sources=encoded)

    def _source_examples(self) -> list[np.ndarray]:
        """Returns a text of each length that is compiled."""
        if not isinstance(config := self._lm.config, EncoderDecoderFamily):
            return []
        lengths = {sources.padded_length(config, n) for n in range(self._memory.source_context)}
        return [np.zeros(length, np.int32) for length in sorted(lengths)]

    def _plan(self) -> tuple[dict[Sequence, Work], list[Shape]]:
        """Returns each sequence's work, and the shapes that may hold it."""
        decoding = [each for each in self.scheduler.running if each.is_decoding]
        prefilling = self.scheduler.prefill_order()
        awake = [each for each in decoding if not self._must_rest(each.job.constraint)]
        decoding = awake if awake or prefilling else decoding
        if not prefilling or (decoding and self._is_decoding_due):
            self._is_decoding_due = False
            return self._plan_decoding(decoding), self._decoding_shapes
        if self._is_recurrent:
            decoding, prefilling, self._is_decoding_due = [], prefilling[:1], self._serves
        is_scoring = prefilling[0].job.is_scoring
        prefilling = [each for each in prefilling if is_scoring or not each.job.is_scoring]
        shapes = [self._scored_shape] if is_scoring else self._prefill_shapes
        tokens = len(decoding) + sum(each.chunk for each in prefilling)
        size = (
            _fitting(shapes, tokens).size
            if self._pads
            else _step_size(shapes, tokens, len(decoding))
        )
        work = {each: Work(each.job.ids[-1:]) for each in decoding}
        room = size - len(work)
        for each in prefilling:
            if count := min(room, each.chunk):
                work[each], room = Work(each.job.tokens(each.computed, count)), room - count
        return work, shapes

    def _plan_decoding(self, decoding: list[Sequence]) -> dict[Sequence, Work]:
        steps, switches = min(self._steps, self._steps_in_time), self._lm.config.rereads_after
        # No run passes a length at which RoPE changes, and a bare mask is for one token.
        ahead = [switch - each.computed for switch in switches for each in decoding]
        ahead += [1 for s in decoding if s.job.allowed is not None and not s.job.constraint]
        reach = min([MAX_STEPS, *(n for n in ahead if n > 0)])
        if not self._calls_back and any(each.job.constraint for each in decoding):
            steps = 1
        if self.scheduler.waiting or any(each.job.has_stop_strings for each in decoding):
            steps = min(steps, _SHORT_RUN)
        if self._drafts and len(decoding) == 1:  # It speculates only at batch size 1.
            [only] = decoding
            if self._drafter is None or self._drafter.job is not only.job:
                self._drafter = Drafter(only.job)
            if min(reach, only.remaining) >= DRAFT_STEP and (work := _drafted(self._drafter)):
                return {only: work}
            steps = min(steps, DRAFT_STEP if self._drafter.is_warm else _SHORT_RUN)
        return {s: Work(s.job.ids[-1:], min(steps, reach, s.remaining)) for s in decoding}

    def _must_rest(self, constraint: Constraint | None) -> bool:
        """In a server, a job with slow masks sits out some steps, so as not to slow the others."""
        is_shared = self._serves and len(self.scheduler.running) > 1
        return is_shared and constraint is not None and constraint.is_resting

    def _lay_out(
        self, work: Mapping[Sequence, Work], shape: Shape
    ) -> tuple[programs.Batch, programs.Outputs, dict[Sequence, range]]:
        """A server's steps all have biases and a masker, so that no request needs a compilation."""
        batch, outputs, owned = lay_out(
            self.scheduler, work, shape, self._max_steps, self._vocabulary
        )
        if self._serves or any(each.job.biases for each in work):
            outputs = outputs._replace(biases=lay_out_biases(owned, shape))
        if self._calls_back and (self._serves or any(each.job.constraint for each in work)):
            outputs = outputs._replace(masker=callbacks.NO_CALLBACK)
        return batch, outputs, owned

    def _call(
        self, work: Mapping[Sequence, Work], shape: Shape
    ) -> tuple[Picked, dict[Sequence, range], dict[Sequence, int]]:
        """Runs the program. Returns its tokens, and each sequence's outputs and number of steps."""
        batch, outputs, owned = self._lay_out(work, shape)
        looping = (each for each in work if work[each].steps > 1)
        constraints = {owned[s].start: s.job.constraint for s in looping if s.job.constraint}
        speculates = self._drafts and len(work) == 1

        def pauses(constraint: Constraint) -> bool:
            return self._must_rest(constraint) or (speculates and bool(forced_draft(constraint)))

        with callbacks.registered(masker := Masker(constraints, pauses)) as key:
            outputs = outputs._replace(masker=key) if constraints else outputs
            self._memory.arrays, picked = programs.step(
                self._lm.config, self._lm.params, self._memory.arrays, batch, outputs, self._rules
            )
            picked = jax.tree.map(meshes.to_host, picked)
        steps = {s: masker.left_after.get(owned[s].start, work[s].steps) for s in work}
        return picked, owned, steps

    def _run(self, work: Mapping[Sequence, Work], shape: Shape) -> None:
        config, memory, scheduler = self._lm.config, self._memory, self.scheduler
        start = time.perf_counter()
        picked, owned, taken = self._call(work, shape)
        if self._seconds and work and all(each.is_decoding for each in work):
            each_step = (time.perf_counter() - start) / max(taken.values())
            self._steps_in_time = math.ceil(self._seconds / each_step)
        for sequence, steps in taken.items():
            job, ids = sequence.job, work[sequence].tokens
            computed = sequence.computed + len(ids) + steps - 1
            try:
                self._read(sequence, ids[sequence.pending :], steps, owned[sequence], picked)
            except Exception as error:
                job.error = error
            snapshot = scheduler.advance(sequence, min(computed, job.length - 1))
            if snapshot is not None:
                memory.save(sequence.slot, snapshot)
            if any(sequence.prefill_length <= n < job.length for n in config.rereads_after):
                scheduler.remove(sequence)  # Its keys are stale, so it is prefilled again.
                if not job.is_over:
                    self.add(job)

    def _read(
        self, sequence: Sequence, draft: list[int], steps: int, outputs: range, picked: Picked
    ) -> None:
        """Gives a job its picked tokens, up to the first that differs from its draft."""
        job, before = sequence.job, len(sequence.job.ids)
        for place in ((step, output) for step in range(steps) for output in outputs):
            token, logprobs = int(picked.tokens[place]), None
            if job.top is not None:
                own, *others = picked.logprobs[place][: 1 + job.top].tolist()
                top = zip(picked.ids[place][: job.top].tolist(), others, strict=True)
                logprobs = Logprobs(token, own, list(top))
            self._accept(sequence, token, logprobs)
            if job.is_over or (draft and job.ids[before:] != draft[: len(job.ids) - before]):
                break
        if draft and self._drafter:
            self._drafter.record(len(job.ids) - before - 1)
        if job.constraint and not job.is_over:
            job.allowed = job.constraint.follow(job.ids)

    def _accept(self, sequence: Sequence, token: int, logprobs: Logprobs | None) -> None:
        job = sequence.job
        if job.is_over:
            return
        if token == sampling.NOT_FINITE:
            advice = ', or try cache="float32"' * (self._dtype != "float32")
            raise InputError(f"{NOT_FINITE}{advice}.")
        if token == sampling.NONE_ALLOWED:
            raise InputError("Every token is banned or masked. Allow at least one.")
        if job.is_scoring:
            assert job.prompt_logprobs is not None and logprobs
            job.prompt_logprobs.append(logprobs)
            return
        if sequence.remaining:
            job.logprobs += [logprobs] if logprobs else []
            if token in self._stops:
                job.end("stop")
            else:
                job.append(token)
        if not (job.is_over or sequence.remaining):
            job.end("max_tokens" if len(job.ids) == job.max_tokens else "context")


def _drafted(drafter: Drafter) -> Work | None:
    """Returns the work of verifying a draft, as far as the job's grammar allows it."""
    job, draft, masks = drafter.job, drafter.propose(), []
    if job.constraint:
        masks = job.constraint.preview(draft)
        draft = draft[: len(masks)]
    return Work([job.ids[-1], *draft], masks=tuple(masks)) if draft else None


def _fitting(shapes: list[Shape], tokens: int) -> Shape:
    """Returns the first shape that holds so many tokens, or else the last."""
    return next((shape for shape in shapes if shape.size >= tokens), shapes[-1])


def _step_size(shapes: list[Shape], tokens: int, decoding: int) -> int:
    """Returns the size that holds all tokens, or the one before if a second step saves padding."""
    size = _fitting(shapes, tokens).size
    smaller = max((each.size for each in shapes if decoding < each.size < size), default=size)
    in_two = smaller + _STEP_COST + _fitting(shapes, tokens - smaller).size
    return smaller if in_two < size or size - tokens >= _MAX_PADDING else size
