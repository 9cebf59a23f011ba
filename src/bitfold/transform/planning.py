"""Finds how a model uses each of its weights, and packs them to suit."""

import collections
import dataclasses
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bitfold.formats import Format, QArray, pack, packed_bytes
from bitfold.transform import nnx, tracing
from bitfold.transform.quantized import Quantized
from bitfold.transform.reports import Report, Weight
from bitfold.transform.trees import as_pytree, first_occurrences, flatten, places
from bitfold.transform.uses import Use, choose_axes
from bitfold.transform.weights import Probe, Weights

FormatRule = Callable[[str, Any], str | Format | None]


def quantize(
    model: Any,
    format: str | Format | FormatRule,
    *args: Any,
    call: Callable[..., Any] | None = None,
    activations: str | None = None,
    **kwargs: Any,
) -> Quantized:
    """Returns a copy of `model` whose weights are packed, and which is called in the same way.

    Args:
        model: A callable pytree: a Flax NNX or Equinox module, or `partial(f, params)`.
        format: Such as `"int4"`, or a function of a weight's path and array that returns a format,
            or None to leave it in float.
        *args, **kwargs: Example inputs. Only the shapes and dtypes of their arrays matter.
        call: Traced as `call(model, *args, **kwargs)`, for when calling the model misses weights.
        activations: How the kernels round activations, in place of the format's own setting.
    """
    rule = _as_rule(format, activations)
    model = as_pytree(model)
    skeleton, arrays, _ = flatten(model)
    _check_model(model, call)
    where, firsts = places(model), first_occurrences(arrays)
    paths = collections.defaultdict(list)
    for place, first in zip(where, firsts, strict=True):
        if not place.is_state and jnp.issubdtype(arrays[first].dtype, jnp.floating):
            paths[first].append(place.path)
    sources = {
        index: first
        for index, first in enumerate(firsts)
        if first in paths and not where[index].is_state and _is_matrix(arrays[first])
    }
    uses = _find_uses((model, as_pytree(call or operator.call), args, kwargs), sources)

    rows, leaves = [], {}
    for first in dict.fromkeys(firsts):
        leaf = arrays[first]
        if first in paths:
            leaf, note = _pack(paths[first][0], leaf, uses[first], rule)
        # A NumPy leaf would be sent to the device on every call.
        leaves[first] = leaf = jnp.array(leaf) if isinstance(leaf, np.ndarray) else leaf
        if first in paths:
            rows.append(_describe(paths[first], leaf, uses[first], note))
    if not any(row.format for row in rows):
        warnings.warn("No weight was quantized. Print report(model) to see why.", stacklevel=2)
    return Quantized(skeleton.build([leaves[first] for first in firsts]), Report(tuple(rows)))


def _as_rule(format: Any, activations: Any) -> Callable[[str, Any], Format | None]:
    def parse(choice: str | Format) -> Format:
        parsed = Format.parse(choice)
        return (
            parsed if activations is None else dataclasses.replace(parsed, activations=activations)
        )

    if not callable(format):
        fixed = parse(format)
        return lambda path, weight: fixed
    return lambda path, weight: None if (choice := format(path, weight)) is None else parse(choice)


def _check_model(model: Any, call: Any) -> None:
    skeleton, arrays, _ = flatten(model)
    if isinstance(model, Quantized):
        raise TypeError("This model is quantized already. Start from the float model.")
    for leaf in skeleton.leaves:
        if leaf and isinstance(leaf[1], nnx.object_types()):
            raise TypeError(
                f"{leaf[0].__name__} hides its weights from JAX. Define it without pytree=False."
            )
    if not arrays:
        raise TypeError(
            f"This {type(model).__name__} holds no arrays that JAX can see. Pass a pytree such as "
            "an NNX or Equinox module, or partial(f, params), or partial(module.apply, variables)."
        )
    if call is None and not callable(model):
        raise TypeError(
            f"A {type(model).__name__} cannot be called. Pass partial(f, params), or give `call=`."
        )
    if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in arrays):
        raise TypeError(
            "quantize() needs the weights' values. Call it on a real model, outside jit."
        )


def _is_matrix(array: Any) -> bool:
    return array.ndim >= 2 and 0 not in array.shape and not isinstance(array, jax.Ref)


def _apply(model: Any, call: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return call(model, *args, **kwargs)


def _find_uses(example: tuple[Any, ...], sources: Mapping[int, int]) -> dict[int, list[Use]]:
    """Replays the example with probes. The model comes first, so its arrays keep their indices."""
    skeleton, arrays, _ = flatten((_apply, example, {}))
    weights = Weights({source: _probe(arrays[source]) for source in sources.values()})
    others = [None if index in sources else array for index, array in enumerate(arrays)]
    jax.eval_shape(lambda others: tracing.run(skeleton, others, weights, sources), others)
    uses = collections.defaultdict(list)
    for source, use in weights.uses:
        uses[source].append(use)
    return uses


def _probe(weight: Any) -> Probe:
    return Probe(tuple(weight.shape), jax.dtypes.canonicalize_dtype(weight.dtype))


def _pack(
    path: str, weight: Any, uses: Sequence[Use], rule: Callable[[str, Any], Format | None]
) -> tuple[Any, str]:
    """The packed weight, or else the weight as it was and the reason."""
    if isinstance(weight, QArray):
        return weight, ""
    if not _is_matrix(weight):
        return weight, "not a matrix"
    if not uses:
        return weight, "not used by the example call"
    if (axes := choose_axes(uses, weight.shape)) is None:
        reasons = (use.veto or "not used as a matrix or a table" for use in uses)
        return weight, "; ".join(dict.fromkeys(reasons))
    if (format := rule(path, weight)) is None:
        return weight, "left in float by the format function"
    if packed_bytes(weight.shape, format, axes) >= weight.size * _probe(weight).dtype.itemsize:
        return weight, f"no smaller as {format}"
    try:
        return pack(weight.astype(_probe(weight).dtype, copy=False), format, axes), ""
    except ValueError as error:
        raise ValueError(f"Cannot quantize {path}: {error}") from None


def _describe(paths: Sequence[str], leaf: Any, uses: Sequence[Use], note: str) -> Weight:
    format, axes = (leaf.format, leaf.axes) if isinstance(leaf, QArray) else (None, ())
    if format and (misses := dict.fromkeys(filter(None, (use.miss(axes) for use in uses)))):
        note = "dequantized: " + "; ".join(misses)
    # A loop that reads one layer's bias is not worth calling a lookup.
    kinds = dict.fromkeys(use.kind for use in uses if format or not use.veto)
    return Weight(
        path=paths[0],
        shape=tuple(leaf.shape),
        format=format,
        bytes=int(leaf.nbytes),
        dtype=leaf.dtype.name,
        axes=tuple(axes),
        uses=tuple(kinds),
        note=note,
        aliases=tuple(paths[1:]),
    )
