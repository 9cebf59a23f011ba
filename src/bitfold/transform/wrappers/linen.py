"""A Linen module and packed parameters, for code that holds the two apart."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from bitfold._compat import linen
from bitfold.errors import UsageError
from bitfold.transform.hooks.hooked import Packed
from bitfold.transform.interception import call
from bitfold.transform.reports import Report


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Parameter:
    """A packed weight. Code that asks its first leaf for a dtype gets that of the float weight."""

    empty: jax.Array
    weight: Any

    def __getattr__(self, name: str) -> Any:
        if name not in ("dtype", "ndim", "shape", "size"):
            raise AttributeError(name)
        return getattr(self.weight, name)


def is_pair(node: Any) -> bool:
    """Whether this is a `(module, params)`, in float or packed."""
    is_two = type(node) is tuple and len(node) == 2
    return is_two and linen.is_module(node[0]) and isinstance(node[1], Mapping)


def report_of(module: Any) -> Report | None:
    """Returns the report of a module from `split`."""
    return vars(type(module)).get("_bitfold_report") if linen.is_module(module) else None


def joined(module: Any, params: Any) -> functools.partial[Any]:
    """Returns a pair as one model, `partial(module.apply, variables)`."""
    variables = packed_weights(params if "params" in params else {"params": params})
    return functools.partial(_original(module).apply, variables)


def split(model: Any, summary: Report, like: tuple[Any, Any]) -> tuple[Any, Any]:
    """Undoes `joined(*like)`, for a model whose weights have been packed since."""
    module, (variables,) = _original(like[0]), model.args
    original = type(module).apply

    def apply(self: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        return call(Partial(original, self), (packed_weights(variables), *args), kwargs, summary)

    def wrap(w: Any) -> Any:
        return _Parameter(jnp.zeros(0, w.dtype), w) if isinstance(w, Packed) else w

    kind = linen.subclass(type(module), apply=apply, bind=_refuse_to_bind, _bitfold_report=summary)
    params = variables if "params" in like[1] else variables["params"]
    params = jax.tree.map(wrap, params, is_leaf=lambda node: isinstance(node, Packed))
    return linen.with_type(module, kind), params


def packed_weights(variables: Any) -> Any:
    """Returns the parameters from `split` with their `QArray`s bare."""

    def is_parameter(node: Any) -> bool:
        return isinstance(node, _Parameter)

    leaves, structure = jax.tree.flatten(variables, is_parameter)
    if not any(map(is_parameter, leaves)):
        return variables  # Rebuilding would untie its QArrays.
    return jax.tree.unflatten(structure, (x.weight if is_parameter(x) else x for x in leaves))


def _original(module: Any) -> Any:
    return module if report_of(module) is None else linen.with_type(module, type(module).__base__)


def _refuse_to_bind(*_: Any, **__: Any) -> NoReturn:
    raise UsageError("A quantized module cannot be bound. Call apply(variables, ..., method=...).")
