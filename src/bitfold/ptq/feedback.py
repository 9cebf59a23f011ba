"""GPTQ's inner loop: rounds a few input channels in turn, and feeds their errors forward."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from bitfold.formats import trellis
from bitfold.formats.levels import LevelSet, reciprocal
from bitfold.formats.search import nearest
from bitfold.ops.backends import cpu, cuda_feedback
from bitfold.ops.backends.dispatch import Backend, Op, cpu_kernel, current
from bitfold.ptq.placement import accelerator

ROWS = 64  # Channels in one call. Between calls, errors move by a matmul.


def row_rounder(level_set: LevelSet) -> Partial:
    """Returns a pytree that is called as `_round_rows` is, without its first two arguments.

    The CUDA kernel takes its levels as data, so that formats share the programs that call it.
    """
    if (backend := current()).library == "cuda" and accelerator():
        kernel = _bound(cuda_feedback.round_rows, level_set.is_trellis)
        return Partial(kernel, cuda_feedback.grid_of(level_set))
    return Partial(_bound(_round_rows, level_set, backend))


_bound = functools.cache(functools.partial)  # To `jit`, each new function is a new program.


def _round_rows(
    level_set: LevelSet,
    backend: Backend,
    weights: jax.Array,
    targets: jax.Array,
    scales: jax.Array,
    origins: jax.Array,
    importance: jax.Array,
    feeds: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """As `_with_feedback`. `origins` are the codes of 0, and `importance` is of each column."""
    if level_set.is_trellis:
        return ROUND_TO_TRELLIS(backend, level_set, weights, targets, scales, importance, feeds)

    def to_nearest(x: jax.Array, _: jax.Array, origin: jax.Array) -> tuple[jax.Array, jax.Array]:
        return nearest(x, level_set, origin)

    return _with_feedback(to_nearest, weights, targets, scales, feeds, origins)


def _round_to_trellis(
    level_set: LevelSet,
    weights: jax.Array,
    targets: jax.Array,
    scales: jax.Array,
    importance: jax.Array,
    feeds: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """As `_with_feedback`, on a trellis. `importance` weighs each column's errors."""

    def to_best_path(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
        codes, levels = trellis.best_path(x[:, None], (importance * scale**2)[:, None], level_set)
        return codes[:, 0], levels[:, 0]

    return _with_feedback(to_best_path, weights, targets, scales, feeds)


ROUND_TO_TRELLIS = Op(cpu_kernel(cpu.round_to_trellis), reference=_round_to_trellis)


def _with_feedback(
    rounded: Callable[..., tuple[jax.Array, jax.Array]], weights: jax.Array, *others: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Rounds targets `[channels, columns]` a channel at a time. Returns codes, and their errors.

    `others` are the targets, scales and feeds, and then any more arguments of `rounded`. Before
    channel `k` is rounded, it gets `feeds[k, j]` times the error of each earlier `j`.
    """

    def step(errors: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        index, weight, target, scale, feed, *rest = row
        target += jnp.dot(feed, errors, precision="highest")
        code, level = rounded(target * reciprocal(scale), scale, *rest)
        return errors.at[index].set(weight - level * scale), code

    rows = jnp.arange(len(weights)), weights, *others
    errors, codes = jax.lax.scan(step, jnp.zeros_like(weights), rows)
    return codes, errors
