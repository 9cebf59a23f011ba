"""Packed weights that report their activations and gradients, for calibration."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from bitfold import meshes
from bitfold._compat.runtime import call_on_host
from bitfold.formats.qarray import QArray
from bitfold.ops.matmul import ragged_matmul, span_matmul
from bitfold.ops.spans import Span
from bitfold.transform.hooks.hooked import Hooked


class Observer(Protocol):
    """Is called on the host, perhaps from several threads, with NumPy arrays."""

    # On a mesh, every device is handed all the rows. In each process, only this device reports.
    device: int

    def product(self, key: Any, first: Any, sizes: Any, x: Any, gradient: Any) -> None:
        """Takes the operands of `span_matmul`, or with `sizes` of `ragged_matmul`.

        `gradient` is that of the result, or None if the call is not being differentiated.
        """

    def lookup(self, key: Any, ids: Any, gradient: Any) -> None:
        """Takes the flat ids of columns that were read, and the gradient of their values."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Observed(Hooked):
    """Reports its inputs to an observer, and if differentiated by, its outputs' gradients too."""

    key: jax.Array  # A float, so that there is something to differentiate by.
    observer: Observer = dataclasses.field(metadata={"static": True})
    # If given, the gradients of whole products' inputs come from a kernel's product with this:
    # the weight's matrices, packed along their columns.
    transposed: QArray | None = dataclasses.field(default=None, kw_only=True)

    @staticmethod
    def of(
        weight: QArray, observer: Observer, key: int, transposed: QArray | None = None
    ) -> "Observed":
        return Observed(weight, jnp.float32(key), observer, transposed=transposed)

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        x = x.astype(jnp.float32)
        if self.transposed is not None and span.whole:
            first = span.starts() // self.pitch * self.transposed.pitch
            back = Span(self.transposed, first, self.depth, True, span.along)
            y = _with_transposed(jax.lax.stop_gradient(y), x, back, sizes)
        if sizes is None:
            return _observe(self.observer.product, y, (self.key, span.first, None, x))
        return _observe(self.observer.product, y[0], (self.key, span.first, sizes, x[0]))[None]

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        return _observe(self.observer.lookup, columns, (self.key, ids))


@contextlib.contextmanager
def observing(observer: Observer, arrays: Any) -> Iterator[None]:
    """Lets the observer be called once in each process, if any of `arrays` is sharded."""
    mesh: Any = meshes.mesh_of(arrays) or jax.sharding.get_mesh()
    if mesh.empty:
        yield
        return
    observer.device = list(mesh.devices.flat).index(mesh.local_devices[0])
    with jax.set_mesh(mesh):
        yield


def _report(report: Any, *operands: Any) -> None:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.manual_axes:
        return call_on_host(report, *operands)

    def receive(device: Any, *operands: Any) -> None:
        if device == report.__self__.device:
            report(*operands)

    @jax.shard_map(in_specs=PartitionSpec(), out_specs=None, check_vma=False)
    def on_each_device(*operands: Any) -> None:
        call_on_host(receive, jax.lax.axis_index(mesh.axis_names), *operands)

    on_each_device(*operands)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _observe(report: Any, y: jax.Array, operands: tuple[Any, ...]) -> jax.Array:
    _report(report, *operands, None)
    return y


def _backward(report: Any, operands: tuple[Any, ...], gradient: jax.Array) -> tuple[Any, None]:
    _report(report, *operands, gradient.astype(jnp.float32))
    return gradient, None


_observe.defvjp(lambda report, y, operands: (y, operands), _backward)


@jax.custom_vjp
def _with_transposed(y: jax.Array, x: jax.Array, back: Span, sizes: jax.Array | None) -> jax.Array:
    return y


def _times_transposed(operands: tuple[Span, jax.Array | None], gradient: jax.Array) -> Any:
    back, sizes = operands
    if sizes is None:
        return None, span_matmul(gradient, back)[0], None, None
    return None, ragged_matmul(gradient[0], back, sizes)[None], None, None


_with_transposed.defvjp(lambda y, x, *operands: (y, operands), _times_transposed)
