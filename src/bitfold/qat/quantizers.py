"""Quantizers for layers that are written to be trained: floats in, rounded floats out.

They follow Clemens JS Schaefer's SNNQuantPrune and HeterogeneousQuantization.
"""

import abc
import dataclasses
import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.lib.array_utils import normalize_axis_tuple

from bitfold.errors import InputError
from bitfold.formats.format import Format
from bitfold.formats.layout import to_words
from bitfold.formats.levels import LEVEL_SETS
from bitfold.formats.packing import as_matrices, matrix_sizes
from bitfold.formats.qarray import QArray, assemble, narrow
from bitfold.qat import surrogates
from bitfold.qat.ranges import check_method, find_range
from bitfold.qat.step_sizes import as_stored
from bitfold.transform.hooks.hooked import with_derivative

_MAX_BITS = 24  # Float32 holds every integer of so many bits.
_TINY = 1e-8  # The minimum step, however far an optimizer pushes it.
_MARGIN = 1e-5  # The distance that a projection keeps from a bound.


def static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Quantizer(abc.ABC):
    """A pytree of learned arrays, which are None until `calibrate` has made them.

    Attributes:
      bits: the width. Signed levels are symmetric, so one code is not used.
      rule, grad_scale, alpha: the `rule`, `scale` and `alpha` of `round`. The scale is 0 if None.
      calibration, axes, percentile: the arguments of `find_range`. `axes` gives each channel
        parameters of its own.
      activation: the first axis of what it quantizes is a batch.
      packable: the step is rounded to float16, as a `QArray` stores it.
    """

    bits: int | None = static(None)
    signed: bool = static(True)
    rule: str = static("ste")
    grad_scale: float | None = static(None)
    alpha: float = static(1.0)
    calibration: str | None = static("max")
    axes: int | Sequence[int] | None = static(None)
    percentile: float = static(99.9)
    activation: bool = static(False)
    packable: bool = static(False)

    USUAL_BITS: ClassVar[int] = 8

    def __post_init__(self) -> None:
        least, bits = 1 + self.signed, self._bits
        is_valid = isinstance(bits, numbers.Integral) and least <= bits <= _MAX_BITS
        if not is_valid and not self.is_identity:
            kind = "A signed" if self.signed else "An unsigned"
            raise InputError(f"{kind} quantizer has {least} to {_MAX_BITS} bits, not {bits!r}.")
        surrogates.check_rule(self.rule)
        if self.calibration is not None or not isinstance(self, StepRange):
            check_method(self.calibration, self.percentile)
        if isinstance(self.axes, list):
            object.__setattr__(self, "axes", tuple(self.axes))

    def __call__(self, x: ArrayLike, key: jax.Array | None = None) -> jax.Array:
        """Returns `x` rounded, in its own dtype. Only the noise rules need `key`."""
        x = surrogates.as_floats(x)
        if self.is_identity:
            return x
        levels, step = self._levels_and_step(x, key)
        return narrow(levels * step, x.dtype)

    @abc.abstractmethod
    def calibrate(self, x: ArrayLike) -> Self:
        """Returns a copy whose parameters start from the sample `x`."""

    @property
    def is_identity(self) -> bool:
        return False

    def grid(self) -> tuple[jax.Array, int]:
        """Returns the step between results, and the highest level. It needs values, so no jit."""
        self._check_calibrated()
        return self._step(), self._top

    def pack(self, w: ArrayLike, axis: int | Sequence[int] = 0) -> QArray:
        """Returns a `QArray` that decodes to `self(w)`, bit for bit. `axis` will be contracted."""
        if not self.packable or not self.signed or self.is_identity or self.rule == "off":
            raise InputError(
                "Only a signed quantizer that rounds, and has packable=True, gives what a QArray "
                "can hold. Train with that."
            )
        w = surrogates.as_floats(w)
        axes = tuple(sorted(normalize_axis_tuple(axis, w.ndim)))
        levels, step = dataclasses.replace(self, rule="ste")._levels_and_step(w, None)
        if not jnp.isfinite(levels * step).all():
            raise InputError("The weights or their steps are not finite. Training has diverged.")
        if (bits := max(2, self.grid()[1].bit_length() + 1)) > 8:
            raise InputError(
                f"A QArray holds at most 8 bits a weight, not {bits}. Train with fewer."
            )
        step = step.reshape((1,) * (w.ndim - step.ndim) + step.shape)
        if any(step.shape[axis] > 1 for axis in axes):
            raise InputError(
                f"The steps differ along the contracted axes. Give the quantizer axes={axes}."
            )
        stack, columns, _ = matrix_sizes(w.shape, axes)
        codes, steps = (
            as_matrices(part, axes).reshape(*stack, columns, -1)
            for part in ((levels + 2 ** (bits - 1)).astype("u1"), jnp.broadcast_to(step, w.shape))
        )
        arrays = {"codes": to_words(codes, bits), "scales": steps[..., :1].astype(jnp.float16)}
        format = Format(f"int{bits}", None, activations="float")
        return assemble(arrays, format, w.shape, axes, w.dtype)

    @abc.abstractmethod
    def _step(self) -> jax.Array:
        """The distance between results."""

    @abc.abstractmethod
    def _unrounded(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns float32 `x` clipped and in steps, and the step."""

    @property
    def _bits(self) -> int:
        return self.USUAL_BITS if self.bits is None else self.bits

    @property
    def _top(self) -> int:
        return 2 ** (self._bits - self.signed) - 1

    def _check_calibrated(self) -> None:
        fields = (f.name for f in dataclasses.fields(self) if not f.metadata.get("static"))
        if any(getattr(self, name) is None for name in fields):
            raise InputError(
                f"This {type(self).__name__} quantizer is not calibrated. Use the result of "
                "quantizer.calibrate(x), or for NNX layers call bitfold.nn.calibrate(model, x)."
            )

    def _levels_and_step(self, x: jax.Array, key: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        self._check_calibrated()
        steps, step = self._unrounded(x.astype(jnp.float32))
        if steps.shape != x.shape:
            raise InputError(f"Steps of shape {step.shape} do not fit {x.shape}. Calibrate again.")
        return surrogates.round(steps, self.rule, self.grad_scale or 0, self.alpha, key=key), step

    def _range(self, x: ArrayLike) -> jax.Array:
        method, bits = self.calibration or "max", self._bits
        return find_range(x, method, self.axes, bits=bits, percentile=self.percentile)

    def _count(self, x: ArrayLike) -> int:
        shape = np.shape(x)
        return math.prod(shape[self.activation and len(shape) > 1 :])

    def _in_use(self, step: jax.Array) -> jax.Array:
        step = _at_least_tiny(step)
        # XLA would merge the arithmetic before and after, and round ties differently under jit.
        if self.packable:
            return with_derivative(as_stored(step, LEVEL_SETS["int8"]), step)
        return with_derivative(jax.lax.optimization_barrier(step), step)

    def _clip(self, x: jax.Array, top: Any) -> jax.Array:
        """On a bound, `x` and the bound share the gradient."""
        return jnp.minimum(jnp.maximum(x, -top if self.signed else 0), top)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Uniform(Quantizer):
    """Even levels up to a calibrated `range`, which is not trained. It has 8 bits by default."""

    range: Any = None
    rule: str = static("psgd")

    def calibrate(self, x: ArrayLike) -> Self:
        return dataclasses.replace(self, range=self._range(x))

    def _step(self) -> jax.Array:
        return self._in_use(jax.lax.stop_gradient(self.range) * (1 / self._top))

    def _unrounded(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        step = self._step()
        top = jnp.minimum(jax.lax.stop_gradient(self.range), step * (self._top + 0.25))
        return self._clip(x, top) * (1 / step), step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LSQ(Quantizer):
    """A learned `step` (Esser et al., 2020). It has 8 bits by default.

    The step starts at `range / sqrt(highest level)`, which suits `calibration="mean"`. Its gradient
    is divided by `sqrt(highest level * elements)`, and with `clip_step_grad` kept within its size.
    """

    step: Any = None
    rule: str = static("psgd")
    clip_step_grad: bool = static(True)

    def calibrate(self, x: ArrayLike) -> Self:
        return dataclasses.replace(self, step=self._range(x) / math.sqrt(self._top))

    def _step(self) -> jax.Array:
        return self._in_use(self.step)

    def _unrounded(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        factor = 1 / math.sqrt(self._top * self._count(x) + 1e-6)
        step = _tame_gradient(factor, self.clip_step_grad, self._step())
        return self._clip(x * (1 / step), self._top), step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class StepRange(Quantizer):
    """A learned `step` and `range`, and so a learned width (Uhlich et al., 2020).

    It starts at 4 bits by default. With no `calibration`, weights start from a power of two, and
    activations from a step of 1/8 and `2**bits - 1` levels above zero: a bit more if signed.

    Attributes:
      tolerance: how much of a bit is not counted in `width`.
      count: the elements that `size` counts, which `calibrate` sets.
    """

    step: Any = None
    range: Any = None
    calibration: str | None = static(None)
    step_bounds: tuple[float, float] = static((2.0**-12, 1.0))
    range_bounds: tuple[float, float] = static((2.0**-8, 127.0))
    min_width: int = static(2)
    tolerance: float = static(0.0)
    count: int = static(0)

    USUAL_BITS = 4

    def calibrate(self, x: ArrayLike, magnitude: ArrayLike | None = None) -> Self:
        """With no `calibration`, a weight's start fits `magnitude`, or else its largest value."""
        found = self._range(x)
        if self.calibration is not None:
            step, limit = found / self._top, found
        elif self.activation:
            step, limit = jnp.full_like(found, 1 / 8), jnp.full_like(found, (2**self._bits - 1) / 8)
        else:
            top = max(2 ** (self._bits - 1) - 1, 1)
            largest = found if magnitude is None else jnp.full_like(found, magnitude)
            power = jnp.log2(largest / top)
            power = jnp.ceil(power) if self._bits > 4 else jnp.floor(power)
            least = max(2 * self.step_bounds[0], 2 * self.range_bounds[0] / top)
            step = jnp.where(jnp.isneginf(power), least, jnp.ldexp(1.0, power.astype(jnp.int32)))
            limit = step * top
        return dataclasses.replace(self, step=step, range=limit, count=self._count(x))

    def width(self) -> jax.Array:
        """Returns the bits that the levels need, with a gradient."""
        self._check_calibrated()
        bits = jnp.log2(self._highest() + 1) - self.tolerance
        bits = with_derivative(jnp.ceil(bits - 1e-6), bits)  # log2 is not exact.
        return jnp.maximum(bits + int(self.signed), self.min_width)

    def size(self) -> jax.Array:
        """Returns the bits that the tensor takes, or that one example of an activation does."""
        return float(self.count) * self.width().mean()

    def projected(self) -> Self:
        """Returns a copy whose step is below its range, and both inside their bounds."""
        step = jnp.minimum(self.step, self.range - _MARGIN)
        limit = jnp.maximum(self.step + _MARGIN, self.range)
        step, limit = (
            jnp.clip(value, low + _MARGIN, high - _MARGIN)
            for value, (low, high) in ((step, self.step_bounds), (limit, self.range_bounds))
        )
        return dataclasses.replace(self, step=step, range=limit)

    def grid(self) -> tuple[jax.Array, int]:
        return super().grid()[0], int(self._highest().max())

    def _step(self) -> jax.Array:
        return self._in_use(_within(self.step, self.step_bounds))

    def _highest(self) -> jax.Array:
        return surrogates.round(_within(self.range, self.range_bounds) * (1 / self._step()), "ste")

    def _unrounded(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        step = self._step()
        return self._clip(x, _within(self.range, self.range_bounds)) * (1 / step), step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class DuQ(Quantizer):
    """Learned scales for the input, `a`, and the output, `c` (Park and Yoo, 2020).

    It has 4 bits by default, and with `bits=-1` changes nothing.
    """

    a: Any = None
    c: Any = None

    USUAL_BITS = 4

    def calibrate(self, x: ArrayLike) -> Self:
        found = self._range(x)
        return dataclasses.replace(self, a=found, c=found.copy())

    @property
    def is_identity(self) -> bool:
        return self.bits == -1

    def _step(self) -> jax.Array:
        return self._in_use(self.c * (1 / self._top))

    def _unrounded(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        a, top = _at_least_tiny(self.a), self._top
        inside = (x <= a) & (x >= (-a if self.signed else 0))  # A bound passes all its gradient.
        levels = x * jax.lax.optimization_barrier(top / a)
        clipped = jax.lax.stop_gradient(self._clip(levels, top))
        return jnp.where(inside, levels, clipped), self._step()


def _within(x: jax.Array, bounds: tuple[float, float]) -> jax.Array:
    return jnp.minimum(jnp.maximum(x, bounds[0]), bounds[1])


def _at_least_tiny(step: jax.Array) -> jax.Array:
    """An optimizer can push a step through zero, where it would stick, so its sign is ignored."""
    step = jnp.abs(jnp.asarray(step, jnp.float32))
    return with_derivative(jnp.maximum(step, _TINY), step)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tame_gradient(factor: float, clip: bool, step: jax.Array) -> jax.Array:
    return step


def _backward(factor: float, clip: bool, step: jax.Array, gradient: jax.Array) -> tuple[jax.Array]:
    return (jnp.clip(factor * gradient, -step, step) if clip else factor * gradient,)


_tame_gradient.defvjp(lambda factor, clip, step: (step, step), _backward)
