"""Keeps a CPU's short sums in XLA's own loops.

XLA gives a sum of many elements to YNNPACK, which can take 40 microseconds over what a fused loop
does in one. A state-space model has such sums in every layer, at every token: over the taps of its
convolution, and over its state.
"""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from bitfold import meshes
from bitfold._compat.jaxprs import Equation, type_of
from bitfold._compat.partitioning import may_split
from bitfold._compat.tracers import varying_axes
from bitfold.ops.backends.dispatch import current, with_definition

_MIN_ELEMENTS = 2**12  # XLA keeps smaller sums to itself.
_MAX_TERMS, _MAX_ELEMENTS = 16, 2**17  # YNNPACK is faster only beyond both.


def is_short_sum(eqn: Equation) -> bool:
    if eqn.op != "sum" or "axes" not in eqn.options or current().library != "cpu":
        return False
    x = type_of(eqn.inputs[0])
    if may_split() or meshes.sharding_of(x) or varying_axes(x):
        return False  # Only a sum that XLA recognizes can span devices.
    if x.dtype != np.float32 or not all(isinstance(size, int) for size in x.shape):
        return False
    terms = math.prod(x.shape[axis] for axis in eqn.options["axes"])
    return x.size >= _MIN_ELEMENTS and (terms <= _MAX_TERMS or x.size <= _MAX_ELEMENTS)


def holds_short_sums(eqn: Equation) -> bool:
    """Whether this is a loop or a jitted call with such a sum, at any depth."""
    inner = (each for body, _ in eqn.bodies() for each in body.eqns())
    is_entered = eqn.op in ("jit", "scan", "while")
    return is_entered and any(is_short_sum(each) or holds_short_sums(each) for each in inner)


def short_sum(eqn: Equation, x: Any) -> jax.Array:
    axes = eqn.options["axes"]

    def in_loop(x: jax.Array) -> jax.Array:
        # XLA looks for an addition, and does not recognize this one.
        return lax.reduce(x, np.float32(0), lambda total, term: total - -term, axes)

    return with_definition(in_loop, functools.partial(lax.reduce_sum, axes=axes))(x)
