"""Decides whether statistics are held on an accelerator. All work on them follows them there."""

import math
from typing import Any

import jax
import numpy as np

from bitfold.caller import warn
from bitfold.ops.backends.dispatch import current

Matrix = Any  # A NumPy array on the host, or a JAX array on an accelerator.
# Weights that are sent there at once. GPTQ rounds channels in turn, so it wants many columns.
DEVICE_PIECE = 2**26


def accelerator() -> Any:
    """Returns the default device, or None if it is a CPU, as under `jax.default_device`."""
    if not current().is_accelerator:
        return None
    device = min(jax.device_put(np.float32(0)).sharding.addressable_devices, key=lambda d: d.id)
    return device if device in jax.local_devices() else None


def spare_bytes() -> float:
    """Returns how much of the accelerator's memory calibration may take, or 0 if there is none."""
    if (device := accelerator()) is None:
        return 0
    stats = device.memory_stats()
    # The rest is for activations, and for the gaps between the allocator's blocks.
    return 0.75 * (stats["bytes_limit"] - stats["bytes_in_use"]) if stats else math.inf


def has_room(size: float, work: str) -> bool:
    """Whether there is an accelerator with `size` bytes to spare. It warns if one is too full."""
    if 0 < (spare := spare_bytes()) < size:
        warn(f"The accelerator has too little free memory to {work}, so the host does it, slowly.")
    return 0 < spare >= size


def is_on_device(matrix: Matrix) -> bool:
    return isinstance(matrix, jax.Array)


def to_accelerator(matrix: Matrix) -> jax.Array:
    is_there = is_on_device(matrix) and matrix.devices() == {accelerator()}
    return matrix if is_there else jax.device_put(np.asarray(matrix))


def diagonal_of(matrix: Matrix) -> np.ndarray:
    """Brings only the diagonal to the host."""
    return np.asarray(matrix.diagonal())
