"""The geometry of a convolution, and the patches that it multiplies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

_MANY_CHANNELS = 64  # With this many, gathering one pixel at a time runs at full speed.


class Window(NamedTuple):
    """Along one axis, tap `t` of output `p` reads pixel `p * stride + t * dilation - padding`."""

    places: int
    taps: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0

    @property
    def reach(self) -> int:
        return (self.places - 1) * self.stride + (self.taps - 1) * self.dilation + 1


Windows = tuple[Window, ...]


def padded(x: jax.Array, windows: Sequence[Window], fill: float = 0.0) -> jax.Array:
    """Pads `x` `[batch, *space, C]`, so that the windows start at its corner and stay inside it."""
    margins = [
        (window.padding, max(0, window.reach - window.padding - size), 0)
        for window, size in zip(windows, x.shape[1:-1], strict=True)
    ]
    if not np.any(margins):
        return x
    return lax.pad(x, jnp.full_like(x, fill, shape=()), [(0, 0, 0), *margins, (0, 0, 0)])


def patch_rows(x: jax.Array, windows: Sequence[Window], channels_first: bool = False) -> jax.Array:
    """Returns a row for each place of each image: `[taps, C]` flattened, or else `[C, taps]`."""
    rows = patches(x, windows).reshape(-1, math.prod(w.taps for w in windows), x.shape[-1])
    return lax.collapse(rows.swapaxes(1, 2) if channels_first else rows, 1)


def patches(x: jax.Array, windows: Sequence[Window]) -> jax.Array:
    """Returns the values of `x` `[batch, *space, C]` in the order `[batch, *places, *taps, C]`."""
    x = padded(x, windows)
    if is_pointwise(windows):
        return x[:, *(slice(0, window.reach, window.stride) for window in windows)]
    starts = [np.arange(len(x)), *(window.stride * np.arange(window.places) for window in windows)]
    corners, sizes = _grid(starts), [window.taps for window in windows]
    if any(window.dilation > 1 for window in windows):  # Each tap is then a slice of its own.
        taps = _grid([[0], *(window.dilation * np.arange(window.taps) for window in windows)])
        corners, sizes = (corners[:, None] + taps).reshape(-1, len(starts)), [1] * len(windows)
    if x.shape[-1] < _MANY_CHANNELS:  # Joined to the last spatial axis, they make longer runs.
        corners[:, -1] *= x.shape[-1]
        sizes[-1] *= x.shape[-1]
        x = lax.collapse(x, -2)
    else:
        sizes.append(x.shape[-1])
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), tuple(range(len(starts))))

    def gather(x: jax.Array) -> jax.Array:
        return lax.gather(x, corners, numbers, (1, *sizes), mode="promise_in_bounds")

    # XLA would fuse the padding before it and the reshape after it into a scalar loop, ten times
    # as slow. It fuses across a barrier too, but not across a branch that it cannot foresee.
    return lax.cond(lax.optimization_barrier(np.True_), gather, gather, x)


def _grid(axes: Sequence[ArrayLike]) -> np.ndarray:
    """Returns every combination of one value from each axis, as the rows of a matrix."""
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    return points.reshape(-1, len(axes)).astype(np.int32)


def is_pointwise(windows: Sequence[Window]) -> bool:
    return all(window.taps == 1 for window in windows)


def is_identity(windows: Sequence[Window], sizes: Sequence[int]) -> bool:
    """Whether the patches of images of these sizes are just their pixels."""
    return all(window == Window(size, 1) for window, size in zip(windows, sizes, strict=True))
