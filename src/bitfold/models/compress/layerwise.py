"""A language model's statistics, gathered a layer at a time and without holding it in float.

A forward pass leaves each layer's inputs in a temporary folder. A sweep then carries the gradients
of random probes of the predictions back through the layers, last to first.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat.runtime import untuned_jit
from bitfold.formats.layout import ceil_div
from bitfold.formats.packing import packed_bytes
from bitfold.io.scratch import temporary_folder
from bitfold.models import network
from bitfold.models.compress import corpus, probes
from bitfold.models.compress.stand_ins import StandIns
from bitfold.models.families.building_blocks import Params, scope
from bitfold.models.families.protocol import DecoderFamily
from bitfold.ops.backends.dispatch import current
from bitfold.ptq.device_sums import recorder_for, sums_in, with_sums
from bitfold.ptq.journal import Journal
from bitfold.ptq.pipeline import Sweep
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.stand_in import STAND_IN, transposed
from bitfold.ptq.statistics import StackStatistics
from bitfold.ptq.threads import for_each
from bitfold.transform.interception import intercept
from bitfold.transform.planning import Plan

_SURVEYED = 16  # Sequences.
_SHORT_LENGTH, _ROWS_AN_INPUT = 192, 3
# The time of each stage for a weight, beside that of encoding it. It serves to tell the time left.
_STAND_INS, _TEXT, _FORWARD, _SWEEP = (Fraction(tenths, 10) for tenths in (1, 4, 4, 15))

# A function and its first arguments. It then takes params, states and ids.
_BoundFunction = tuple[Any, ...]
_Batches = Sequence[Any]  # Of sequences. Each is a pytree, which stays where a program left it.


def widest_input(config: DecoderFamily) -> int:
    """Returns the most input features that any of the model's matrices has."""
    return max(shape[-2] for shape in config.shapes().values() if len(shape) > 1)


def _own_length(config: DecoderFamily) -> int:
    """A narrow model learns nearly as much from shorter sequences."""
    is_enough = _ROWS_AN_INPUT * widest_input(config) <= corpus.SEQUENCES * _SHORT_LENGTH
    return min(_SHORT_LENGTH if is_enough else config.context, corpus.sequence_length(config))


@contextlib.contextmanager
def layerwise_statistics(
    plan: Plan,
    config: DecoderFamily,
    ids: np.ndarray | None,
    steps: StepCounter,
    journal: Journal | None = None,
) -> Iterator["_Statistics"]:
    """Calibrates on sequences `ids` `[B, T]`, or without them on text that the model writes."""
    tokens = corpus.SEQUENCES * _own_length(config) if ids is None else ids.size
    states = 2 * (config.layers + 1) * tokens * config.block_input_size
    stand_ins = sum(packed_bytes(w.shape, STAND_IN, axes) for w, axes in plan.targets.values())
    with temporary_folder(states + stand_ins) as folder:
        yield _Statistics(plan, config, ids, folder, steps, (journal or Journal()).notes)


