"""Random probes of a language model's predictions, whose gradients calibration follows."""

from typing import Any

import jax
import jax.numpy as jnp

from bitfold._compat.runtime import untuned_jit
from bitfold.models import network
from bitfold.models.families.building_blocks import Params, embed
from bitfold.models.families.protocol import DecoderFamily
from bitfold.ops.chunking import map_rows
from bitfold.ops.losses import soft_capped

PAIRS = 4  # So many pairs of tokens are drawn at each position, to probe its prediction.
_RUN = 256  # Tokens.
_POSITIONS_AT_ONCE = 32  # So that their logits stay in the cache.


@untuned_jit(static_argnums=0)
def draw(config: DecoderFamily, params: Params, x: Any, draws: jax.Array) -> jax.Array:
    """Samples a token for each of `draws` `[1, T, n]`, from the predictions at the states `x`."""
    hidden = config.final_norm(params, x)[0]

    def of_rows(rows: tuple[jax.Array, jax.Array]) -> jax.Array:
        return _sample(network.logits(config, params, rows[0]), rows[1])

    return map_rows(of_rows, (hidden, draws[0]), _POSITIONS_AT_ONCE)


def _sample(logits: jax.Array, draws: jax.Array) -> jax.Array:
    """Draws a run of tokens, and then one of those, so that a row's draws share one pass."""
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


def probe(config: DecoderFamily, params: Params, x: Any, drawn: jax.Array) -> jax.Array:
    """Sums differences between the logits of pairs of sampled tokens.

    The gradient of such a sum has the Hessian of the KL divergence as its covariance, and needs
    only those tokens' columns of the head.
    """
    hidden = config.final_norm(params, x)
    logits = jnp.einsum("btw,btnw->btn", hidden, embed(params[config.head], drawn))
    logits = soft_capped(logits, config.soft_cap)
    (first, second), (ours, theirs) = jnp.split(drawn, 2, -1), jnp.split(logits, 2, -1)
    return jnp.where(first != second, ours - theirs, 0).sum() / (2 * PAIRS) ** 0.5
