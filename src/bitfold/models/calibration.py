"""Calibrates a language model a layer at a time, so that only one layer's statistics are held.

A forward pass leaves each layer's inputs in a temporary folder. A sweep then carries the gradients
of random probes of the predictions back through the layers, last to first.
"""

import functools
from collections.abc import Callable, Iterator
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
from bitfold.transform import intercept
from bitfold.transform.observed import Observed

_PAIRS = 4  # Of tokens, drawn at each position to probe its prediction.
_MOST_ACTIVATIONS = 2**21  # In the widest layer of one batch.

Stage = tuple[Any, ...]  # A function of its own settings, the parameters, states and token ids.


class Calibration:
    """Runs the packed `params`, which stand in for the float model's, on `ids` `[B, T]`."""

    def __init__(self, config: Config, params: Params, ids: np.ndarray, folder: Path) -> None:
        self._config, self.params, self._ids, self._folder = config, params, ids, folder
        self._recorder = Recorder()
        most = _MOST_ACTIVATIONS // (ids.shape[1] * max(config.width, config.mlp_width))
        self._batch = max(n for n in (1, 2, 4) if n == 1 or (n <= most and len(ids) % n == 0))

    def forward(self) -> Iterator[None]:
        """Prepares for sweeps, and yields after each layer."""
        config, family = self._config, network.family_of(self._config)
        x = self._map(_forward, (family.embedded, config), self._outer(), None, self._ids)
        for index in range(config.layers):
            self._keep(index, x)
            x = self._map(_forward, *self._layer(index, self.params), x, None)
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
        gradient = self._map(_backward, (_probe, config), outer, x, self._drawn[:count], None)
        for index in reversed(range(config.layers)):
            prefix = _layer_prefix(config, index)
            observed = self._observe({k: w for k, w in self.params.items() if k.startswith(prefix)})
            x = self._kept(index)[:count]
            gradient = self._map(_backward, *self._layer(index, observed), x, None, gradient)
            yield self._take(observed)
        embedded = network.family_of(config).embedded, config
        self._map(_backward, embedded, outer, None, self._ids[:count], gradient)
        yield self._take(outer)

    def _outer(self) -> Params:
        layers = _layer_prefix(self._config, "").removesuffix(".")
        return {name: w for name, w in self.params.items() if not name.startswith(layers)}

    def _layer(self, index: int, params: Params) -> tuple[Stage, Params]:
        config = self._config
        settings = config, config.windows[index], config.attention_scales[index]
        stage = network.family_of(config).layer_alone, *settings
        return stage, scope(params, _layer_prefix(config, index))

    def _observe(self, params: Params) -> Params:
        observe = self._recorder.observe
        return {name: observe(w) if isinstance(w, QArray) else w for name, w in params.items()}

    def _take(self, observed: Params) -> dict[str, Found]:
        jax.effects_barrier()
        take = self._recorder.take
        return {name: take(w) for name, w in observed.items() if isinstance(w, Observed)}

    def _map(self, run: Callable[..., Any], stage: Stage, params: Params, *arrays: Any) -> Any:
        """Calls `run` on a batch of each array at a time, and joins the results."""
        count, results = len(jax.tree.leaves(arrays)[0]), []
        for start in range(0, count, self._batch):
            batch = [None if a is None else a[start : start + self._batch] for a in arrays]
            results.append(jax.device_get(run(stage, params, *batch)))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def _keep(self, index: int, x: np.ndarray) -> None:
        x.astype(jnp.bfloat16).tofile(self._folder / str(index))

    def _kept(self, index: int) -> np.ndarray:
        x = np.fromfile(self._folder / str(index), jnp.bfloat16)
        return x.reshape(*self._ids.shape, -1).astype(np.float32)


def _layer_prefix(config: Config, index: int | str) -> str:
    return f"{config.prefix}{network.family_of(config).LAYERS}.{index}."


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
