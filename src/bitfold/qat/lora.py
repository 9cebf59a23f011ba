"""LoRA: trainable low-rank factors over a model's weights, which stay as they are."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.errors import InputError
from bitfold.formats.format import Format, group_size
from bitfold.formats.packing import as_matrices, pack
from bitfold.formats.qarray import QArray, from_matrices, widen
from bitfold.transform.hooks.hooked import refuse_hooks
from bitfold.transform.hooks.low_rank import LowRank
from bitfold.transform.pytrees.trees import as_pytree, first_occurrences, flatten, places
from bitfold.transform.reports import Weight
from bitfold.transform.wrappers.quantized import Quantized, report, unwrapped

_MAX_BIAS = 0.03  # A share of the change. Below it, dithering would only double the noise.
_MIN_KEPT = 0.9  # The share of a fine-tune that a merge must keep.


def lora_factors(
    key: jax.Array, model: Any, rank: int = 8, where: Callable[[str], bool] | None = None
) -> dict[str, jax.Array]:
    """Returns LoRA factors (Hu et al., 2021) for `with_lora`, which at first change nothing.

    Each packed weight, or each whose path passes `where`, has `path.a` `[*stack, inputs, rank]`,
    which is random, and `path.b` `[*stack, rank, outputs]`, which is zero. In a float model from
    `models.load`, so has each matrix that quantizing would pack.
    """
    if not isinstance(rank, int) or rank < 1:
        raise InputError(f"The rank must be a positive integer, not {rank!r}.")
    refuse_hooks(list((weights := _weights(model)).values()))
    floats = getattr(unwrapped(model), "_unpacked_matrices", ())
    matrices = {path: w for path, w in weights.items() if isinstance(w, QArray) or path in floats}
    factors = {}
    for index, (path, w) in enumerate(matrices.items()):
        if where is None or where(path):
            stack, depth, columns = _sizes(w)
            a = jax.random.normal(jax.random.fold_in(key, index), (*stack, depth, rank))
            factors[f"{path}.a"] = a / math.sqrt(depth)
            factors[f"{path}.b"] = jnp.zeros((*stack, rank, columns))
    if not factors:
        raise InputError("No packed weight was chosen. Quantize the model, and check `where`.")
    return factors


def with_lora(model: Any, factors: Mapping[str, Any], scale: float = 1.0) -> Any:
    """Returns a copy of a model in which each weight acts as `w + scale * a @ b`.

    Differentiate by `factors`. A packed weight keeps its factors beside it, and is never held in
    float, in either pass. A float weight has their product added to it, in float32, since half
    precision would round much of it away.
    """
    pairs, weights = paired(model, factors), _weights(model)
    return _replace(model, {p: _adapt(weights[p], a, scale * b) for p, (a, b) in pairs.items()})


def merge_lora(model: Any, format: str | Format | None = "int8") -> Any:
    """Returns a copy of a model from `with_lora` whose factors are merged into their weights.

    Those weights are packed in `format`, or with None are float32. A fine-tune may change a weight
    by far less than a step of its format. Where rounding to nearest would undo that, int8 is
    rounded stochastically, from a fixed seed. A `format` that keeps under 90% of the change is
    refused.
    """
    adapted = {path: w for path, w in _weights(model).items() if isinstance(w, LowRank)}
    if format is None:
        return _replace(model, {path: w.dequantize(np.float32) for path, w in adapted.items()})
    merged, sums = {}, np.zeros(2)
    for path, w in adapted.items():
        target = Format.parse(format)
        if target.activations == "auto" and not w.format.fixed_bits:
            target = Format.parse(target, w.format.activations)
        packed = pack(w.dequantize(np.float32), target, w.axes)
        kept, whole = np.asarray(_change_kept(w, packed))
        if target.grid == "int8" and abs(kept - whole) > _MAX_BIAS * whole:
            packed = pack(_dithered(w, target), target, w.axes)
        merged[path] = dataclasses.replace(packed, dtype=w.dtype)
        sums += _change_kept(w, packed)
    kept, whole = sums
    if kept < _MIN_KEPT * whole:
        raise InputError(
            f"Merging into {format} would round away {min(1 - kept / whole, 1):.0%} of the "
            "fine-tune. Merge into more bits, or into float with qat.merge_lora(model, None), or "
            "ship the LoRA adapter beside its base model."
        )
    return _replace(model, merged)


def paired(model: Any, factors: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Returns `a` and `b` by their weight's path, if they fit that weight."""
    weights, pairs = _weights(model), {}
    refuse_hooks(list(weights.values()))
    for path in dict.fromkeys(name[:-2] for name in factors):
        w, a, b = weights.get(path), factors.get(f"{path}.a"), factors.get(f"{path}.b")
        if w is None or w.ndim < 2 or a is None or b is None:
            raise InputError(f"{path} is not a matrix with two factors. Use lora_factors().")
        (stack, depth, columns), rank = _sizes(w), a.shape[-1]
        if (a.shape, b.shape) != ((*stack, depth, rank), (*stack, rank, columns)):
            raise InputError(
                f"Factors {a.shape} and {b.shape} do not fit {path}, {w.shape}. Use the model that "
                "they were trained on."
            )
        pairs[path] = a, b
    return pairs


