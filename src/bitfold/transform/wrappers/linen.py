"""A Linen module and packed parameters, for code that holds the two apart."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from bitfold._compat import linen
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


def parameters(packed: Any) -> Any:
    """Returns a tree of packed weights in the form that a library can inspect."""

    def wrap(w: Any) -> Any:
        return _Parameter(jnp.zeros(0, w.dtype), w) if isinstance(w, Packed) else w

    return jax.tree.map(wrap, packed, is_leaf=lambda node: isinstance(node, Packed))


def intercepting(module: Any, summary: Report) -> Any:
    """Returns a copy of a module, whose `apply` takes those parameters."""
    original = type(module).apply

    def apply(self: Any, variables: Any, *args: Any, **kwargs: Any) -> Any:
        return call(Partial(original, self), (packed_weights(variables), *args), kwargs, summary)

    return linen.with_attributes(module, apply=apply, _bitfold_report=summary)


def packed_weights(variables: Any) -> Any:
    """Undoes `parameters`."""

    def is_parameter(node: Any) -> bool:
        return isinstance(node, _Parameter)

    return jax.tree.map(
        lambda x: x.weight if is_parameter(x) else x, variables, is_leaf=is_parameter
    )
