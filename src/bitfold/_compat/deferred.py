"""A branch of `lax.platform_dependent` that is traced only if it is lowered."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir

from bitfold._compat.partitioning import on_one_device


def on_cuda(kernel: Callable[..., Any], elsewhere: Callable[..., Any], *args: Any) -> Any:
    """As `lax.platform_dependent`, but a program for CUDA never pays for tracing `elsewhere`.

    Both give results of the same types, and close over no tracers. Arguments that are not JAX
    arrays are static. There is no derivative.
    """
    leaves, structure = jax.tree.flatten(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    static = [None if i in arrays else leaf for i, leaf in enumerate(leaves)]
    places = list(arrays)  # The jaxpr keeps `run`, which must not keep a tracer.

    def run(function: Callable[..., Any], *arrays: jax.Array) -> Any:
        given = dict(zip(places, arrays, strict=True))
        leaves = [given.get(i, leaf) for i, leaf in enumerate(static)]
        return function(*jax.tree.unflatten(structure, leaves))

    trace = jax.make_jaxpr(functools.partial(run, kernel), return_shape=True)
    program, shapes = trace(*arrays.values())
    function, types = functools.partial(run, elsewhere), tuple(program.out_avals)
    deferred = functools.partial(_DEFERRED.bind, function=function, types=types)
    results = lax.platform_dependent(*arrays.values(), cuda=jaxpr_as_fun(program), default=deferred)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _run(*arrays: jax.Array, function: Callable[..., Any], types: Any) -> list[jax.Array]:
    with on_one_device(True):  # As a kernel is. The caller's contexts have ended by now.
        return jax.tree.leaves(function(*arrays))


def _batched(arrays: Any, axes: Any, **params: Any) -> Any:
    results = jax.vmap(functools.partial(_run, **params), tuple(axes))(*arrays)
    return results, [0] * len(results)


_DEFERRED = Primitive("bitfold_deferred")
_DEFERRED.multiple_results = True
_DEFERRED.def_impl(_run)
_DEFERRED.def_abstract_eval(lambda *_, function, types: types)
batching.primitive_batchers[_DEFERRED] = _batched
mlir.register_lowering(_DEFERRED, mlir.lower_fun(_run))
