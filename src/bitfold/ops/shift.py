"""Temporal shift (Lin, Gan and Han, 2019), in the form of DeepMind's MMV (Alayrac et al., 2020)."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.errors import InputError


def temporal_shift(
    x: jax.Array,
    frames: int,
    fraction: float = 0.125,
    time_major: bool = False,
    *,
    round_to_bf16: bool = False,
) -> jax.Array:
    """Lets each frame of `x` `[videos * frames, ..., C]` see some channels of its neighbours.

    With `k = floor(C * fraction)`, the first `k` channels become the next frame's last `k`, and the
    last `k` the previous frame's first `k`. Past a video's ends they are zero. The shape and dtype
    are kept.

    Args:
        time_major: Rows are ordered by frame and then by video, not the other way.
        round_to_bf16: Values and gradients are also rounded, as MMV's did on TPUs.
    """
    x = jnp.asarray(x)
    if x.ndim < 2:
        raise InputError(f"x must be [videos * frames, ..., channels], not {x.shape}.")
    if operator.index(frames) < 1 or len(x) % frames:
        raise InputError(f"x has {len(x)} rows, which are not whole videos of frames={frames}.")
    if not 0 <= fraction <= 1 or 2 * (count := math.floor(x.shape[-1] * fraction)) > x.shape[-1]:
        raise InputError(f"fraction is {fraction}, and moves channels both ways. Give 0 to 0.5.")
    if round_to_bf16:  # XLA may skip a cast there and back.
        x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    shift = functools.partial(_shift, frames=frames, count=count, axis=0 if time_major else 1)
    return meshes.automatically(shift, PartitionSpec(*meshes.axes_of(x)), x)


@jax.jit(static_argnames=("frames", "count", "axis"))
def _shift(x: jax.Array, frames: int, count: int, axis: int) -> jax.Array:
    def moved(part: jax.Array, by: int) -> jax.Array:
        margins = [(by, -by, 0) if dim == axis else (0, 0, 0) for dim in range(part.ndim)]
        return lax.pad(part, jnp.zeros_like(part, shape=()), margins)

    videos = len(x) // frames
    clips = x.reshape(*((videos, frames) if axis else (frames, videos)), *x.shape[1:])
    first, middle, last = jnp.split(clips, [count, x.shape[-1] - count], axis=-1)
    return jnp.concatenate([moved(last, -1), middle, moved(first, 1)], axis=-1).reshape(x.shape)
