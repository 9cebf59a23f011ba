"""A language model's statistics, gathered a layer at a time and without holding it in float.

A forward pass leaves each layer's inputs in a temporary folder. A sweep then carries the gradients
of random probes of the predictions back through the layers, last to first.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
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
from bitfold.models.compress import corpus
from bitfold.models.compress.stand_ins import StandIns
from bitfold.models.families.building_blocks import Params, embed, scope
from bitfold.models.families.protocol import DecoderFamily
from bitfold.ops.backends.dispatch import current
from bitfold.ops.chunking import map_rows
from bitfold.ops.losses import soft_capped
from bitfold.ptq.device_sums import recorder_for, sums_in, with_sums
from bitfold.ptq.pipeline import Sweep
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.stand_in import STAND_IN, transposed
from bitfold.ptq.statistics import StackStatistics
from bitfold.ptq.threads import for_each
from bitfold.transform.interception import intercept
from bitfold.transform.planning import Plan

_SURVEYED = 16  # Sequences.
_SHORT_LENGTH, _ROWS_AN_INPUT = 192, 3
_PAIRS = 4  # So many pairs of tokens are drawn at each position, to probe its prediction.
_RUN = 256  # Tokens.
_POSITIONS_AT_ONCE = 32  # So that their logits stay in the cache.

# A function and its first arguments. It then takes params, states and ids.
_BoundFunction = tuple[Any, ...]
_Batches = Sequence[Any]  # Of sequences. Each is a pytree, which stays where a program left it.


def widest_input(config: DecoderFamily) -> int:
    """Returns the most input features that any of the model's matrices has."""
    return max(shape[-2] for shape in config.shapes().values() if len(shape) > 1)


def _own_length(config: DecoderFamily) -> int:
    """A narrow model learns nearly as much from shorter sequences."""
    is_enough = corpus.SEQUENCES * _SHORT_LENGTH >= _ROWS_AN_INPUT * widest_input(config)
    return min(_SHORT_LENGTH if is_enough else config.context, corpus.sequence_length(config))


@contextlib.contextmanager
def layerwise_statistics(
    plan: Plan, config: DecoderFamily, ids: np.ndarray | None, steps: StepCounter
) -> Iterator["_Statistics"]:
    """Calibrates on sequences `ids` `[B, T]`, or without them on text that the model writes."""
    tokens = corpus.SEQUENCES * _own_length(config) if ids is None else ids.size
    states = 2 * (config.layers + 1) * tokens * config.block_input_size
    stand_ins = sum(packed_bytes(w.shape, STAND_IN, axes) for w, axes in plan.targets.values())
    with temporary_folder(states + stand_ins) as folder:
        yield _Statistics(plan, config, ids, folder, steps)


