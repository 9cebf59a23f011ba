"""A language model's statistics, gathered a layer at a time and without holding it in float.

A forward pass leaves each layer's inputs in a temporary folder. A sweep then carries the gradients
of random probes of the predictions back through the layers, last to first.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.packing import packed_bytes
from bitfold.io.scratch import temporary_folder
from bitfold.models import network
from bitfold.models.compress import corpus
from bitfold.models.compress.stand_ins import StandIns
from bitfold.models.families.building_blocks import Params, embed, scope
from bitfold.models.families.protocol import DecoderFamily
from bitfold.ops.losses import soft_capped
from bitfold.ops.sampling import Sampling, sample
from bitfold.ptq.calibration import STAND_IN
from bitfold.ptq.pipeline import Sweep
from bitfold.ptq.progress import StepCounter
from bitfold.ptq.statistics import Recorder, StackStatistics
from bitfold.ptq.threads import for_each
from bitfold.transform.interception import intercept
from bitfold.transform.planning import Plan

_SURVEYED = 16  # Sequences.
_PAIRS = 4  # So many pairs of tokens are drawn at each position, to probe its prediction.
_LANES = 2  # Threads in a sweep. A program that calls the host keeps only one core busy.
_MAX_ACTIVATIONS = 2**21  # In the widest layer of one batch.

# A function and its first arguments. It then takes params, states and ids.
_BoundFunction = tuple[Any, ...]


def widest_input(config: DecoderFamily) -> int:
    """Returns the most input features that any of the model's matrices has."""
    return max(shape[-2] for shape in config.shapes().values() if len(shape) > 1)


@contextlib.contextmanager
def layerwise_statistics(
    plan: Plan, config: DecoderFamily, ids: np.ndarray | None, steps: StepCounter
) -> Iterator["_Statistics"]:
    """Calibrates on sequences `ids` `[B, T]`, or without them on text that the model writes."""
    tokens = corpus.SEQUENCES * corpus.sequence_length(config) if ids is None else ids.size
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
        self._recorder, self._firsts = Recorder(), network.first_of_each_kind(config)
        self._shapes: dict[int, Any] = {}  # Of each layer's inputs, once they are in the folder.
        self.steps, self.warns_of_few_rows = config.layers + 1, True
        self.survey_share: float | None = min(1, _SURVEYED / self._sequences)

    def _prepare(self, paths: Sequence[str]) -> None:
        """Packs the stand-ins, samples any text, and runs the forward pass."""
        config, counter, ids = self._config, self._counter, self._text
        counter.expect(len(paths) + self._sequences * (ids is None) + config.layers)
        self._paths = set(paths)
        self._stand_ins = StandIns(self._plan, self._paths, self._folder, counter)
        if ids is None:
            ids = np.stack(list(counter.count(corpus.sampled(self._stand_ins.whole_model()))))
        limit = _MAX_ACTIVATIONS // (ids.shape[1] * widest_input(config))
        fitting = (n for n in (2, 4) if n <= limit and len(ids) % (n * _LANES) == 0)
        self._ids, self._batch = ids, max(fitting, default=1)

        outer = self._stand_ins.layer(config.layers)
        x, inputs = self._map(_forward, (_embed, config), outer, None, ids)
        for index in counter.count(range(config.layers)):
            self._keep(index, x := (x, inputs[index]))
            own = scope(self._stand_ins.layer(index), config.layer_prefix(index))
            x = self._map(_forward, self._layer(index), own, x, None)
        self._keep(config.layers, x)
        draws = np.random.default_rng(0).random((*ids.shape, 2 * _PAIRS), np.float32)
        rows = (_rows(i, i + 1, (x, draws)) for i in range(len(draws)))
        self._drawn = np.stack([_draw(config, outer, *row) for row in rows])

    def sweep(self, paths: Sequence[str], is_survey: bool = False) -> Sweep:
        """Yields the statistics of one layer's weights at a time, and last those of the others."""
        if not self._shapes:
            self._prepare(paths)
        config = self._config
        count = min(_SURVEYED, self._sequences) if is_survey else self._sequences
        outer = self._observe(self._stand_ins.layer(config.layers))
        x = self._kept(config.layers, count)
        gradient = self._back((_probe, config), outer, x, self._drawn[:count], None)
        of_inputs: list[Any] = [None] * config.layers
        for index in reversed(range(config.layers)):
            prefix = config.layer_prefix(index)
            lanes = self._observe(self._stand_ins.layer(index))
            own, x = [scope(lane, prefix) for lane in lanes], self._kept(index, count)
            gradient, of_inputs[index] = self._back(self._layer(index), own, x, None, gradient)
            found = self._take(lanes)
            del lanes, own, x  # The caller is about to need the room.
            yield found
        self._back((_embed, config), outer, None, self._ids[:count], (gradient, of_inputs))
        found = self._take(outer)
        del outer, gradient, of_inputs
        yield found

    def _layer(self, index: int) -> _BoundFunction:
        return _block, self._config, self._firsts[index]

    def _observe(self, params: Params) -> list[Params]:
        """Gives each lane its own sums, so that no result depends on which thread is faster."""
        observe = self._recorder.observe
        return [
            {name: observe(w) if name in self._paths else w for name, w in params.items()}
            for _ in range(_LANES)
        ]

    def _take(self, lanes: list[Params]) -> dict[str, StackStatistics]:
        names = (name for name in lanes[0] if name in self._paths)
        return {name: self._recorder.take(*(lane[name] for lane in lanes)) for name in names}

    def _back(self, bound: _BoundFunction, lanes: list[Params], *arrays: Any) -> Any:
        """Returns the gradient of a function's input. Each lane takes a part of the sequences."""

        def run(lane: int) -> Any:
            own = jax.tree.map(lambda a: np.array_split(a, _LANES)[lane], arrays)
            gradient = self._map(_backward, bound, lanes[lane], *own)
            jax.effects_barrier()
            return gradient

        count = len(jax.tree.leaves(arrays)[0])
        return _join(for_each(run, range(min(_LANES, count))).values())

    def _map(
        self, run: Callable[..., Any], bound: _BoundFunction, params: Params, *arrays: Any
    ) -> Any:
        """Calls `run` on a batch of each array at a time, and joins the results."""
        count, results = len(jax.tree.leaves(arrays)[0]), []
        for start in range(0, count, self._batch):
            batch = _rows(start, start + self._batch, arrays)
            results.append(jax.device_get(run(bound, params, *batch)))
        return _join(results)

    def _keep(self, index: int, x: Any) -> None:
        self._shapes[index] = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), x)
        with (self._folder / str(index)).open("wb") as file:
            file.writelines(a.astype(jnp.bfloat16).tobytes() for a in jax.tree.leaves(x))

    def _kept(self, index: int, count: int) -> Any:
        def read(like: jax.ShapeDtypeStruct) -> np.ndarray:
            x = np.fromfile(file, jnp.bfloat16, like.size)
            return x.reshape(like.shape)[:count].astype(np.float32)

        with (self._folder / str(index)).open("rb") as file:
            return jax.tree.map(read, self._shapes[index])


