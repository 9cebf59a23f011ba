"""The search for each vector's nearest code, which never forms the matrix of distances."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from bitfold._compat.partitioning import partitioned
from bitfold.errors import InputError, UsageError
from bitfold.meshes import row_sharding
from bitfold.ops.backends import cpu, cuda_nearest
from bitfold.ops.backends.dispatch import (
    ACCELERATORS,
    Backend,
    Op,
    cpu_kernel,
    cuda_kernel,
    current,
    xla,
)
from bitfold.ops.batching import batch_all

METRICS = ("l2", "dot")
_MAX_DEPTH = 2**16  # `kMaxSearchDepth` in kernels/cpu/kernels.h.
_TERMS_AT_ONCE = 2**21
_TERMS_IN_A_LAUNCH = 2**26  # With fewer, an accelerator mostly waits for the next launch.

Matches = tuple[jax.Array, jax.Array]  # The ids of the nearest codes, and their costs.


def nearest(x: ArrayLike, codebook: ArrayLike, metric: str = "l2") -> jax.Array:
    """Returns the int32 id of the code nearest to each vector, as float32 arithmetic finds it.

    `x` `[..., D]` with a codebook `[V, D]` gives `[...]`. `x` `[..., G, D]` with `[V, G, D]` gives
    `[..., G]`, each group searching its own codes. The metric is "l2", or "dot" for the largest
    product. Ties go to the lowest id. A code with a NaN is never chosen, and a vector with a NaN,
    or infinitely far from every code, gets the id -1.
    """
    return search(x, codebook, metric)[0]


def search(x: ArrayLike, codebook: ArrayLike, metric: str = "l2") -> Matches:
    """As `nearest`, and also returns the match's cost: squared distance, or negated product."""
    x, codebook = jnp.asarray(x), jnp.asarray(codebook)
    if metric not in METRICS:
        raise InputError(f"Unknown metric {metric!r}. Use {' or '.join(METRICS)}.")
    check_codebook(codebook)
    if x.shape[1 - codebook.ndim :] != codebook.shape[1:]:
        wanted = ", ".join(map(str, codebook.shape[1:]))
        raise InputError(f"The codebook {codebook.shape} needs x [..., {wanted}], not {x.shape}.")
    if jnp.iscomplexobj(x) or jnp.iscomplexobj(codebook):
        raise UsageError("Vectors and codes must be real. Stack their real and imaginary parts.")
    NEAREST.warn_if_slow("The search", backend := current(), metric, x, codebook)
    return _search(backend, metric, x, codebook, row_sharding(x, codebook.ndim - 1))


def check_codebook(codebook: jax.Array) -> None:
    if codebook.ndim not in (2, 3) or 0 in codebook.shape:
        raise InputError(f"A codebook is [V, D] or [V, G, D], and not empty, not {codebook.shape}.")
    if codebook.shape[-1] > _MAX_DEPTH:
        raise InputError(f"A code has at most {_MAX_DEPTH} numbers, not {codebook.shape[-1]}.")


def _definition(
    metric: str, x: jax.Array, codes: jax.Array, terms: int = _TERMS_AT_ONCE
) -> Matches:
    def one(x: jax.Array) -> Matches:
        # Expanding the square would lose small distances between large vectors.
        costs = jnp.sum(jnp.square(codes - x[None]) if metric == "l2" else -codes * x[None], -1)
        costs = jnp.where(jnp.isnan(costs), jnp.inf, costs)
        least = costs.min(0)
        return jnp.where(least < jnp.inf, costs.argmin(0).astype(jnp.int32), -1), least

    return jax.lax.map(one, x, batch_size=max(1, terms // codes.size))


_in_large_blocks = functools.partial(_definition, terms=_TERMS_IN_A_LAUNCH)


def _on_cuda(metric: str, x: jax.Array, codes: jax.Array) -> Matches:
    run = cuda_nearest.nearest if cuda_nearest.pays(x, codes) else _in_large_blocks
    return run(metric, x, codes)


NEAREST = Op(
    cpu_kernel(cpu.nearest),
    cuda_kernel(_on_cuda, cuda_nearest.obstacle),
    xla(_in_large_blocks, on=ACCELERATORS),
    reference=_definition,
)


@jax.jit(static_argnums=(0, 1, 4))
def _search(
    backend: Backend, metric: str, x: jax.Array, codebook: jax.Array, rows: jax.NamedSharding | None
) -> Matches:
    def local(x: jax.Array, codebook: jax.Array) -> Matches:
        codes = codebook.astype(jnp.float32).reshape(len(codebook), -1, codebook.shape[-1])
        flat = x.astype(jnp.float32).reshape(-1, *codes.shape[1:])
        run = functools.partial(NEAREST, backend, metric)
        has_kernel = NEAREST.kernel(backend, metric, flat, codes)
        ids, costs = _on_any_batch(run, flat, codes) if has_kernel else run(flat, codes)
        return ids.reshape(x.shape[:-1]), costs.reshape(x.shape[:-1])

    x, codebook = jax.lax.stop_gradient((x, codebook))
    if rows is None:
        return local(x, codebook)
    specs = rows.spec, PartitionSpec()
    if rows.mesh.explicit_axes:
        x, codebook = jax.reshard((x, codebook), tuple(rows.update(spec=spec) for spec in specs))
    return jax.shard_map(local, mesh=rows.mesh, in_specs=specs, out_specs=rows.spec)(x, codebook)


def _on_any_batch(kernel: Callable[..., Matches], x: jax.Array, codes: jax.Array) -> Matches:
    """Calls a kernel, and tells `vmap` and the compiler how its work divides."""

    @jax.custom_batching.custom_vmap
    def call(x: jax.Array, codes: jax.Array) -> Matches:
        rows = PartitionSpec("row")
        return partitioned(kernel, (x, codes), lambda: ((rows, PartitionSpec()), (rows, rows)))

    @call.def_vmap
    def _(size: int, batched: Any, x: jax.Array, codes: jax.Array) -> Any:
        x = batch_all(size, x, batched[0])
        _, rows, groups, _ = x.shape
        if not batched[1]:  # More rows search the same codes.
            found = call(jax.lax.collapse(x, 0, 2), codes)
            return tuple(y.reshape(size, rows, groups) for y in found), (True, True)
        found = call(*(jax.lax.collapse(a.swapaxes(0, 1), 1, 3) for a in (x, codes)))
        return tuple(y.reshape(rows, size, groups).swapaxes(0, 1) for y in found), (True, True)

    return call(x, codes)