class _Statistics:
    """The `StatisticsSource` of a language model. It runs packed stand-ins for the weights."""

    def __init__(
        self,
        plan: Plan,
        config: DecoderFamily,
        ids: np.ndarray | None,
        folder: Path,
        counter: StepCounter,
        notes: dict[str, Any],
    ) -> None:
        self._plan, self._config, self._folder, self._counter = plan, config, folder, counter
        self._text, self._notes = notes.get("text", ids), notes
        self._sequences = corpus.SEQUENCES if ids is None else len(ids)
        self._paths: set[str] = set()
        self._firsts = network.first_of_each_kind(config)
        self._shapes: dict[int, Any] = {}  # Of a batch of each layer's inputs, once they are kept.
        self.warns_of_few_rows = True
        self.survey_share: float | None = min(1, _SURVEYED / self._sequences)

    def sweep(
        self, paths: Sequence[str], is_survey: bool = False, done: Collection[str] = ()
    ) -> Sweep:
        """Yields the statistics of one layer's weights at a time, and last those of the others."""
        if not (left := set(paths).difference(done)):
            return iter(())
        if not self._paths:
            self._paths = set(paths)
            self._counter.expect(
                len(paths) * (_STAND_INS + _TEXT * (self._text is None) + _FORWARD)
            )
        # An earlier run's place will do if no weight that it has passed is still wanted.
        name, layers = "survey" if is_survey else "sweep", self._config.layers
        first = int(self._notes.get(f"{name} layer", layers))
        passed = tuple(map(self._config.layer_prefix, range(first, layers)))
        first = layers if any(path.startswith(passed) for path in left) else first
        sequences = min(_SURVEYED, self._sequences) if is_survey else self._sequences
        each = _SWEEP * Fraction(len(paths) * sequences, self._sequences * (layers + 1))
        self._counter.expect(each * (first + 1))
        return self._counter.count(self._sweep(name, sequences, first), each)

    def _prepare(self) -> None:
        """Packs the stand-ins, samples any text, and runs the forward pass."""
        config, counter, ids, weights = self._config, self._counter, self._text, len(self._paths)
        count = functools.partial(counter.count, each=_STAND_INS)
        self._stand_ins = StandIns(self._plan, self._paths, self._folder, count)
        if ids is None:
            text = corpus.sampled(self._stand_ins.whole_model(), longest=_own_length(config))
            text = counter.count(text, _TEXT * weights / self._sequences)
            ids = self._notes["text"] = np.stack(list(text))
        parts = ([p for p in names if p in self._paths] for names in self._stand_ins.parts)
        *layers, others = ([self._plan.targets[path] for path in part] for part in parts)
        self._recorder = recorder_for([*layer, *others] for layer in layers)
        lanes, widest = self._recorder.lanes, ids.shape[1] * widest_input(config)
        limit = self._recorder.max_activations // widest
        self._batch = max(
            (n for n in (2, 4) if n <= limit and len(ids) % (n * lanes) == 0), default=1
        )
        self._ids = np.split(ids, len(ids) // self._batch)

        outer = self._stand_ins.layer(config.layers)
        embedded = [_forward((_embed, config), outer, None, batch) for batch in self._ids]
        states, inputs = zip(*embedded, strict=True)
        del embedded
        for index in counter.count(range(config.layers), _FORWARD * weights / config.layers):
            pairs = [(x, own[index]) for x, own in zip(states, inputs, strict=True)]
            self._keep(index, pairs)
            own = scope(self._stand_ins.layer(index), config.layer_prefix(index))
            states = self._map(
                functools.partial(_forward, self._layer(index), own, ids=None), pairs
            )
        self._keep(config.layers, states)
        draws = np.random.default_rng(0).random((*ids.shape, 2 * probes.PAIRS), np.float32)
        sequences = (
            jax.tree.map(operator.itemgetter(np.s_[row : row + 1]), batch)
            for batch in jax.device_get(states)
            for row in range(self._batch)
        )
        drawn = self._map(
            functools.partial(probes.draw, config, outer), [*sequences], draws[:, None]
        )
        self._drawn = np.split(np.stack(drawn), len(self._ids))

    def _sweep(self, name: str, sequences: int, first: int) -> Sweep:
        """Starts with the layer before `first`, from the notes of this `name`."""
        if not self._shapes:
            self._prepare()
        config, count = self._config, sequences // self._batch
        outer, nothing = self._observe(self._stand_ins.layer(config.layers)), [None] * count
        x = self._kept(config.layers, count)
        gradient = self._back((probes.probe, config), outer, x, self._drawn[:count], nothing)
        of_inputs: list[Any] = [None] * config.layers
        if first < config.layers:
            later = [(self._shapes[index][1],) * count for index in range(first, config.layers)]
            structure = jax.tree.structure(shapes := ((self._shapes[first][0],) * count, later))
            if len(jax.tree.leaves(shapes)) == len(self._notes[name]):
                gradient, of_inputs[first:] = jax.tree.unflatten(structure, self._notes[name])
            else:  # The batches were others, since an accelerator had more room or less.
                first = config.layers
        for index in reversed(range(first)):
            prefix = config.layer_prefix(index)
            # The CPU's kernels multiply gradients several times as fast as XLA does in float32.
            lanes = self._observe(self._stand_ins.layer(index), current().library == "cpu")
            own, x = [scope(lane, prefix) for lane in lanes], self._kept(index, count)
            gradient, of_inputs[index] = zip(
                *self._back(self._layer(index), own, x, nothing, gradient), strict=True
            )
            found = self._take(lanes)
            leaves = jax.tree.leaves((gradient, of_inputs[index:]))
            self._notes |= {f"{name} layer": np.int32(index), name: leaves}
            del lanes, own, x  # The caller is about to need the room.
            yield found
        gradient = [(own, others) for own, *others in zip(gradient, *of_inputs, strict=True)]
        self._back((_embed, config), outer, nothing, self._ids[:count], gradient)
        found = self._take(outer)
        del outer, gradient, of_inputs, self._notes[name], self._notes[f"{name} layer"]
        yield found

    def _layer(self, index: int) -> _BoundFunction:
        return _block, self._config, self._firsts[index]

    def _observe(self, params: Params, transposes: bool = False) -> list[Params]:
        """Gives each lane its own sums, so that no result depends on which thread is faster."""
        own = [name for name in params if name in self._paths]
        backs = {name: transposed(params[name]) for name in own if transposes}
        return [
            params | {name: self._recorder.observe(params[name], backs.get(name)) for name in own}
            for _ in range(self._recorder.lanes)
        ]

    def _take(self, lanes: list[Params]) -> dict[str, StackStatistics]:
        names = (name for name in lanes[0] if name in self._paths)
        return {name: self._recorder.take(*(lane[name] for lane in lanes)) for name in names}

    def _back(self, bound: _BoundFunction, lanes: list[Params], *arguments: _Batches) -> _Batches:
        """Returns the gradient of a function's input."""

        def run(lane: Params, *batch: Any) -> Any:
            gradient, sums = jax.block_until_ready(_backward(bound, lane, *batch))
            self._recorder.add(lane, sums)
            return gradient

        count = len(arguments[0])
        share = ceil_div(count, len(lanes))
        return self._map(run, [lanes[place // share] for place in range(count)], *arguments)

    def _map(self, function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
        """As `map`. Each lane takes an equal run of the batches."""
        batches = list(zip(*arguments, strict=True))
        share = ceil_div(len(batches), self._recorder.lanes)

        def run(first: int) -> _Batches:
            results = [jax.block_until_ready(function(*each)) for each in batches[first:][:share]]
            jax.effects_barrier()
            return results

        return tuple(itertools.chain(*for_each(run, range(0, len(batches), share)).values()))

    def _keep(self, index: int, batches: _Batches) -> None:
        self._shapes[index] = jax.tree.map(jax.typeof, batches[0])
        with (self._folder / str(index)).open("wb") as file:
            file.writelines(
                np.asarray(x).astype(jnp.bfloat16).tobytes() for x in jax.tree.leaves(batches)
            )

    def _kept(self, index: int, count: int) -> _Batches:
        def read(like: Any) -> jax.Array:
            x = np.fromfile(file, jnp.bfloat16, like.size).reshape(like.shape)
            return jax.device_put(x).astype(jnp.float32)

        with (self._folder / str(index)).open("rb") as file:
            return jax.tree.map(read, [self._shapes[index]] * count)


def _embed(config: DecoderFamily, params: Params, ids: jax.Array) -> tuple[Any, list[Any]]:
    x = network.embed_alone(config, params, ids)
    return x, config.layer_inputs(params, ids, x)


def _block(config: DecoderFamily, index: int, params: Params, x_and_inputs: Any) -> Any:
    x, inputs = x_and_inputs
    positions = network.whole_sequences(config, index, x)._replace(inputs=inputs)
    return network.block(config, index, params, x, None, positions)[0]


def _apply(bound: _BoundFunction, params: Params, x: Any, ids: Any) -> jax.Array:
    function, *settings = bound
    return intercept(function)(*settings, params, *(a for a in (x, ids) if a is not None))


_forward = untuned_jit(static_argnums=0)(_apply)


@untuned_jit(static_argnums=0)
def _backward(bound: _BoundFunction, params: Params, x: Any, ids: Any, gradient: Any) -> Any:
    y, backward = jax.vjp(lambda params, x: _apply(bound, params, x, ids), with_sums(params), x)
    of_params, of_x = backward(jnp.ones_like(y) if gradient is None else gradient)
    return of_x, sums_in(of_params)