def _sizes(w: Any) -> tuple[tuple[int, ...], int, int]:
    """Returns the stack, inputs and outputs. A float weight is laid out as in `bitfold.models`."""
    if isinstance(w, QArray):
        return w.stack, w.depth, w.columns
    stack = w.shape[:1] if w.ndim == 3 else ()  # Experts are stacked. Four axes are a kernel's.
    return stack, math.prod(w.shape[len(stack) : -1]), w.shape[-1]


def _adapt(w: Any, a: jax.Array, b: jax.Array) -> Any:
    if isinstance(w, QArray):
        return LowRank.of(w, a, b)
    return widen(w) + jnp.matmul(a, b, precision="highest").reshape(w.shape)


@jax.jit(static_argnums=1)
def _dithered(w: LowRank, format: Format) -> jax.Array:
    """Adds uniform noise of one step, so that rounding keeps the smallest change on average.

    The base weights lie on few levels, so their rounding errors would not do that for it. With
    fewer than 8 bits, the noise would cost more than the change is worth.
    """
    matrices, group = as_matrices(w.dequantize(np.float32), w.axes), group_size(format, w.depth)
    padded = jnp.pad(jnp.abs(matrices), [(0, 0), (0, 0), (0, -w.depth % group)])
    largest = padded.reshape(*matrices.shape[:2], -1, group).max(-1)
    steps = jnp.repeat(largest / 127, group, -1)[..., : w.depth]
    noise = jax.random.uniform(jax.random.key(0), matrices.shape, jnp.float32, -0.5, 0.5)
    return from_matrices(matrices + steps * noise, w.weight)


@jax.jit
def _change_kept(w: LowRank, merged: QArray) -> jax.Array:
    """Projects the change that a merge made, and the factors' own, on the factors' change."""
    change = w.after_dequantize(jnp.zeros(w.shape, jnp.float32))
    made = merged.dequantize(np.float32) - w.weight.dequantize(np.float32)
    return jnp.stack([(made * change).sum(), (change * change).sum()])


def _replace(model: Any, new: Mapping[str, Any]) -> Any:
    """Returns a copy with these weights, by path."""
    skeleton, arrays, _ = flatten(_inner(model))
    result = skeleton.build([new.get(p, x) for p, x in zip(_paths(model), arrays, strict=True)])
    if not isinstance(model, Quantized):
        return result

    def described(row: Weight) -> Weight:
        if (w := new.get(row.path)) is None:
            return row
        return dataclasses.replace(row, format=getattr(w, "format", None), bytes=w.nbytes)

    summary = report(model)
    rows = tuple(map(described, summary.weights))
    return Quantized(result, dataclasses.replace(summary, weights=rows))


def _inner(model: Any) -> Any:
    return as_pytree(unwrapped(model))


def _paths(model: Any) -> list[str]:
    """Returns each array's path, or for a tied one the first of its paths."""
    paths = [place.path for place in places(_inner(model))]
    if isinstance(model, Quantized):  # Under jit, only the report knows the ties.
        firsts = {alias: row.path for row in report(model).weights for alias in row.aliases}
        return [firsts.get(path, path) for path in paths]
    return [paths[first] for first in first_occurrences(flatten(_inner(model)).arrays)]


def _weights(model: Any) -> dict[str, Any]:
    return dict(zip(_paths(model), flatten(_inner(model)).arrays, strict=True))
