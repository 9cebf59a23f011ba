"""LoRA: trainable low-rank factors over packed weights, whose codes stay as they are."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.errors import InputError
from bitfold.formats.qarray import QArray, from_matrices
from bitfold.ops.spans import Span, dot_columns
from bitfold.transform.hooks.hooked import Hooked, refuse_hooks, take_span
from bitfold.transform.pytrees.trees import as_pytree, first_occurrences, flatten, places
from bitfold.transform.wrappers.quantized import Quantized, report, unwrapped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class LowRank(Hooked):
    """The packed weight plus a product of two thin factors."""

    down: jax.Array  # [matrices, rank, depth]
    up: jax.Array  # [flat columns, rank]
    addition = "LoRA factors"

    def after_product(
        self, y: jax.Array, x: jax.Array, span: Span, sizes: jax.Array | None
    ) -> jax.Array:
        thin = dot_columns(x.astype(jnp.float32), self.down[span.starts() // self.pitch], sizes)
        return y + dot_columns(thin, take_span(self.up, span), sizes)

    def after_lookup(self, columns: jax.Array, ids: jax.Array) -> jax.Array:
        down = self.down[0] if len(self.down) == 1 else self.down[ids // self.pitch]
        return columns + jnp.einsum("...r,...rd->...d", self.up[ids], down)

    def after_dequantize(self, values: jax.Array) -> jax.Array:
        up = self.up.reshape(len(self.down), self.pitch, -1)[:, : self.columns]
        return values + from_matrices(up @ self.down, self.weight)


def lora_factors(
    key: jax.Array, model: Any, rank: int = 8, where: Callable[[str], bool] | None = None
) -> dict[str, jax.Array]:
    """Returns LoRA factors (Hu et al., 2021) for `with_lora`, which at first change nothing.

    Each packed weight, or each whose path passes `where`, has `path.a` `[*stack, inputs, rank]`,
    which is random, and `path.b` `[*stack, rank, outputs]`, which is zero.
    """
    if not isinstance(rank, int) or rank < 1:
        raise InputError(f"The rank must be a positive integer, not {rank!r}.")
    factors = {}
    for index, (path, w) in enumerate(_packed(model).items()):
        if where is None or where(path):
            a = jax.random.normal(jax.random.fold_in(key, index), (*w.stack, w.depth, rank))
            factors[f"{path}.a"] = a / math.sqrt(w.depth)
            factors[f"{path}.b"] = jnp.zeros((*w.stack, rank, w.columns))
    if not factors:
        raise InputError("No packed weight was chosen. Quantize the model, and check `where`.")
    return factors


def with_lora(model: Any, factors: Mapping[str, jax.Array], scale: float = 1.0) -> Any:
    """Returns a copy of a quantized model in which each weight acts as `w + scale * a @ b`.

    Differentiate by `factors`. The packed weights are never held in float, in either pass.
    """
    packed, adapted = _packed(model), {}
    for path in dict.fromkeys(name[:-2] for name in factors):
        w, a, b = packed.get(path), factors.get(f"{path}.a"), factors.get(f"{path}.b")
        if w is None or a is None or b is None:
            raise InputError(f"{path} is not a packed weight with two factors. Use lora_factors().")
        rank = a.shape[-1]
        if (a.shape, b.shape) != ((*w.stack, w.depth, rank), (*w.stack, rank, w.columns)):
            raise InputError(f"Factors {a.shape} and {b.shape} do not fit {path}, {w.shape}.")
        a, b = (jnp.asarray(x, jnp.float32).reshape(-1, *x.shape[-2:]).mT for x in (a, scale * b))
        up = jnp.pad(b, [(0, 0), (0, w.pitch - w.columns), (0, 0)]).reshape(-1, rank)
        adapted[path] = LowRank(w, down=a, up=up)
    inner = _inner(model)
    skeleton, arrays, _ = flatten(inner)
    result = skeleton.build([adapted.get(p, x) for p, x in zip(_paths(model), arrays, strict=True)])
    return Quantized(result, report(model)) if isinstance(model, Quantized) else result


def _inner(model: Any) -> Any:
    return as_pytree(unwrapped(model))


def _paths(model: Any) -> list[str]:
    """Returns each array's path, or for a tied one the first of its paths."""
    paths = [place.path for place in places(_inner(model))]
    if isinstance(model, Quantized):  # Under jit, only the report knows the ties.
        firsts = {alias: row.path for row in report(model).weights for alias in row.aliases}
        return [firsts.get(path, path) for path in paths]
    return [paths[first] for first in first_occurrences(flatten(_inner(model)).arrays)]


def _packed(model: Any) -> dict[str, QArray]:
    arrays = flatten(_inner(model)).arrays
    refuse_hooks(arrays)
    return {p: w for p, w in zip(_paths(model), arrays, strict=True) if isinstance(w, QArray)}
