"""Loads the CUDA kernels, and prepares their operands: tensor cores multiply half precision."""

import ctypes
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.layout import BLOCK, ceil_div
from bitfold.ops.activations import half_dtype, round_activations
from bitfold.ops.backends import native, xla_products
from bitfold.ops.spans import Span, Spans, in_stored_basis

_MODULE = "bitfold._cuda"
OPS = (  # As `Op` in kernels/cuda/handlers/handle.h.
    "matmul",
    "rotation",
    "nearest",
)
_MAX_SIBLINGS, _MAX_RAW_ROWS, _MAX_SEARCH_DEPTH = 4, 8, 1024  # As in kernels/cuda/ops.h.
# The kernel unpacks a weight again for every 64 rows. Above this many, XLA unpacks it once.
_MAX_ROWS = 256
_TERMS = 3  # A float32 is split into this many bfloat16 terms.
_CENTRE_SAMPLE = 64


@functools.cache
def library() -> ctypes.CDLL:
    if jax.default_backend() != "gpu":
        raise InputError(
            f"BITFOLD_KERNELS is 'cuda', but JAX runs on the {jax.default_backend()}. "
            "It needs an NVIDIA GPU, and bitfold's `cuda` extra."
        )
    if (spec := importlib.util.find_spec(_MODULE)) is None:
        raise InputError(
            "BITFOLD_KERNELS is 'cuda', but those kernels were not built. Put nvcc on the path, "
            "and install bitfold again."
        )
    return native.register(spec.origin, OPS, "_cuda", "CUDA")


def matmul(mode: str, x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """As `reference.matmul`. Weights that share an input share a launch."""
    batch, rows, _ = x.shape
    if not batch * rows:
        return [jnp.zeros((batch, rows, span.count), span.dtype) for span in spans]
    if len(groups := _launch_groups(x, spans)) > 1:
        return [y for group in groups for y in matmul(mode, x, sizes, group)]

    bare = tuple(map(Span.without_channel_scales, spans))
    is_raw = [x.dtype == np.float32 or span.weight.gains is not None for span in spans]
    if mode == "fixed":  # Such activations are small integers, and so exact.
        return _launch(mode, [_padded(x.astype(jnp.bfloat16))] * len(spans), sizes, bare)
    if mode != "half" and (mode != "float" or any(is_raw)):
        return _by_terms(mode, [_terms(mode, x, sizes, span) for span in spans], sizes, bare)
    if rows <= _MAX_RAW_ROWS:  # The matmul itself scales, rotates and rounds raw activations.
        return _launch(mode, [x if own else _padded(x) for own in is_raw], sizes, spans)
    return _launch(mode, _as_half(x, sizes, spans), sizes, bare)


def tall_matmul(mode: str, x: jax.Array, sizes: None, spans: Spans) -> list[jax.Array]:
    """As `matmul`. A kernel scales and rotates the activations, and XLA multiplies them."""
    xs = [own for group in _launch_groups(x, spans) for own in _as_half(x, None, group)]
    bare = tuple(map(Span.without_channel_scales, spans))
    return xla_products.in_turn(mode, [own[..., : x.shape[2]] for own in xs], None, bare)


def tall_obstacle(backend: Any, mode: str, x: jax.Array, sizes: Any, spans: Spans) -> str | None:
    if x.shape[1] <= _MAX_ROWS or not len(x) or sizes is not None or mode != "half":
        return f"unpacking pays only for over {_MAX_ROWS} rows of half precision"
    return native.matmul_obstacle(backend, mode, x, sizes, spans)


def _launch_groups(x: jax.Array, spans: Spans) -> list[Spans]:
    """Cuts spans into runs that can share a launch."""
    if len(spans) <= _MAX_SIBLINGS and len({half_dtype(x, span) for span in spans}) == 1:
        return [spans]
    middle = len(spans) // 2
    return _launch_groups(x, spans[:middle]) + _launch_groups(x, spans[middle:])


def _by_terms(
    mode: str, terms: Sequence[jax.Array], sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    """As `_launch` on the results of `_terms`, with each row's terms added up."""
    batch, rows = terms[0].shape[0], terms[0].shape[1] // _TERMS
    wide = tuple(span.replace(dtype=np.dtype(np.float32)) for span in spans)
    ys = _launch(mode, terms, None if sizes is None else _TERMS * sizes.clip(0, rows), wide)
    return [
        y.reshape(batch, rows, _TERMS, span.count).sum(2).astype(span.dtype)
        for y, span in zip(ys, spans, strict=True)
    ]


def _launch(
    mode: str, xs: Sequence[jax.Array], sizes: jax.Array | None, spans: Spans
) -> list[jax.Array]:
    """Multiplies each span by its own activations. See `MatmulHandler` in kernels/cuda/ffi.cc."""
    (batch, rows, _), bounds = xs[0].shape, None
    if sizes is not None:
        # A sum that saturates, since each size may be as large as int32 allows.
        ends = jax.lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), sizes.clip(0, rows))
        bounds = jnp.pad(ends, (1, 0))
    ys = native.call(
        "bitfold_matmul_cuda",
        [jax.ShapeDtypeStruct((batch, rows, span.count), span.dtype) for span in spans],
        *jax.tree.leaves((list(zip(xs, spans, strict=True)), bounds)),
        depth=np.int64(spans[0].weight.depth),
        ragged=np.bool_(sizes is not None),
        whole_levels=np.bool_(mode not in ("float", "half")),
        **native.describe([span.weight for span in spans]),
    )
    if bounds is None:
        return ys
    # The kernel leaves the rows after the last run as it found them.
    return [jnp.where(jnp.arange(rows)[None, :, None] < bounds[-1], y, 0) for y in ys]


def _as_half(x: jax.Array, sizes: jax.Array | None, spans: Spans) -> list[jax.Array]:
    """Returns each span's `as_half`, in whole blocks. One launch serves all that have gains."""
    plain, rows = _padded(x.astype(half_dtype(x, spans[0]))), x.shape[1]
    scaled = [(span, gains) for span in spans if (gains := span.weight.gains) is not None]
    if not scaled:
        return [plain] * len(spans)
    results = native.call(
        "bitfold_rotation_cuda",
        [jax.ShapeDtypeStruct(plain.shape, jnp.bfloat16)] * len(scaled),
        x,
        *(span.for_rows(gains, sizes, rows) for span, gains in scaled),
        rotated=np.array([s.weight.format.channels == "rotated" for s, _ in scaled], np.int32),
    )
    return [plain if span.weight.gains is None else results.pop(0) for span in spans]


def _terms(mode: str, x: jax.Array, sizes: jax.Array | None, span: Span) -> jax.Array:
    """Returns bfloat16 `[batch, rows * terms, whole blocks]`. A row is the sum of its terms."""
    rest, terms = in_stored_basis(x, sizes, span), []
    rest = rest if mode == "float" else jnp.multiply(*round_activations(rest, mode))
    for _ in range(_TERMS):
        terms.append(jax.lax.reduce_precision(rest, 8, 7))  # XLA would drop a cast and back.
        rest -= terms[-1]
    return _padded(jax.lax.collapse(jnp.stack(terms, 2), 1, 3).astype(jnp.bfloat16))


def nearest_obstacle(_: Any, metric: str, x: jax.Array, codes: jax.Array) -> str | None:
    is_long = codes.shape[-1] > _MAX_SEARCH_DEPTH
    return f"codes of over {_MAX_SEARCH_DEPTH} numbers have no CUDA kernel" if is_long else None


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
    return _padded(directions), jnp.where(largest[..., 0] < 1e16, lengths, jnp.nan)


def _padded(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % BLOCK)))
