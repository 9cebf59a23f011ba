"""Calibrates a language model a layer at a time, so that only one layer's statistics are held.

A forward pass leaves each layer's inputs in a temporary folder. A sweep then carries the gradients
of random probes of the predictions back through the layers, last to first.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats import QArray
from bitfold.models import network
from bitfold.models.config import Config
from bitfold.models.layers import Params, embed, scope
from bitfold.models.sampling import Sampling, sample
from bitfold.ptq.encoding import Found
from bitfold.ptq.statistics import Recorder
from bitfold.ptq.threads import for_each
from bitfold.transform import intercept
from bitfold.transform.hooks.hooked import Packed

_PAIRS = 4  # Of tokens, drawn at each position to probe its prediction.
_LANES = 2  # Threads that sweep. A program that calls the host keeps only one core busy.
_MOST_ACTIVATIONS = 2**21  # In the widest layer of one batch.

Stage = tuple[Any, ...]  # A function of its own settings, the parameters, states and token ids.


def scratch_bytes(config: Config, tokens: int) -> int:
    """Returns the room that a `Calibration` on so many tokens needs in its folder."""
    return 2 * (config.layers + 1) * tokens * config.width


class Calibration:
    """Runs the packed `params`, which stand in for the float model's, on `ids` `[B, T]`."""

    def __init__(self, config: Config, params: Params, ids: np.ndarray, folder: Path) -> None:
        self._config, self.params, self._ids, self._folder = config, params, ids, folder
        self._recorder = Recorder()
        most = _MOST_ACTIVATIONS // (ids.shape[1] * max(config.width, config.mlp_width))
        self._batch = max(
            n for n in (1, 2, 4) if n == 1 or (n <= most and len(ids) % (n * _LANES) == 0)
        )

    def forward(self) -> Iterator[None]:
        """Prepares for sweeps, and yields after each layer."""
        config, family = self._config, network.family_of(self._config)
        x = self._map(_forward, (family.embedded, config), self._outer(), None, self._ids)
        for index in range(config.layers):
            self._keep(index, x)
            own = scope(self.params, network.layer_prefix(config, index))
            x = self._map(_forward, self._stage(index), own, x, None)
            yield
        self._keep(config.layers, x)
        draws = np.random.default_rng(0).random((*self._ids.shape, 2 * _PAIRS), np.float32)
        draw = functools.partial(_draw, config, self._outer())
        self._drawn = np.stack([draw(*row) for row in zip(x, draws, strict=True)])

    def sweep(self, sequences: int) -> Iterator[dict[str, Found]]:
        """Yields the statistics of a layer's packed weights at a time, over so many sequences.

        A weight is not needed again in the sweep that has yielded it.
        """
        config, count = self._config, min(sequences, len(self._ids))
        outer = self._observe(self._outer())
        x = self._kept(config.layers)[:count]
        gradient = self._back((_probe, config), outer, x, self._drawn[:count], None)
        for index in reversed(range(config.layers)):
            prefix = network.layer_prefix(config, index)
            lanes = self._observe({k: w for k, w in self.params.items() if k.startswith(prefix)})
            own, x = [scope(lane, prefix) for lane in lanes], self._kept(index)[:count]
            gradient = self._back(self._stage(index), own, x, None, gradient)
            yield self._take(lanes)
        embedded = network.family_of(config).embedded, config
        self._back(embedded, outer, None, self._ids[:count], gradient)
        yield self._take(outer)

    def _outer(self) -> Params:
        layers = network.layer_prefix(self._config, "").removesuffix(".")
        return {name: w for name, w in self.params.items() if not name.startswith(layers)}

    def _stage(self, index: int) -> Stage:
        config = self._config
        settings = config, config.windows[index], config.attention_scales[index]
        return network.family_of(config).layer_alone, *settings

    def _observe(self, params: Params) -> list[Params]:
        """Each lane has sums of its own, so that no result depends on which is faster."""
        observe = self._recorder.observe
        return [
            {name: observe(w) if isinstance(w, QArray) else w for name, w in params.items()}
            for _ in range(_LANES)
        ]

    def _take(self, lanes: list[Params]) -> dict[str, Found]:
        names = (name for name, w in lanes[0].items() if isinstance(w, Packed))
        return {name: self._recorder.take(*(lane[name] for lane in lanes)) for name in names}

    def _back(self, stage: Stage, lanes: list[Params], *arrays: Any) -> Any:
        """Returns the gradient of a stage's states. Each lane takes a part of the sequences."""

        def run(lane: int) -> Any:
            own = jax.tree.map(lambda a: np.array_split(a, _LANES)[lane], arrays)
            gradient = self._map(_backward, stage, lanes[lane], *own)
            jax.effects_barrier()
            return gradient

        count = len(jax.tree.leaves(arrays)[0])
        return _join(for_each(run, range(min(_LANES, count))).values())

    def _map(self, run: Callable[..., Any], stage: Stage, params: Params, *arrays: Any) -> Any:
        """Calls `run` on a batch of each array at a time, and joins the results."""
        count, results = len(jax.tree.leaves(arrays)[0]), []
        for start in range(0, count, self._batch):
            batch = [None if a is None else a[start : start + self._batch] for a in arrays]
            results.append(jax.device_get(run(stage, params, *batch)))
        return _join(results)

    def _keep(self, index: int, x: np.ndarray) -> None:
        (self._folder / str(index)).write_bytes(x.astype(jnp.bfloat16).tobytes())

    def _kept(self, index: int) -> np.ndarray:
        x = np.fromfile(self._folder / str(index), jnp.bfloat16)
        return x.reshape(*self._ids.shape, -1).astype(np.float32)


def _join(results: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def _apply(stage: Stage, params: Params, x: Any, ids: Any) -> jax.Array:
    function, *settings = stage
    return intercept(function)(*settings, params, *(a for a in (x, ids) if a is not None))


_forward = jax.jit(_apply, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _backward(stage: Stage, params: Params, x: Any, ids: Any, gradient: Any) -> Any:
    y, backward = jax.vjp(lambda params, x: _apply(stage, params, x, ids), params, x)
    return backward(jnp.ones_like(y) if gradient is None else gradient)[1]


@functools.partial(jax.jit, static_argnums=0)
def _draw(config: Config, params: Params, x: jax.Array, draws: jax.Array) -> jax.Array:
    """Samples a token for each of `draws` `[T, n]` from the predictions at `x` `[T, width]`."""
    hidden = network.family_of(config).normalized(config, params, x[None])[0]
    logits, sampling = network.logits(config, params, hidden), Sampling.of(temperature=1.0)
    return jax.vmap(lambda draws: sample(logits, sampling, draws), 1, 1)(draws)


def _probe(config: Config, params: Params, x: jax.Array, drawn: jax.Array) -> jax.Array:
    """Sums differences between the logits of pairs of sampled tokens.

    The gradient of such a sum has the Hessian of the KL divergence as its covariance, and needs
    only those tokens' columns of the head.
    """
    hidden = network.family_of(config).normalized(config, params, x)
    logits = jnp.einsum("btw,btnw->btn", hidden, embed(params[config.head], drawn))
    (first, second), (ours, theirs) = jnp.split(drawn, 2, -1), jnp.split(logits, 2, -1)
    return jnp.where(first != second, ours - theirs, 0).sum() / (2 * _PAIRS) ** 0.5
