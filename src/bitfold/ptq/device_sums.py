"""Sums statistics on an accelerator, in the program that differentiates the model.

A `Summed` weight has arrays that nothing reads, and declares a batch's sums to be their cotangents.
So JAX carries the sums out of any `jit`, `scan` or `cond`, and adds up a weight's uses, with no
callback. Each sum is a Gram matrix, so TF32 only rounds the activations, to more bits than a CPU's
kernel keeps, and the sum stays positive semidefinite.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bitfold.formats.qarray import QArray
from bitfold.ops.spans import Span
from bitfold.ptq.placement import has_room
from bitfold.ptq.recorder import Recorder
from bitfold.ptq.statistics import Statistics, output_blocks, spread_of, statistics_bytes
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.hooks.observed import Observed
from bitfold.transform.planning import Target

_COPIES = 3  # The totals, a batch's sums, and those on their way through the program.


class Sums(NamedTuple):
    """As `Statistics`, in float32. For a stack, each array has a first axis for its matrices."""

    rows: jax.Array
    spread: jax.Array
    lookups: jax.Array  # How many columns were looked up. If any were, `outputs` are unknown.
    inputs: jax.Array
    columns: jax.Array
    outputs: tuple[jax.Array, ...]


class _Sizes(NamedTuple):
    matrices: int | None  # None if there is no stack.
    columns: int
    depth: int
    pitch: int

    @staticmethod
    def of(w: QArray) -> "_Sizes":
        return _Sizes(math.prod(w.stack) if w.stack else None, w.columns, w.depth, w.pitch)

    def zeros(self) -> Sums:
        def zeros(*shape: int) -> jax.Array:
            return jnp.zeros((self.matrices, *shape) if self.matrices else shape, jnp.float32)

        blocks, size = output_blocks(self.columns, self.depth)
        inputs, outputs = zeros(self.depth, self.depth), (zeros(size, size),) * blocks
        return Sums(zeros(), zeros(), zeros(), inputs, zeros(self.columns), outputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Summed(Observed):
    """Differentiate by it between `with_sums` and `sums_in`. Otherwise it calls its observer."""

    sums: Sums | None = None

    @property
    def _calls_host(self) -> bool:
        return self.sums is None or _is_on_mesh()

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        if self._calls_host:
            return super().after_product(y, x, span, sizes)
        rule = functools.partial(_product_sums, _Sizes.of(self.weight))
        return _summed(rule, y, self.sums, (span.starts(), sizes, x))

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        if self._calls_host:
            return super().after_lookup(columns, ids)
        rule = functools.partial(_lookup_sums, _Sizes.of(self.weight))
        return _summed(rule, columns, self.sums, (ids,))


def with_sums(tree: Any) -> Any:
    """Gives each `Summed` weight its arrays. Call it under `jit`, where they take no memory."""

    def fill(w: Any) -> Any:
        return dataclasses.replace(w, sums=_Sizes.of(w.weight).zeros()) if _is_summed(w) else w

    return tree if _is_on_mesh() else jax.tree.map(fill, tree, is_leaf=_is_summed)


def _is_on_mesh() -> bool:
    """On a mesh, every device would hold every Hessian of a model that needed several."""
    return not jax.sharding.get_abstract_mesh().empty


def sums_in(cotangents: Any) -> list[Sums | None]:
    """Returns what `DeviceRecorder.add` takes."""
    return [w.sums for w in _summed_in(cotangents)]


def recorder_for(groups: Iterable[Iterable[Target]]) -> Recorder:
    """Chooses where to sum the statistics of weights that are observed a group at a time."""
    size = _COPIES * max(sum(map(statistics_bytes, group)) for group in groups)
    return DeviceRecorder() if has_room(size, "sum the Hessians") else Recorder()


class DeviceRecorder(Recorder):
    """Keeps the totals on the accelerator. Uses on a mesh or without gradients call the host."""

    lanes = 1
    max_activations = 2**24  # Each batch costs launches, and a pass over the Hessians.

    def __init__(self) -> None:
        super().__init__()
        self._totals: dict[int, Sums] = {}
        self._watched: set[int] | None = None
        self._summed: dict[int, list[int]] = {}  # A callback must not wait for the device.

    def observe(self, weight: QArray, transposed: QArray | None = None) -> Packed:
        if not isinstance(observed := super().observe(weight), Observed):
            return observed
        return Summed(weight, observed.key, self)  # Its own products serve the backward pass.

    def add(self, weights: Any, sums: Sequence[Any]) -> None:
        pairs = zip(_summed_in(weights), sums, strict=True)
        found = {int(w.key): own for w, own in pairs if own is not None}
        keys = [key for key in found if key in self._totals]
        added = _add([self._totals[k] for k in keys], [found[k] for k in keys]) if keys else []
        self._totals |= found | dict(zip(keys, added, strict=True))

    def without_gradients(self, arrays: Sequence[Any]) -> Sequence[Any]:
        if self._watched is None:  # Later batches lack no others, so they share one program.
            self._watched = {int(w.key) for w in arrays if self.lacks_gradients(w)}
        self._summed = {key: self._with_totals(key) for key in self._watched}
        return [
            w.weight if _is_summed(w) and int(w.key) not in self._watched else w for w in arrays
        ]

    def take(self, *copies: Packed) -> dict[int, Statistics]:
        found, (weight,) = super().take(*copies), copies
        if not isinstance(weight, Summed):
            return found
        for matrix in self._with_totals(key := int(weight.key)):
            totals = self._totals[key]
            own = _statistics(_entry(totals, matrix) if weight.stack else totals)
            if matrix in found and found[matrix].has_gradients:
                own.merge(found[matrix])
            found[matrix] = own
        self._totals.pop(key, None)
        return found

    def _with_totals(self, key: int) -> list[int]:
        totals = self._totals.get(key)
        return np.flatnonzero(np.asarray(totals.rows)).tolist() if totals else []

    def _with_gradients(self, key: int) -> set[int]:
        return super()._with_gradients(key).union(self._with_totals(key))

    def _add_plain(self, key: int, matrix: int, x: np.ndarray) -> None:
        if matrix not in self._summed.get(key, ()):
            super()._add_plain(key, matrix, x)


def _statistics(sums: Sums) -> Statistics:
    outputs = None if sums.lookups else list(sums.outputs) or None
    return Statistics(
        int(sums.rows), sums.inputs, np.array(sums.columns), outputs, True, float(sums.spread)
    )


def _is_summed(node: Any) -> bool:
    return isinstance(node, Summed)


def _summed_in(tree: Any) -> list[Any]:
    return list(filter(_is_summed, jax.tree.leaves(tree, _is_summed)))


@jax.jit(donate_argnums=0)
def _add(totals: Sequence[Sums], sums: Sequence[Sums]) -> Sequence[Sums]:
    return jax.tree.map(jnp.add, totals, sums)


@jax.jit
def _entry(sums: Sums, index: int) -> Sums:
    return jax.tree.map(lambda x: x[index], sums)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _summed(rule: Callable[..., Sums], y: jax.Array, sums: Any, operands: Any) -> jax.Array:
    return y


_summed.defvjp(
    lambda rule, y, sums, operands: (y, operands),
    lambda rule, operands, gradient: (gradient, rule(*operands, gradient), None),
)


@jax.jit(static_argnums=0)  # A model's layers share one trace.
def _product_sums(
    sizes: _Sizes, starts: jax.Array, runs: jax.Array | None, x: jax.Array, gradient: jax.Array
) -> Sums:
    """As `Tally.add_product`, for each entry of a span: a batch entry, or a run of rows."""
    x, gradient = x.astype(jnp.float32), gradient.astype(jnp.float32)
    if runs is None:
        entries: Any = x, gradient, None
    else:
        counts = runs.clip(0, x.shape[1])
        entries = None, None, (counts.cumsum() - counts, counts.cumsum())

    def add(totals: Sums, entry: Any) -> tuple[Sums, None]:
        start, (inputs, outputs, run) = entry
        if run is not None:
            rows = jnp.arange(x.shape[1])[:, None]
            inputs, outputs = x[0], jnp.where((run[0] <= rows) & (rows < run[1]), gradient[0], 0)
        matrix, column = jnp.divmod(start, sizes.pitch)
        own = _of_product(sizes, column, inputs, outputs)

        def plus(total: jax.Array, part: jax.Array) -> jax.Array:
            if not sizes.matrices:
                return total + part
            return lax.dynamic_update_index_in_dim(total, total[matrix] + part, matrix, 0)

        return jax.tree.map(plus, totals, own), None

    return lax.scan(add, sizes.zeros(), (starts, entries))[0]


def _of_product(sizes: _Sizes, start: jax.Array, x: jax.Array, gradient: jax.Array) -> Sums:
    of_x = jnp.linalg.norm(x, axis=1, keepdims=True)
    gradient, of_gradient = _live(jnp.where(of_x != 0, gradient, 0))
    live, roots = of_gradient > 0, jnp.sqrt(of_gradient / of_x)
    x, gradient = jnp.where(live, x * roots, 0), jnp.where(live, gradient / roots, 0)
    blocks, size = output_blocks(sizes.columns, sizes.depth)
    if gradient.shape[1] < sizes.columns:
        whole = jnp.zeros((len(x), sizes.columns), jnp.float32)
        gradient = lax.dynamic_update_slice_in_dim(whole, gradient, start, axis=1)
    padded = jnp.pad(gradient, ((0, 0), (0, max(0, blocks * size - sizes.columns))))
    outputs = tuple(_gram(padded[:, block * size : (block + 1) * size]) for block in range(blocks))
    return Sums(
        *_count(of_gradient), jnp.float32(0), _gram(x), jnp.square(gradient).sum(0), outputs
    )


@jax.jit(static_argnums=0)
def _lookup_sums(sizes: _Sizes, ids: jax.Array, gradient: jax.Array) -> Sums:
    """As `Tally.add_lookup`, for each matrix."""
    matrices, ids = jnp.divmod(ids.ravel(), sizes.pitch)
    gradient = gradient.astype(jnp.float32).reshape(-1, sizes.depth)

    def of_matrix(matrix: jax.Array | int) -> Sums:
        is_own = (matrices == matrix) & (ids < sizes.columns)
        own, size = _live(jnp.where(is_own[:, None], gradient, 0))
        # A scatter would add in an order that varies from run to run.
        columns = jnp.where(jnp.arange(sizes.columns)[:, None] == ids[None], size.T, 0).sum(1)
        outputs, (rows, spread) = sizes._replace(matrices=None).zeros().outputs, _count(size)
        inputs = _gram(jnp.where(size > 0, own * lax.rsqrt(size), 0))
        return Sums(rows, spread, rows, inputs, columns, outputs)

    return lax.map(of_matrix, jnp.arange(sizes.matrices)) if sizes.matrices else of_matrix(0)


def _live(gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Zeroes the rows that are not finite, as a norm's gradient is at 0. Gives their sizes too."""
    sizes = jnp.linalg.norm(gradient, axis=1, keepdims=True)
    is_live = (sizes > 0) & jnp.isfinite(sizes)
    return jnp.where(is_live, gradient, 0), jnp.where(is_live, sizes, 0)


def _count(sizes: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows = (sizes > 0).sum(dtype=jnp.float32)
    return rows, spread_of(sizes, rows)


def _gram(x: jax.Array) -> jax.Array:
    return jnp.matmul(x.T, x)
