"""GPTQ: rounds in turn, and moves the weights still to come so as to cancel each error.

With a Hessian factored as `U @ diag(pivots) @ U.T`, where `U` is upper triangular with a unit
diagonal, entry `k` is rounded after adding `U[j, k]` times the error of each earlier `j`. Its own
error then costs its pivot, in place of the Hessian's diagonal. The same is done across columns, in
a few steps. A trellis ties the columns of a tile together, so those keep their order.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold._compat.runtime import untuned_jit
from bitfold.formats.channels import to_stored_basis
from bitfold.formats.format import Format, group_size
from bitfold.formats.layout import TILE, ceil_div, next_power_of_two, to_words
from bitfold.formats.levels import LEVEL_SETS
from bitfold.ptq.channel_scales import importance
from bitfold.ptq.cholesky import Cholesky, factor_outputs, share_left
from bitfold.ptq.feedback import ROWS, row_rounder
from bitfold.ptq.methods import Method
from bitfold.ptq.placement import DEVICE_PIECE, is_on_device
from bitfold.ptq.statistics import Statistics

# A block of columns is rounded in so many parts: in more where they can cancel this share of one
# another's errors, as those of queries and keys do.
_FEW_STEPS, _MANY_STEPS, _MUCH_CANCELLED = 6, 16, 0.25
_UNCOUPLED_BLOCK = 512  # Columns that are rounded together if their Hessian is unknown.
_HOST_PIECE = 2**22  # Weights.

_Pair = tuple[jax.Array, jax.Array]


def gptq(
    batches: Iterable[Any], *, masks: Iterable[Any] | None = None, logits: bool = False
) -> Method:
    """Rounds weights in turn, and lets the later ones make up for the errors of the earlier.

    This is GPTQ (Frantar et al., 2022), with the output side of YAQA (Tseng et al., 2025).

    Args:
        batches: Inputs like the example: each a tuple of positional arguments, or the only one.
            If the example has only keywords, each is a dict of them. They are read once.
        masks: For each batch, booleans that are false at padding. Their shape is how the shapes of
            the padded inputs and outputs begin, such as `[batch, time]`.
        logits: The outputs are logits along their last axis, so keep their KL divergence low
            rather than their squared error.
    """
    return Method("gptq", batches, masks, logits)


class Feedback:
    """Rounds the columns of one matrix, in pieces of whole blocks, where its Hessians lie."""

    def __init__(self, inputs: Cholesky, statistics: Statistics, format: Format) -> None:
        self._inputs, self._format, level_set = inputs, format, LEVEL_SETS[format.grid]
        self._round_rows = row_rounder(level_set)
        together = TILE if level_set.is_trellis else 1
        self._outputs = factor_outputs(statistics, together)
        columns = len(statistics.columns)
        block = min(ceil_div(columns, together) * together, _UNCOUPLED_BLOCK)
        self._block = block = len(self._outputs[0].order) if self._outputs else block
        is_coupled = self._outputs and share_left(self._outputs, statistics) < 1 - _MUCH_CANCELLED
        steps = _MANY_STEPS if is_coupled else _FEW_STEPS
        self._step = ceil_div(block, steps * together) * together
        # The trellis search weighs columns by importance, damped because the statistics are noisy.
        self._importance = np.pad(importance(statistics.columns) ** 0.5, (0, -columns % block))

    def round(
        self,
        columns: np.ndarray,
        channel_scales: np.ndarray | None,
        scales: Any,
        zeros: np.ndarray | None,
    ) -> np.ndarray:
        """Returns the packed codes of `[count, in_features]`, given its stored scales."""
        format, block, on_device = self._format, self._block, is_on_device(self._inputs.upper)
        size = DEVICE_PIECE if on_device else _HOST_PIECE
        step, words = max(1, size // (columns.shape[1] * block)) * block, []
        scales = np.asarray(LEVEL_SETS[format.grid].decode_scales(scales))
        origins = np.full_like(scales, 2 ** (format.bits - 1)) if zeros is None else zeros
        for start in range(0, len(columns), step):
            count = min(step, len(columns) - start)
            piece = (_padded(x[start : start + count], block) for x in (columns, scales, origins))
            codes = (self._on_device if on_device else self._on_host)(start, channel_scales, *piece)
            words.append(
                np.asarray((_to_words if on_device else to_words)(codes, format.bits))[:count]
            )
        return np.concatenate(words)

    def _blocks(self, first: int, count: int) -> tuple[np.ndarray, list[Any]]:
        """Returns the order of a piece's columns `[blocks, size]`, and each block's `upper`."""
        size = self._block
        if self._outputs is None:
            return np.arange(count)[None], []
        outputs = self._outputs[first // size : (first + count) // size]
        order = np.stack([block * size + factors.order for block, factors in enumerate(outputs)])
        return order, [factors.upper for factors in outputs]

    def _on_host(
        self,
        first: int,
        channel_scales: np.ndarray | None,
        columns: np.ndarray,
        scales: np.ndarray,
        origins: np.ndarray,
    ) -> np.ndarray:
        """Returns uint8 codes for a piece, which starts at the column `first`."""
        inputs, format, size = self._inputs, self._format, self._block
        groups = inputs.order // group_size(format, columns.shape[1])
        basis = Format(channels=format.channels)
        stored = np.asarray(_to_stored_basis(columns.astype("f4"), channel_scales, basis))
        weights = stored.take(inputs.order, axis=1)
        codes, unsorted = np.empty(columns.shape, np.uint8), np.argsort(inputs.order)

        def round_some(which: np.ndarray, target: np.ndarray) -> np.ndarray:
            steps, middles = (part[which].T.astype("f4")[groups] for part in (scales, origins))
            importance = self._importance[first + which]
            found, rounded = _channels_on_host(
                self._round_rows, inputs.upper, target, steps, middles, importance
            )
            codes[which] = found[unsorted].T
            return rounded

        order, uppers = self._blocks(first, len(columns))
        if not uppers:
            round_some(order.ravel(), np.ascontiguousarray(weights.T))
            return codes
        errors = np.zeros((len(uppers), len(groups), size), np.float32)
        for start in range(0, size, self._step):
            now = slice(start, start + self._step)
            # A step rounds its columns together, so they cannot compensate for one another.
            feeds = [upper[:start, now] @ np.linalg.inv(upper[now, now]) for upper in uppers]
            shifts = [error[:, :start] @ feed for error, feed in zip(errors, feeds, strict=True)]
            own = np.ascontiguousarray(weights[order[:, now].ravel()].T)
            error = own - round_some(order[:, now].ravel(), own + np.hstack(shifts))
            errors[:, :, now] = error.reshape(len(groups), len(uppers), -1).swapaxes(0, 1)
        return codes

    def _on_device(
        self,
        first: int,
        channel_scales: np.ndarray | None,
        columns: np.ndarray,
        scales: np.ndarray,
        origins: np.ndarray,
    ) -> jax.Array:
        """As `_on_host`, in one program. All that belongs to the format is data, but its basis."""
        inputs, (order, uppers) = self._inputs, self._blocks(first, len(columns))
        groups = inputs.order // group_size(self._format, columns.shape[1])
        importance = self._importance[first : first + len(columns)]
        return _piece_on_device(
            Format(channels=self._format.channels),
            self._step if uppers else len(columns),
            self._round_rows,
            (columns, channel_scales),
            (scales, origins.astype("f4"), groups, importance),
            (inputs.order, np.argsort(inputs.order), inputs.upper),
            (order, np.argsort(order, axis=None), uppers),
        )


def _padded(columns: np.ndarray, block: int) -> np.ndarray:
    return np.pad(columns, ((0, more), (0, 0))) if (more := -len(columns) % block) else columns


def _channels_on_host(
    round_rows: Callable[..., _Pair],
    upper: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray,
    origins: np.ndarray,
    importance: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns codes and rounded values for `[in_features, count]`, in the order of its rows."""
    in_features, count = weights.shape
    codes, errors = np.empty(weights.shape, np.uint8), np.empty_like(weights)
    width = next_power_of_two(count) if count < 64 else ceil_div(count, 64) * 64
    importance = np.pad(importance, (0, width - count))

    def padded(x: np.ndarray, width: int) -> np.ndarray:
        if x.shape == (ROWS, width):
            return x
        whole = np.zeros((ROWS, width), np.float32)
        whole[: len(x), : x.shape[1]] = x
        return whole

    for start in range(0, in_features, ROWS):
        rows = slice(start, start + ROWS)
        own = weights[rows]
        operands = own, own + upper[:start, rows].T @ errors[:start], scales[rows], origins[rows]
        found, error = _call(
            round_rows,
            *(padded(x, width) for x in operands),
            importance,
            padded(upper[rows, rows].T, ROWS),
        )
        codes[rows], errors[rows] = (np.asarray(x)[: len(own), :count] for x in (found, error))
    return codes, weights - errors


