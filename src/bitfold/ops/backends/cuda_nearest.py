"""Calls the CUDA search for nearest codes, with the bounds by which it prunes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats.layout import BLOCK, ceil_div, pad_last
from bitfold.ops.backends import native

_MAX_DEPTH = 1024  # `kMaxSearchDepth` in kernels/cuda/ops.h.
_MIN_VECTORS, _MIN_TERMS = 1024, 2**26
_CENTRE_SAMPLE = 64


def obstacle(_: Any, metric: str, x: jax.Array, codes: jax.Array) -> str | None:
    is_long = codes.shape[-1] > _MAX_DEPTH
    return f"codes of over {_MAX_DEPTH} numbers have no CUDA kernel" if is_long else None


def pays(x: jax.Array, codes: jax.Array) -> bool:
    """Whether the kernel should beat XLA's sums of every term, which use no tensor cores.

    An H100's L2 cache can feed XLA about a million terms in a microsecond, and the kernel is 30
    times as fast once it fills the GPU. But a warp takes 32 vectors through all codes alone, and
    the operands take several launches to prepare.
    """
    rows, groups, _ = x.shape
    return rows * groups >= _MIN_VECTORS and rows * codes.size >= _MIN_TERMS


def nearest(metric: str, x: jax.Array, codes: jax.Array) -> Any:
    (bounds, error), types = _search_operands(metric, x, codes), native.ids_and_floats(x.shape[:2])
    options = {"dot": np.bool_(metric == "dot"), "error": error}
    return tuple(native.call("bitfold_nearest_cuda", types, x, codes, *bounds, **options))


def _search_operands(
    metric: str, x: jax.Array, codes: jax.Array
) -> tuple[list[jax.Array], np.float32]:
    """Returns what bounds the costs of `x` `[N, G, D]` and `codes` `[V, G, D]`, and an error.

    With lengths X and C, and the cosine of two directions, an L2 cost is `X**2 + C**2 - 2XC cos`.
    Rounding both directions to float16 moves the cosine by at most the error. Every float32
    rounding is within a `share` of `X**2 + C**2`. So, less what all codes have in common, a cost is
    at most `high - X * reach * (cos - error)`, and at least `low - X * reach * (cos + error)` less
    the vector's slack.
    """
    depth, is_l2 = x.shape[-1], metric == "l2"
    share, error = (depth + 16) / 2**21, 1.05 / 2**10 + (depth + 16) / 2**21
    if is_l2:  # Centre on a typical code, so that lengths are no larger than distances.
        sample = codes[:: ceil_div(len(codes), _CENTRE_SAMPLE)]
        centre = jnp.median(jnp.where(jnp.isfinite(sample), sample, 0), axis=0, keepdims=True)
        x, codes = x - centre, codes - centre
    (x_directions, x_lengths), (code_directions, lengths) = _polar(x), _polar(codes)
    slack = 2 * share * is_l2 * jnp.square(x_lengths) + 1e-34  # Below that, squares underflow.
    squares, reach = is_l2 * jnp.square(lengths), (1 + is_l2) * lengths
    terms = [(1 + share) * squares, (1 - share) * squares, reach, reach]
    bounds = jnp.stack([x_lengths, slack], -1), jnp.stack(terms, -1)
    return [x_directions, code_directions, *bounds], np.float32(error)


def _polar(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns directions and lengths. A length that could overflow is NaN: it prunes no code."""
    largest = jnp.abs(x).max(-1, keepdims=True)
    scaled = x / jnp.where(largest > 0, largest, 1)
    norm = jnp.sqrt(jnp.square(scaled).sum(-1, keepdims=True))
    lengths = (norm * largest)[..., 0]
    directions = (scaled / jnp.maximum(norm, 1e-30)).astype(jnp.float16)
    return pad_last(directions, BLOCK), jnp.where(largest[..., 0] < 1e16, lengths, jnp.nan)
