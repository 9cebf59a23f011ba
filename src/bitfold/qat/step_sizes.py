"""The learned steps of one weight, and its rounding in any format."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.errors import InputError
from bitfold.formats import trellis
from bitfold.formats.channels import from_stored_basis, to_stored_basis
from bitfold.formats.format import Format, group_size, lowest_codes, zero_dtype
from bitfold.formats.layout import deinterleave, split_last, to_words
from bitfold.formats.levels import E8M0, LEVEL_SETS, LevelSet, reciprocal
from bitfold.formats.packing import matrix_sizes
from bitfold.formats.qarray import QArray, assemble, narrow
from bitfold.formats.search import nearest, round_zeros
from bitfold.transform.hooks.hooked import with_derivative
from bitfold.transform.hooks.training import Rounding, TrainingWeight

# Multiplies what is learned, so that a learning rate that suits weights suits steps too.
_LEARNING_RATE_FACTOR = 4.0
_REACH = 0.49  # A weight keeps its gradient up to this many steps past the last level.
_STATIC = {"static": True}

Start = tuple[np.ndarray, np.ndarray]  # Each matrix's activation step, and its lowest code.


def growth(learned: jax.Array) -> jax.Array:
    """A positive factor like `exp`, from operations that every compiler rounds alike."""
    size = 1 + jnp.where(learned >= 0, _LEARNING_RATE_FACTOR, -_LEARNING_RATE_FACTOR) * learned
    return jnp.where(learned >= 0, size, 1 / size)


def as_stored(scales: jax.Array, level_set: LevelSet) -> jax.Array:
    """Rounds scales as a `QArray` does. Without the barrier, XLA may skip that as needless."""
    stored = lax.optimization_barrier(level_set.encode_scales(lax.stop_gradient(scales)))
    return level_set.decode_scales(stored)


def _over_groups(steps: jax.Array, size: int) -> jax.Array:
    """Repeats along axis 2. The gradient adds halves, many times as fast as a sum on a CPU."""
    doubled = jnp.repeat(steps, size // math.gcd(size, 32), axis=2)
    while doubled.shape[2] < size:
        doubled = jnp.concatenate([doubled, doubled], axis=2)
    return with_derivative(jnp.broadcast_to(steps, doubled.shape), doubled)


@dataclasses.dataclass(frozen=True)
class _Groups:
    """Sees a weight as `[before, groups, size, after]`, without moving it if that can be."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    format: Format

    @property
    def _sides(self) -> tuple[list[int], list[int]]:
        others = [axis for axis in range(len(self.shape)) if axis not in self.axes]
        cut = self.axes[0] if self.format.channels == "plain" else len(others)
        return others[:cut], others[cut:]

    @property
    def _sizes(self) -> list[int]:
        before, after = self._sides
        return [math.prod(self.shape[a] for a in axes) for axes in (before, self.axes, after)]

    def split(self, w: jax.Array, channel_scales: jax.Array | None) -> jax.Array:
        (first, last), (before, depth, after) = self._sides, self._sizes
        w = w.transpose(*first, *self.axes, *last)
        if channel_scales is not None:
            matrices = w.reshape(len(channel_scales), -1, depth)
            w = to_stored_basis(matrices, channel_scales, self.format)
        size = group_size(self.format, depth)
        w = jnp.pad(w.reshape(before, depth, after), [(0, 0), (0, -depth % size), (0, 0)])
        return w.reshape(before, -1, size, after)

    def join(self, groups: jax.Array, channel_scales: jax.Array | None) -> jax.Array:
        (first, last), depth = self._sides, self._sizes[1]
        w, order = lax.collapse(groups, 1, 3)[:, :depth], [*first, *self.axes, *last]
        if channel_scales is not None:
            matrices = w.reshape(len(channel_scales), -1, depth)
            w = from_stored_basis(matrices, channel_scales, self.format)
        return w.reshape([self.shape[a] for a in order]).transpose(np.argsort(order).tolist())

    def from_columns(self, part: Any) -> Any:
        """Turns `[..., columns, groups]` into `[before, groups, 1, after]`."""
        before, _, after = self._sizes
        return part.reshape(before, after, -1).swapaxes(1, 2)[:, :, None]

    def weights_from_columns(self, columns: jax.Array) -> jax.Array:
        """Undoes `to_columns` of the weights themselves."""
        before, depth, after = self._sizes
        groups = split_last(columns.reshape(before, after, depth), group_size(self.format, depth))
        return jnp.moveaxis(groups, 1, 3)

    def to_columns(self, part: jax.Array) -> jax.Array:
        stack, columns, depth = matrix_sizes(self.shape, self.axes)
        return lax.collapse(part, 1, 3).swapaxes(1, 2).reshape(*stack, columns, -1)[..., :depth]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Constant:
    """Holds values and then a 1 to divide them by, so that weight decay leaves them as they are."""

    held: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata=_STATIC)

    @staticmethod
    def of(values: Any) -> "_Constant | None":
        if values is None:
            return None
        return _Constant(jnp.asarray(np.append(values, 1).astype(np.float32)), np.shape(values))

    def __call__(self) -> jax.Array:
        values = lax.stop_gradient(self.held[:-1] / self.held[-1])
        return lax.optimization_barrier(values).reshape(self.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WeightSteps:
    """A step is `start * growth(learned)`, so it never crosses zero, and it decays as weights do.

    Every leaf is float32, for optimizers' sake. Only the two `learned` ones get gradients.
    """

    start: jax.Array  # As `_Groups.from_columns` gives, like the next.
    learned: jax.Array
    input_learned: jax.Array | None  # [matrices], like the next two.
    input_start: _Constant | None
    input_lowest: _Constant | None
    zeros: _Constant | None  # Shaped as `start`.
    gains: _Constant | None  # [matrices, 1, depth]
    matrix_scale: _Constant | None  # [matrices]
    format: Format = dataclasses.field(metadata=_STATIC)
    axes: tuple[int, ...] = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    rounding: Rounding = dataclasses.field(metadata=_STATIC)

    @staticmethod
    def of(w: QArray, format: Format, inputs: Start | None, rounding: Rounding) -> "WeightSteps":
        """Starts from the scales of `w`, whose format differs at most in its activations."""
        level_set, groups = LEVEL_SETS[format.grid], _Groups(w.shape, w.axes, format)
        scales, zeros = jax.tree.map(
            lambda part: groups.from_columns(deinterleave(np.asarray(part), w.columns)),
            (level_set.decode_scales(w.scales), w.zeros),
        )
        # A group of zeros has a scale of 0, with which it could never learn.
        live = np.abs(scales) > np.finfo(np.float32).tiny
        usual = 1 / (math.sqrt(w.depth) * np.nanmax(level_set.levels))
        scales = np.where(live, scales, np.median(np.abs(scales[live])) if live.any() else usual)
        matrix_scale = None if w.matrix_scale is None else np.ravel(w.matrix_scale)
        if matrix_scale is not None:
            matrix_scale = np.where(matrix_scale > np.finfo(np.float32).tiny, matrix_scale, 1)
        if level_set.scale_type == E8M0:  # These are rounded down.
            scales *= math.sqrt(2)
        gains = None if w.gains is None else w.gains.reshape(-1, 1, w.depth)
        start = jnp.asarray(np.asarray(scales, np.float32))
        input_learned = jnp.zeros(len(inputs[0]), jnp.float32) if inputs else None
        constants = map(_Constant.of, (*(inputs or (None, None)), zeros, gains, matrix_scale))
        leaves: Any = start, jnp.zeros_like(start), input_learned, *constants
        static: Any = {"format": format, "axes": w.axes, "dtype": w.dtype, "rounding": rounding}
        return WeightSteps(*leaves, **static)

    @jax.jit
    def stand_in(self, w: jax.Array, bits: jax.Array | None = None) -> jax.Array | TrainingWeight:
        """Returns what runs in place of `w`. A learned width, `bits`, replaces the format's."""
        # Rounding again in the backward pass is faster than keeping its every stage.
        values = jax.checkpoint(WeightSteps._values, prevent_cse=False)(self, w, bits)
        if self.format.activations == "float":
            return narrow(values, self.dtype)
        packed = self._pack(lax.stop_gradient(w), bits, self.format.bits if bits is None else 8)
        return TrainingWeight.of(packed, values, self.rounding)

    def pack(self, w: jax.Array, bits: int | None = None) -> QArray:
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((self, w))):
            raise InputError("Its weights or steps are not finite. Training has diverged.")
        return self._pack(w, None if bits is None else np.float32(bits), bits or self.format.bits)

    def _values(self, w: jax.Array, bits: jax.Array | None) -> jax.Array:
        _, levels, _, steps = self._round(w, bits)
        return _Groups(w.shape, self.axes, self.format).join(levels * steps, self._channel_scales())

    @jax.jit(static_argnums=3)
    def _pack(self, w: jax.Array, bits: jax.Array | None, width: int) -> QArray:
        codes, _, scales, _ = lax.stop_gradient(self._round(w, bits))
        format, groups = self.format, _Groups(w.shape, self.axes, self.format)
        if bits is not None:
            codes += 2 ** (width - 1) - 128
            format = dataclasses.replace(format, grid=f"int{width}")
        codes, scales, zeros = jax.tree.map(groups.to_columns, (codes, scales, self._zeros()))
        arrays = {
            "codes": to_words(codes.astype(jnp.uint8), width),
            "scales": LEVEL_SETS[format.grid].encode_scales(scales),
            "zeros": None if zeros is None else zeros.astype(zero_dtype(format)),
            "gains": jax.tree.map(jnp.float16, self._channel_scales()),
            "matrix_scale": self.matrix_scale and self.matrix_scale(),
            "input_grid": self._input_grid(),
        }
        return assemble(arrays, format, w.shape, self.axes, self.dtype)

    def _round(self, w: jax.Array, bits: jax.Array | None) -> tuple[jax.Array, ...]:
        """Returns codes, levels, scales and steps. The last are each weight's whole scale."""
        level_set, groups = LEVEL_SETS[self.format.grid], _Groups(w.shape, self.axes, self.format)
        scales, zeros = lax.stop_gradient(self.start) * growth(self.learned), self._zeros()
        if bits is not None:  # The range stays as it is, and the levels divide it more finely.
            whole = jnp.ldexp(1.0, bits.astype(jnp.int32) - 1)
            half = with_derivative(whole, whole * math.log(2) * bits)
            scales, level_set = scales * (2 ** (level_set.bits - 1) / half), LEVEL_SETS["int8"]
        steps = scales = with_derivative(as_stored(scales, level_set), scales)
        if self.matrix_scale is not None:
            each = jnp.repeat(self.matrix_scale(), matrix_sizes(w.shape, self.axes)[1])
            steps = scales * groups.from_columns(each)
        w, inverse = groups.split(w.astype(jnp.float32), self._channel_scales()), reciprocal(steps)
        x, inverse = lax.stop_gradient((w * inverse, inverse))
        steps = _over_groups(steps, w.shape[2])
        x = with_derivative(x, (w - x * steps) * inverse)  # The derivative of `w / steps`.

        origin = 2 ** (level_set.bits - 1) if zeros is None else zeros
        low, high, reach = level_set.first_code - origin, 2**level_set.bits - 1 - origin, _REACH
        if bits is not None:
            low, high = -half, half - 1
        elif level_set.table is not None:
            known = np.unique(level_set.levels[np.isfinite(level_set.levels)])
            low, high, reach = known[0], known[-1], _REACH * (known[-1] - known[-2])
        # The derivative of `clip` divides, and XLA would store its masks rather than repeat that.
        x = jnp.where(x < low - reach, low - reach, jnp.where(x > high + reach, high + reach, x))
        if level_set.is_trellis:
            columns, costs = map(groups.to_columns, lax.stop_gradient((x, jnp.square(steps))))
            found = trellis.best_path(columns, costs, level_set)
            codes, levels = map(groups.weights_from_columns, found)
        else:
            codes, levels = nearest(lax.stop_gradient(x), level_set, origin)
        levels = with_derivative(levels, x if level_set.table else self.rounding(x))
        return codes, levels, scales, steps

    def _zeros(self) -> jax.Array | None:
        return None if self.zeros is None else round_zeros(self.zeros(), self.format)

    def _channel_scales(self) -> jax.Array | None:
        return None if self.gains is None else as_stored(self.gains(), LEVEL_SETS["int8"])

    def _input_grid(self) -> jax.Array | None:
        if not (self.input_start and self.input_lowest and self.format.fixed_bits):
            return None
        assert self.input_learned is not None
        step = self.input_start() * growth(self.input_learned)
        allowed = lowest_codes(self.format.fixed_bits)
        lowest = jnp.clip(jnp.round(self.input_lowest()), allowed[0], allowed[-1])
        return lax.optimization_barrier(jnp.stack([step, lowest], axis=-1))