@untuned_jit(static_argnums=(0, 1))
def _piece_on_device(
    basis: Format,
    step: int,
    round_rows: Callable[..., _Pair],
    matrix: tuple[jax.Array, jax.Array | None],
    grid: tuple[jax.Array, ...],
    inputs: tuple[jax.Array, ...],
    outputs: tuple[jax.Array, jax.Array, Sequence[jax.Array]],
) -> jax.Array:
    """The last two arguments each have an order, its inverse, and the factors in that order."""
    (columns, channel_scales), (scales, origins, groups, importance) = matrix, grid
    (channels, unsorted_channels, upper), (order, unsorted_columns, uppers) = inputs, outputs
    stored = to_stored_basis(columns.astype(jnp.float32), channel_scales, basis)
    (blocks, size), depth = order.shape, len(channels)
    more = -size % step  # The last step is filled with columns of zeros.
    order = jnp.pad(order, ((0, 0), (0, more)), constant_values=len(columns))

    def round_some(start: jax.Array, shifts: jax.Array | int) -> _Pair:
        which = lax.dynamic_slice_in_dim(order, start, step, axis=1).ravel()
        own, steps, middles, weighing = (
            x.at[which].get(mode="fill", fill_value=0)
            for x in (stored, scales, origins, importance)
        )
        own, steps, middles = own.T[channels], steps.T[groups], middles.T[groups]
        found, rounded = _channels_on_device(
            round_rows, upper, own + shifts, steps, middles, weighing
        )
        return found, own - rounded

    def advance(errors: jax.Array, start: jax.Array) -> _Pair:
        # Errors are 0 until their step, so the feeds need no mask.
        above = lax.dynamic_slice_in_dim(coupling, start, step, axis=2)
        own = lax.dynamic_slice_in_dim(above, start, step, axis=1)
        feeds = lax.linalg.triangular_solve(own, above, unit_diagonal=True)
        shifts = jnp.einsum("bkc,bcs->kbs", errors, feeds, precision="highest")
        found, error = round_some(start, shifts.reshape(depth, -1))
        error = error.reshape(depth, blocks, step).swapaxes(0, 1)
        return lax.dynamic_update_slice_in_dim(errors, error, start, axis=2), found

    if uppers:
        coupling = jnp.pad(jnp.stack(uppers), ((0, 0), (0, more), (0, more)))
        errors = jnp.zeros((blocks, depth, size + more), jnp.float32)
        _, codes = lax.scan(advance, errors, jnp.arange(0, size, step, dtype=jnp.int32))
    else:
        codes, _ = round_some(jnp.int32(0), 0)
    codes = codes.reshape(-1, depth, blocks, step).transpose(1, 2, 0, 3).reshape(depth, blocks, -1)
    return codes[..., :size].reshape(depth, -1)[unsorted_channels].T[unsorted_columns]


