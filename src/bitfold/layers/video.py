"""Runs an image network on videos, with temporal shifts between its layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold.errors import InputError
from bitfold.ops.shift import temporal_shift

Shift = Callable[[jax.Array], jax.Array]


def over_frames(
    network: Callable[[jax.Array, Shift], jax.Array],
    x: jax.Array,
    frames: int | None = None,
    *,
    fraction: float = 0.125,
    round_to_bf16: bool = False,
) -> jax.Array:
    """Returns each video's features `[B, ...]`: the mean over its frames of `network(rows, shift)`.

    `x` is `[B, T, H, W, C]`, or time-major `[T * B, H, W, C]` with `frames` as `T`. The network
    gets a row for each frame, and may call `shift` on its activations wherever it likes.
    """
    x = jnp.asarray(x)
    if x.ndim == 5 and frames in (None, x.shape[1]):
        time_major, frames, rows = False, x.shape[1], jax.lax.collapse(x, 0, 2)
    elif x.ndim == 4 and frames and frames > 0 and len(x) % frames == 0:
        time_major, rows = True, x
    else:
        raise InputError(
            f"x is {x.shape}, and frames is {frames}. Give x as [B, T, H, W, C], or as "
            "[T * B, H, W, C] with frames=T."
        )
    options: dict[str, Any] = {"fraction": fraction, "round_to_bf16": round_to_bf16}
    shift = functools.partial(temporal_shift, frames=frames, time_major=time_major, **options)
    features = network(rows, shift)
    if features.shape[:1] != rows.shape[:1]:
        raise InputError(f"network must return {len(rows)} rows, not the shape {features.shape}.")

    def mean(features: jax.Array) -> jax.Array:
        lead = (frames, -1) if time_major else (-1, frames)
        return features.reshape(*lead, *features.shape[1:]).mean(0 if time_major else 1)

    spec = PartitionSpec(() if time_major else meshes.axes_of(x)[0])
    return meshes.automatically(mean, spec, features)
