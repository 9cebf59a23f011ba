"""Quantizers with a codebook, as functions of their parameters.

Each takes `x` `[..., I]`, a codebook `[V, D]` or `[V, G, D]`, and `paddings` `[...]` that are true
or 1 for the frames to ignore. The first three follow Apple's AXLearn.
"""

import math
import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from bitfold.errors import InputError
from bitfold.meshes import on_any_mesh
from bitfold.ops.nearest import check_codebook, nearest
from bitfold.transform.hooks.hooked import with_derivative
from bitfold.vq.codes import decode, keep, split_groups, unit, unpadded
from bitfold.vq.results import Result, Usage, usage_of

Stage = Callable[[jax.Array, ArrayLike | None], Result]


@on_any_mesh(by_frame=True)
def random_projection(
    x: ArrayLike,
    projection: ArrayLike,
    codebook: ArrayLike,
    paddings: ArrayLike | None = None,
    *,
    normalize_inputs: bool = True,
    metric: str = "dot",
) -> Result:
    """BEST-RQ (Chiu et al., 2022): the code nearest to `x @ projection`, with no gradient at all.

    `projection` is `[I, G * D]`. The "dot" metric is meant for codes of length 1.
    """
    x, valid = unpadded(x, paddings)
    x, matrix, codes = stop_gradient((x, jnp.asarray(projection), jnp.asarray(codebook)))
    if matrix.shape != (wanted := (x.shape[-1], math.prod(codes.shape[1:]))):
        raise InputError(f"The projection must be {wanted} for these shapes, not {matrix.shape}.")
    z = split_groups(_project(x, matrix), codes)
    ids = _choose(unit(z) if normalize_inputs else z, valid, codes, metric)
    vectors = decode(ids, codes).astype(x.dtype)
    return Result(ids, vectors, jnp.float32(0), usage_of(ids, valid, len(codes)), {})


@on_any_mesh(by_frame=True)
def quantize(
    x: ArrayLike,
    codebook: ArrayLike,
    paddings: ArrayLike | None = None,
    *,
    beta: ArrayLike,
    normalize_inputs: bool = False,
    normalize_codebook: bool = False,
    rotate: bool = False,
) -> Result:
    """VQ-VAE (van den Oord et al., 2017): the nearest code, whose gradient goes to `x`.

    The loss is `codebook_loss + beta * commitment_loss`, both among the extras. Each is the mean
    squared error: the first moves the codes, and the second the inputs.

    Args:
        normalize_inputs, normalize_codebook: Scale them to length 1. Both give cosine codes.
        rotate: Uses the rotation trick (Fifty et al., 2024) for the gradient, not straight-through.
    """
    (x, valid), codes = unpadded(x, paddings), jnp.asarray(codebook)
    raw = split_groups(x, codes).astype(jnp.float32)
    inputs = unit(raw) if normalize_inputs else raw
    codes = unit(codes) if normalize_codebook else codes.astype(jnp.float32)
    ids = _choose(inputs, valid, codes, "dot" if normalize_codebook else "l2")
    chosen = decode(ids, codes)

    count = jnp.maximum(valid.sum(dtype=jnp.float32) * x.shape[-1], 1)
    for_codes = jnp.square(chosen - stop_gradient(inputs)).sum() / count
    for_inputs = jnp.square(inputs - stop_gradient(chosen)).sum() / count
    vectors = with_derivative(chosen, _rotated(raw, chosen) if rotate else raw).astype(x.dtype)
    extras = {"codebook_loss": for_codes, "commitment_loss": for_inputs}
    loss = for_codes + jnp.float32(beta) * for_inputs
    return Result(ids, vectors, loss, usage_of(ids, valid, len(codes)), extras)


