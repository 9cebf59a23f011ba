"""Lowers a quantized language model's KL divergence by gradient, with its codes as they are.

A factor is learned for each channel scale, each column's scales and each float weight. That
needs no gradient of a matrix.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from bitfold.errors import InputError
from bitfold.formats.qarray import QArray
from bitfold.models import network
from bitfold.models.families.building_blocks import Params
from bitfold.models.families.protocol import DecoderFamily
from bitfold.ops.losses import Logits, summarize
from bitfold.qat.rescaled import Rescaled

BATCH = 2  # Sequences.
_RATE = 0.002


class ScaleFactors(NamedTuple):
    """All learned factors as one vector, and Adam's state."""

    values: Any
    mean: Any
    square: Any
    steps: Any

    @staticmethod
    def ones(config: DecoderFamily, params: Params) -> "ScaleFactors":
        ones, _ = ravel_pytree(_ones(config, params))
        return ScaleFactors(ones, 0 * ones, 0 * ones, np.int32(0))

    def step(
        self, config: DecoderFamily, params: Params, original: Params, ids: np.ndarray, done: float
    ) -> tuple["ScaleFactors", float]:
        """Learns from the next batch of `ids`, and gives its KL. The rate falls with `done`."""
        batch = ids.take(BATCH * int(self.steps) + np.arange(BATCH), axis=0, mode="wrap")
        kl, gradient = _gradient(config, self.values, params, original, batch)
        if not np.isfinite(gradient).all():
            raise InputError("The models' logits are not finite. Check their weights.")
        return _adam(self, gradient, _RATE * (1 - done)), float(kl)

    def folded(self, config: DecoderFamily, params: Params) -> Params:
        rescaled = _rescaled(params, ravel_pytree(_ones(config, params))[1](self.values))
        return {name: w.folded() if isinstance(w, Rescaled) else w for name, w in rescaled.items()}


def _ones(config: DecoderFamily, params: Params) -> Params:
    factors: Params = {
        name: Rescaled.ones(w) if isinstance(w, QArray) else jnp.ones(w.shape[-1:])
        for name, w in params.items()
    }
    for name in set(config.vocabulary_matrices):  # Most tokens are too rare to learn a factor.
        if isinstance(params[name], QArray):
            factors[name].pop("outputs", None)
    return factors


def _rescaled(params: Params, factors: Params) -> Params:
    return {
        name: Rescaled(w, **factors[name])
        if isinstance(w, QArray)
        else (w * jnp.broadcast_to(factors[name], w.shape)).astype(w.dtype)
        for name, w in params.items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _gradient(
    config: DecoderFamily, factors: jax.Array, params: Params, original: Params, ids: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def predict(params: Params) -> Logits:
        hidden = network.hidden_states(config, params, ids)[0]
        return network.lazy_logits(config, params[config.head], hidden)

    def divergence(factors: jax.Array) -> jax.Array:
        student, teacher = summarize([predict(_rescaled(params, unravel(factors))), theirs])
        return teacher.divergence(student).mean()

    theirs, (_, unravel) = predict(original), ravel_pytree(_ones(config, params))
    return jax.value_and_grad(divergence)(factors)


@jax.jit
def _adam(factors: ScaleFactors, gradient: jax.Array, rate: float) -> ScaleFactors:
    import optax  # Slow to import.

    state = optax.ScaleByAdamState(factors.steps, factors.mean, factors.square)
    direction, state = optax.scale_by_adam(b2=0.99).update(gradient, state)
    return ScaleFactors(factors.values - rate * direction, state.mu, state.nu, state.count)