class _Statistics:
    """The `StatisticsSource` of a language model. It runs packed stand-ins for the weights."""

    def __init__(
        self,
        plan: Plan,
        config: DecoderFamily,
        ids: np.ndarray | None,
        folder: Path,
        counter: StepCounter,
    ) -> None:
        self._plan, self._config, self._folder, self._counter = plan, config, folder, counter
        self._text, self._sequences = ids, corpus.SEQUENCES if ids is None else len(ids)
        self._firsts = network.first_of_each_kind(config)
        self._shapes: dict[int, Any] = {}  # Of a batch of each layer's inputs, once they are kept.
        self.steps, self.warns_of_few_rows = config.layers + 1, True
        self.survey_share: float | None = min(1, _SURVEYED / self._sequences)

    def _prepare(self, paths: Sequence[str]) -> None:
        """Packs the stand-ins, samples any text, and runs the forward pass."""
        config, counter, ids = self._config, self._counter, self._text
        counter.expect(len(paths) + self._sequences * (ids is None) + config.layers)
        self._paths = set(paths)
        self._stand_ins = StandIns(self._plan, self._paths, self._folder, counter)
        if ids is None:
            text = corpus.sampled(self._stand_ins.whole_model(), longest=_own_length(config))
            ids = np.stack(list(counter.count(text)))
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
        for index in counter.count(range(config.layers)):
            pairs = [(x, own[index]) for x, own in zip(states, inputs, strict=True)]
            self._keep(index, pairs)
            own = scope(self._stand_ins.layer(index), config.layer_prefix(index))
            states = self._map(
                functools.partial(_forward, self._layer(index), own, ids=None), pairs
            )
        self._keep(config.layers, states)
        draws = np.random.default_rng(0).random((*ids.shape, 2 * _PAIRS), np.float32)
        sequences = (
            jax.tree.map(operator.itemgetter(np.s_[row : row + 1]), batch)
            for batch in jax.device_get(states)
            for row in range(self._batch)
        )
        drawn = self._map(functools.partial(_draw, config, outer), [*sequences], draws[:, None])
        self._drawn = np.split(np.stack(drawn), len(self._ids))

    def sweep(self, paths: Sequence[str], is_survey: bool = False) -> Sweep:
        """Yields the statistics of one layer's weights at a time, and last those of the others."""
        if not self._shapes:
            self._prepare(paths)
        config = self._config
        count = (min(_SURVEYED, self._sequences) if is_survey else self._sequences) // self._batch
        outer, nothing = self._observe(self._stand_ins.layer(config.layers)), [None] * count
        x = self._kept(config.layers, count)
        gradient = self._back((_probe, config), outer, x, self._drawn[:count], nothing)
        of_inputs: list[Any] = [None] * config.layers
        for index in reversed(range(config.layers)):
            prefix = config.layer_prefix(index)
            lanes = self._observe(self._stand_ins.layer(index), _has_cpu_kernels())
            own, x = [scope(lane, prefix) for lane in lanes], self._kept(index, count)
            gradient, of_inputs[index] = zip(
                *self._back(self._layer(index), own, x, nothing, gradient), strict=True
            )
            found = self._take(lanes)
            del lanes, own, x  # The caller is about to need the room.
            yield found
        gradient = [(own, others) for own, *others in zip(gradient, *of_inputs, strict=True)]
        self._back((_embed, config), outer, nothing, self._ids[:count], gradient)
        found = self._take(outer)
        del outer, gradient, of_inputs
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


def _has_cpu_kernels() -> bool:
    """They multiply gradients in int8 several times as fast as XLA does in float32."""
    return current().platform == "cpu" and bool(current().library)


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


@untuned_jit(static_argnums=0)
def _draw(config: DecoderFamily, params: Params, x: Any, draws: jax.Array) -> jax.Array:
    """Samples a token for each of `draws` `[1, T, n]`, from the predictions at the states `x`."""
    hidden = config.final_norm(params, x)[0]

    def of_rows(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        return _sample(network.logits(config, params, rows[0]), rows[1])

    return map_rows(of_rows, (hidden, draws[0]), _POSITIONS_AT_ONCE)


def _sample(logits: jax.Array, draws: jax.Array) -> jax.Array:
    """Draws a run of tokens, and then one of those, so that a row's draws share one pass over it."""
    filled = jnp.pad(logits, [(0, 0), (0, -logits.shape[1] % _RUN)], constant_values=-jnp.inf)
    runs = filled.reshape(len(logits), -1, _RUN) - logits.max(1)[:, None, None]
    run, rest = _invert(jnp.exp(runs).sum(2)[:, None], draws)
    token, _ = _invert(jnp.exp(jnp.take_along_axis(runs, run[..., None], 1)), rest)
    return jnp.minimum(run * _RUN + token, logits.shape[1] - 1)


def _invert(masses: jax.Array, draws: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the entry of the last axis that each draw from 0 to 1 falls in, and where in it."""
    ends = masses.cumsum(-1)
    points = draws[..., None] * ends[..., -1:]
    is_past = ends[..., :-1] <= points
    start = jnp.where(is_past, ends[..., :-1], 0).max(-1, initial=0)
    stop = jnp.where(ends > points, ends, ends[..., -1:]).min(-1)
    return is_past.sum(-1, dtype=jnp.int32), (points[..., 0] - start) / (stop - start)


def _probe(config: DecoderFamily, params: Params, x: Any, drawn: jax.Array) -> jax.Array:
    """Sums differences between the logits of pairs of sampled tokens.

    The gradient of such a sum has the Hessian of the KL divergence as its covariance, and needs
    only those tokens' columns of the head.
    """
    hidden = config.final_norm(params, x)
    logits = jnp.einsum("btw,btnw->btn", hidden, embed(params[config.head], drawn))
    logits = soft_capped(logits, config.soft_cap)
    (first, second), (ours, theirs) = jnp.split(drawn, 2, -1), jnp.split(logits, 2, -1)
    return jnp.where(first != second, ours - theirs, 0).sum() / (2 * _PAIRS) ** 0.5