def _channels_on_device(
    round_rows: Callable[..., _Pair],
    upper: jax.Array,
    weights: jax.Array,
    scales: jax.Array,
    origins: jax.Array,
    importance: jax.Array,
) -> _Pair:
    """As `_channels_on_host`, but errors go forward to all channels, so that no shape varies."""
    (depth, count), more = weights.shape, -len(weights) % ROWS

    def in_blocks(x: jax.Array, wider: int = 0) -> jax.Array:
        return jnp.pad(x, ((0, more), (0, wider))).reshape(-1, ROWS, x.shape[1] + wider)

    def advance(targets: jax.Array, block: Any) -> tuple[jax.Array, _Pair]:
        start, feeds, own, scale, origin = block
        target = lax.dynamic_slice_in_dim(targets, start, ROWS)
        within = lax.dynamic_slice_in_dim(feeds, start, ROWS, axis=1).T
        codes, errors = round_rows(own, target, scale, origin, importance, within)
        targets += jnp.dot(feeds.T, errors, precision="highest")
        return targets, (codes.astype(jnp.uint8), own - errors)

    starts, own = jnp.arange(0, depth, ROWS, dtype=jnp.int32), in_blocks(weights)
    blocks = starts, in_blocks(upper, more), own, in_blocks(scales), in_blocks(origins)
    results: Any = lax.scan(advance, own.reshape(-1, count), blocks)[1]
    return jax.tree.map(lambda x: x.reshape(-1, count)[:depth], results)


_call = jax.jit(operator.call)
_to_stored_basis = jax.jit(to_stored_basis, static_argnums=2)
_to_words = jax.jit(to_words, static_argnums=1)
