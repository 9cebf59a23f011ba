"""What every quantizer returns."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Usage(NamedTuple):
    """How evenly the frames that are not padding use the codes. Groups are averaged."""

    coverage: jax.Array  # The share of codes that were chosen at all.
    perplexity: jax.Array  # exp(entropy): the effective number of codes in use.
    entropy: jax.Array  # In nats.
    frames: jax.Array  # Mean frames per example. Examples run along the first axis.
    examples: jax.Array

    @staticmethod
    def mean(batches: Iterable["Usage"]) -> "Usage":
        """Averages batches: `frames` by their examples, and the others by their frames."""
        *shares, frames, examples = map(jnp.stack, zip(*batches, strict=True))
        counts = jnp.maximum(frames * examples, 1)
        coverage, perplexity, entropy = (jnp.average(x, weights=counts) for x in shares)
        frames = jnp.average(frames, weights=examples)
        return Usage(coverage, perplexity, entropy, frames, examples.sum())


class Result(NamedTuple):
    """A padded frame has the id -1, a zero vector and no gradient, whatever it holds."""

    ids: jax.Array  # int32 [..., G], or [...] without groups.
    vectors: jax.Array  # [..., G, D], or [..., D].
    loss: jax.Array  # A float32 scalar to add to the model's own.
    usage: Usage
    extras: dict[str, jax.Array]  # Outputs that are specific to one quantizer.


@functools.partial(jax.jit, static_argnums=2)
def usage_of(ids: jax.Array, valid: jax.Array, codes: int) -> Usage:
    """Counts `ids`, which have the shape of `valid`, and perhaps axes of groups after it."""
    columns = ids.reshape(valid.size, -1).T if valid.size else jnp.full((1, 1), -1)
    counts = jax.vmap(functools.partial(_histogram, codes=codes))(columns)
    frames, examples = valid.sum(dtype=jnp.float32), len(jnp.atleast_1d(valid))
    shares = counts / jnp.maximum(frames, 1)
    perplexity = jnp.exp(-jnp.sum(shares * jnp.log(jnp.maximum(shares, 1e-30)), axis=1)).mean()
    coverage = jnp.sum(counts > 0, axis=1, dtype=jnp.float32).mean() / float(codes)
    each = frames / max(examples, 1)
    return Usage(coverage, perplexity, jnp.log(perplexity), each, jnp.float32(examples))


def _histogram(ids: jax.Array, codes: int) -> jax.Array:
    if codes <= 64 * len(ids):
        return jax.ops.segment_sum(jnp.ones_like(ids), ids, codes).astype(jnp.float32)
    found, counts = jnp.unique_counts(ids, size=len(ids))  # FSQ may have billions of codes.
    return jnp.where(found >= 0, counts, 0).astype(jnp.float32)
