"""Loads the CUDA kernels, and prepares their operands: tensor cores multiply half precision."""

import ctypes
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats import BLOCK, Format
from bitfold.formats.format import has_float_zeros, weight_spelling
from bitfold.formats.levels import LEVEL_SETS
from bitfold.ops.activations import round_activations
from bitfold.ops.backends import native
from bitfold.ops.backends.reference import Matches
from bitfold.ops.spans import Span, Spans, in_stored_basis, without_channel_scales

_MODULE = "bitfold._cuda"
OPS = ("matmul", "rotation", "nearest")  # As `Op` in kernels/cuda/ffi.cc.
_MAX_SEARCH_DEPTH = 1024  # `kMaxSearchDepth` in kernels/cuda/ops.h.
_TERMS = 3  # Of bfloat16, to add up to a float32.
_CENTRE_SAMPLE = 64


@functools.cache
def library() -> ctypes.CDLL:
    if jax.default_backend() != "gpu":
        raise ValueError(
            f"BITFOLD_KERNELS is 'cuda', but JAX runs on the {jax.default_backend()}. "
            "It needs an NVIDIA GPU, and bitfold's `cuda` extra."
        )
    if (spec := importlib.util.find_spec(_MODULE)) is None:
        raise ValueError(
            "BITFOLD_KERNELS is 'cuda', but those kernels were not built. Put nvcc on the path, "
            "and install bitfold again."
        )
    return native.register(spec.origin, OPS, "_cuda", "CUDA")


def format_obstacle(format: Format) -> str | None:
    level_set = LEVEL_SETS[format.grid]
    has_half_groups = format.group == BLOCK // 2 and not level_set.has_matrix_scale
    is_unwritten = (
        level_set.is_float8 or level_set.is_trellis or has_float_zeros(format) or has_half_groups
    )
    unwritten = f"{weight_spelling(format)} has no CUDA kernel" if is_unwritten else None
    return native.format_obstacle(format) or unwritten


def matmul(mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """As `reference.matmul`, with a launch for each span."""
    return [_multiply(mode, x, sizes, span) for span in spans]


def _multiply(mode: str, x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    w, (batch, rows, depth) = span.weight, x.shape
    if not batch * rows:
        return jnp.zeros((batch, rows, span.count), jnp.float32)
    terms = _operand(mode, x, sizes, span)
    count, bounds = terms.shape[1] // rows, None
    if sizes is not None:
        # A sum that saturates, since each size may be as large as int32 allows.
        ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes.clip(0, rows))
        bounds = count * jnp.pad(ends, (1, 0))
    bare = without_channel_scales(w)
    (y,) = native.call(
        "bitfold_matmul_cuda",
        [(batch, rows * count, span.count)],
        *jax.tree.leaves((terms, bounds, bare, span.first)),
        depth=np.int64(depth),
        ragged=np.bool_(sizes is not None),
        whole_levels=np.bool_(mode not in ("float", "half")),
        **native.describe([bare]),
    )
    if bounds is not None:  # The kernel leaves the rows after the last run as it found them.
        y = jnp.where(jax.lax.broadcasted_iota(jnp.int32, y.shape, 1) < bounds[-1], y, 0)
    return y.reshape(batch, rows, count, span.count).sum(2) if count > 1 else y


def _operand(mode: str, x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    """Returns half precision `[batch, rows * terms, whole blocks]`. A row is its terms' sum."""
    w, (batch, rows, depth) = span.weight, x.shape
    if mode == "half" and w.gains is not None:
        result = jax.ShapeDtypeStruct((batch, rows, depth + -depth % BLOCK), jnp.bfloat16)
        channel_scales, rotated = (
            span.for_rows(w.gains, sizes, rows),
            np.bool_(w.format.channels == "rotated"),
        )
        return native.call("bitfold_rotation_cuda", [result], x, channel_scales, rotated=rotated)[0]
    if x.dtype != np.float32 and mode in ("float", "half") and w.gains is None:
        return _padded(x)
    if mode in ("half", "fixed"):  # Fixed activations are small integers, and so exact.
        return _padded(x.astype(jnp.bfloat16))
    rest, terms = in_stored_basis(x, sizes, span), []
    rest = rest if mode == "float" else jnp.multiply(*round_activations(rest, mode))
    for _ in range(_TERMS):
        terms.append(jax.lax.reduce_precision(rest, 8, 7))  # XLA would drop a cast and back.
        rest -= terms[-1]
    return _padded(jnp.stack(terms, 2).reshape(batch, rows * _TERMS, depth).astype(jnp.bfloat16))


def code_obstacle(size: int) -> str | None:
    is_long = size > _MAX_SEARCH_DEPTH
    return f"codes of over {_MAX_SEARCH_DEPTH} numbers have no CUDA kernel" if is_long else None


def nearest(metric: str, x: jax.Array, codes: jax.Array) -> Matches:
    types = [jax.ShapeDtypeStruct(x.shape[:2], dtype) for dtype in (np.int32, np.float32)]
    (bounds, error), is_dot = _search_operands(metric, x, codes), np.bool_(metric == "dot")
    ids, costs = native.call(
        "bitfold_nearest_cuda", types, x, codes, *bounds, dot=is_dot, error=error
    )
    return ids, costs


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
    if is_l2:  # Around a typical code, the lengths are as small as the distances.
        sample = codes[:: -(-len(codes) // _CENTRE_SAMPLE)]
        centre = jnp.median(jnp.where(jnp.isfinite(sample), sample, 0), axis=0, keepdims=True)
        x, codes = x - centre, codes - centre
    (x_directions, x_lengths), (code_directions, lengths) = _polar(x), _polar(codes)
    slack = 2 * share * is_l2 * jnp.square(x_lengths) + 1e-34  # Below that, squares underflow.
    squares, reach = is_l2 * jnp.square(lengths), (1 + is_l2) * lengths
    terms = [(1 + share) * squares, (1 - share) * squares, reach, reach]
    operands = [
        x_directions,
        code_directions,
        jnp.stack([x_lengths, slack], -1),
        jnp.stack(terms, -1),
    ]
    return operands, np.float32(error)


def _polar(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns directions and lengths. One that could overflow is NaN, which bounds nothing."""
    largest = jnp.abs(x).max(-1, keepdims=True)
    scaled = x / jnp.where(largest > 0, largest, 1)
    norm = jnp.sqrt(jnp.square(scaled).sum(-1, keepdims=True))
    lengths = (norm * largest)[..., 0]
    directions = (scaled / jnp.maximum(norm, 1e-30)).astype(jnp.float16)
    return _padded(directions), jnp.where(largest[..., 0] < 1e16, lengths, jnp.nan)


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % BLOCK)))
