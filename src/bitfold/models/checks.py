"""Refuses ids outside a table, and results that are not finite, wherever their values can be seen.

Under a transformation such as `jit` they cannot. There both show as NaN in the result.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold._compat.tracers import is_traced
from bitfold.errors import InputError
from bitfold.meshes import spans_processes, to_host
from bitfold.ops.lookup import widened

NOT_FINITE = (
    "The model's activations are not finite: they overflow, or its input holds NaN. "
    "Check the input and the weights"
)
_MAX_ON_HOST = 2**16  # States or logits with more elements are checked on their device.


def check_range(ids: Any, entries: int, what: str, mask: Any = True, kind: str = "token") -> None:
    """Ids where `mask` is false are padding, and may be anything."""
    if isinstance(ids, np.ndarray) and ids.size and ids.min() >= 0 and ids.max() < entries:
        return
    if any(is_traced(x) or spans_processes(x) for x in (ids, mask)):
        return
    ids = np.asarray(ids)
    if (outside := ids[((ids < 0) | (ids >= entries)) & np.asarray(mask, bool)]).size:
        raise InputError(
            f"{what} has the {kind} id {outside[0]}, outside the model's vocabulary of {entries}. "
            "Use the model's own tokenizer."
        )


def is_outside(ids: jax.Array, entries: int) -> jax.Array:
    ids = widened(ids)
    return (ids < 0) | (ids >= entries)


def finite(result: jax.Array) -> jax.Array:
    if is_traced(result):
        return result
    # A second program would take a tenth of a small encoder's call.
    is_small = (result.ndim < 3 or result.size <= _MAX_ON_HOST) and result.is_fully_addressable
    if not (np.isfinite(np.asarray(result)).all() if is_small else to_host(_is_finite(result))):
        raise InputError(f"{NOT_FINITE}.")
    return result


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x.sum())