def _embed(config: DecoderFamily, params: Params, ids: jax.Array) -> tuple[Any, list[Any]]:
    x = network.embed_alone(config, params, ids)
    return x, config.layer_inputs(params, ids, x)


def _block(config: DecoderFamily, index: int, params: Params, x_and_inputs: Any) -> Any:
    x, inputs = x_and_inputs
    positions = network.whole_sequences(config, index, x)._replace(inputs=inputs)
    return network.block(config, index, params, x, None, positions)[0]


def _rows(start: int, stop: int, arrays: Any) -> Any:
    return jax.tree.map(lambda a: a[start:stop], arrays)


def _join(results: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def _apply(bound: _BoundFunction, params: Params, x: Any, ids: Any) -> jax.Array:
    function, *settings = bound
    return intercept(function)(*settings, params, *(a for a in (x, ids) if a is not None))


_forward = jax.jit(_apply, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _backward(bound: _BoundFunction, params: Params, x: Any, ids: Any, gradient: Any) -> Any:
    y, backward = jax.vjp(lambda params, x: _apply(bound, params, x, ids), params, x)
    return backward(jnp.ones_like(y) if gradient is None else gradient)[1]


@functools.partial(jax.jit, static_argnums=0)
def _draw(config: DecoderFamily, params: Params, x: Any, draws: jax.Array) -> jax.Array:
    """Samples a token for each of `draws` `[1, T, n]`, from the predictions at the states `x`."""
    hidden = config.final_norm(params, x)[0]
    logits, sampling = network.logits(config, params, hidden), Sampling.of(temperature=1.0)
    return jax.vmap(lambda draws: sample(logits, sampling, draws), 1, 1)(draws[0])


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