@on_any_mesh(by_frame=True)
def gumbel(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike,
    codebook: ArrayLike,
    paddings: ArrayLike | None = None,
    *,
    temperature: ArrayLike | None = None,
    key: jax.Array | None = None,
    noise: ArrayLike | None = None,
) -> Result:
    """Gumbel-softmax (Jang et al., 2016): a code chosen by the logits `x @ kernel + bias`.

    `kernel` is `[I, G, V]` and `bias` `[G, V]`, or both lack `G`. With no `temperature` the
    likeliest code is taken. With one, a code is sampled, by a `key` or by given Gumbel `noise`, and
    gradients pass through the softmax, which is `probs` among the extras.
    """
    x, valid = unpadded(x, paddings)
    weights, offsets, codes = map(jnp.asarray, (kernel, bias, codebook))
    check_codebook(codes)
    choices = (*codes.shape[1:-1], len(codes))
    if (weights.shape, offsets.shape) != (wanted := ((x.shape[-1], *choices), choices)):
        raise InputError(f"kernel and bias must be {wanted}, not {weights.shape, offsets.shape}.")
    logits = _project(x, weights)
    logits += jnp.broadcast_to(offsets.astype(jnp.float32), logits.shape)
    if temperature is not None:
        logits += _gumbel_noise(key, noise, logits.shape)
    ids = keep(valid, jnp.where(jnp.isnan(logits).any(-1), -1, logits.argmax(-1)), -1)
    ids, extras = ids.astype(jnp.int32), {}
    vectors = decode(ids, codes).astype(jnp.float32)
    if temperature is not None:
        if isinstance(temperature, numbers.Real) and not float(temperature) > 0:
            raise InputError(f"The temperature must be positive, not {temperature}.")
        probs = keep(valid, jax.nn.softmax(logits / jnp.maximum(jnp.float32(temperature), 1e-6)))
        terms = "...gv,vgd->...gd" if codes.ndim == 3 else "...v,vd->...d"
        soft = jnp.einsum(terms, probs, stop_gradient(codes.astype(jnp.float32)))
        vectors = with_derivative(vectors, vectors + soft)
        extras = {"probs": probs, "temperature": jnp.float32(temperature)}
    usage = usage_of(ids, valid, len(codes))
    return Result(ids, vectors.astype(x.dtype), jnp.float32(0), usage, extras)


def residual(stages: Sequence[Stage], x: ArrayLike, paddings: ArrayLike | None = None) -> Result:
    """Each stage quantizes what those before it have left (Zeghidour et al., 2021).

    A stage is called with `x` and `paddings`. Vectors and losses are summed, and ids gain a last
    axis of stages, as does `perplexities` among the extras. The gradient reaches `x` once, as the
    first stage passes it.
    """
    if not stages:
        raise InputError("A residual quantizer needs at least one stage.")
    left, results = jnp.asarray(x), list[Result]()
    for stage in stages:
        results.append(stage(left, paddings))
        if results[-1].vectors.size != left.size or results[-1].ids.shape != results[0].ids.shape:
            raise InputError("Each stage must keep the width of x, and all need the same groups.")
        left -= stop_gradient(results[-1].vectors).reshape(left.shape)
    ids, (first, *later), losses, usages, _ = zip(*results, strict=True)
    vectors = sum(stop_gradient(later), first)
    usage = Usage(*(jnp.stack(each).mean() for each in zip(*usages, strict=True)))
    usage = usage._replace(entropy=jnp.log(usage.perplexity))
    extras = {"perplexities": jnp.stack([each.perplexity for each in usages])}
    return Result(jnp.stack(ids, -1), vectors, jnp.stack(losses).sum(), usage, extras)


def _choose(x: jax.Array, valid: jax.Array, codes: jax.Array, metric: str) -> jax.Array:
    """Searches padding as NaN, which gets the id -1 at once. Zeros would tie with every code."""
    return nearest(keep(valid, x, jnp.nan), codes, metric)


def _project(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.tensordot(x.astype(jnp.float32), matrix.astype(jnp.float32), 1, precision="highest")


def _gumbel_noise(
    key: jax.Array | None, noise: ArrayLike | None, shape: tuple[int, ...]
) -> jax.Array:
    if noise is not None:
        return jnp.asarray(noise, jnp.float32).reshape(shape)
    if key is None:
        raise InputError("With a temperature, codes are sampled. Pass key=jax.random.key(...).")
    return jax.random.gumbel(key, shape, jnp.float32)


def _rotated(x: jax.Array, code: jax.Array) -> jax.Array:
    """A linear map of `x` that lands on `code`. If either is near zero, it is the identity."""
    fixed, code = stop_gradient((x, code))
    start, end = unit(fixed), unit(code)
    halfway = unit(start + end)
    along_start, along_halfway = (jnp.sum(x * v, -1, keepdims=True) for v in (start, halfway))
    turned = x - 2 * along_halfway * halfway + 2 * along_start * end
    before, after = (jnp.linalg.norm(v, axis=-1, keepdims=True) for v in (fixed, code))
    has_angle = jnp.minimum(before, after) > 1e-5
    return jnp.where(has_angle, turned * (after / jnp.where(has_angle, before, 1)), x)
