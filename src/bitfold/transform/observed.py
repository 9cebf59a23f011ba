"""Packed weights that report what meets them, for calibration."""

import dataclasses
import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from bitfold.formats import QArray
from bitfold.transform.jaxprs import call_on_host


class Observer(Protocol):
    """Is called on the host, perhaps from several threads, with NumPy arrays."""

    def product(self, key: Any, first: Any, sizes: Any, x: Any, gradient: Any) -> None:
        """Takes the operands of `ops.span_matmul`, or with `sizes` of `ops.ragged_matmul`.

        `gradient` is that of the result, or None if the call is not being differentiated.
        """

    def lookup(self, key: Any, ids: Any, gradient: Any) -> None:
        """Takes the flat ids of columns that were read, and the gradient of their values."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Observed(QArray):
    """A `QArray` that the replay reports on. Differentiate by it to get gradients reported."""

    key: jax.Array  # A float, so that there is something to differentiate by.
    observer: Observer = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(weight: QArray, observer: Observer, key: int) -> "Observed":
        return Observed(**vars(weight), key=jnp.float32(key), observer=observer)


def unobserved(weight: QArray) -> QArray:
    if not isinstance(weight, Observed):
        return weight
    return QArray(*(getattr(weight, field.name) for field in dataclasses.fields(QArray)))


def tap_product(weight: QArray, y: jax.Array, first: Any, sizes: Any, x: jax.Array) -> jax.Array:
    """Returns the product `y` unchanged."""
    if not isinstance(weight, Observed):
        return y
    return _tap(weight.observer.product, y, (weight.key, first, sizes, x.astype(jnp.float32)))


def tap_lookup(weight: QArray, columns: jax.Array, ids: jax.Array) -> jax.Array:
    """Returns `columns` unchanged."""
    if not isinstance(weight, Observed):
        return columns
    return _tap(weight.observer.lookup, columns, (weight.key, ids))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(report: Any, y: jax.Array, operands: tuple[Any, ...]) -> jax.Array:
    call_on_host(report, *operands, None)
    return y


def _backward(report: Any, operands: tuple[Any, ...], gradient: jax.Array) -> tuple[Any, None]:
    call_on_host(report, *operands, gradient.astype(jnp.float32))
    return gradient, None


_tap.defvjp(lambda report, y, operands: (y, operands), _backward)
