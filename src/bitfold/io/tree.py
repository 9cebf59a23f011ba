"""Saves a quantized model's arrays by path, and loads them into a model of the same structure."""

import collections
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bitfold.formats import QArray, shards
from bitfold.io.paths import StrPath
from bitfold.io.tensors import read_tensors, write_tensors
from bitfold.transform import Quantized, Report, Weight, report
from bitfold.transform.trees import as_pytree, first_occurrences, flatten, places


def save(path: StrPath, model: Quantized) -> None:
    """Writes a quantized model's arrays and report to one safetensors file, atomically."""
    # Formats are left out of the rows, since the packed arrays carry them.
    rows = [{**vars(weight), "format": None} for weight in report(model).weights]
    arrays, names = flatten(model.model).arrays, _names(model.model)
    tensors, aliases, keys = {}, {}, {}
    for name, array, first in zip(names, arrays, first_occurrences(arrays), strict=True):
        if names[first] != name:
            aliases[name] = names[first]
        elif jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            tensors[name], keys[name] = jax.random.key_data(array), str(jax.random.key_impl(array))
        else:
            tensors[name] = array
    contents = {"report": rows, "aliases": aliases, "keys": keys}
    write_tensors(path, tensors, {"model": json.dumps(contents)})


def load(path: StrPath, like: Any) -> Quantized:
    """Reads a model that `save` wrote.

    The file holds no code, so `like` gives the structure. It is the float model or its quantized
    form, and may be abstract, as from `jax.eval_shape`: only its arrays' shapes are looked at,
    and their shardings, which the result takes.
    """
    like = like.model if isinstance(like, Quantized) else as_pytree(like)
    tensors, metadata = read_tensors(path)
    if "model" not in metadata:
        raise ValueError(f"{path} holds tensors, but no model that save() wrote.")
    try:
        arrays, summary = _restore(tensors, json.loads(metadata["model"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} has a damaged header ({error!r}). Save it again.") from None

    skeleton, expected, _ = flatten(like)
    names = _names(like)
    advice = "Pass the model that was quantized as `like`."
    for name, array in zip(names, expected, strict=True):
        if name not in arrays:
            raise ValueError(f"{path} has no array {name}. {advice}")
        if (shape := arrays[name].shape) != array.shape:
            raise ValueError(f"{name} has shape {shape} in {path}, not {array.shape}. {advice}")
    if extra := arrays.keys() - names:
        raise ValueError(f"{path} has an array {min(extra)} that the model lacks. {advice}")
    placed: dict[int, Any] = {}  # Tied weights stay tied.
    for name, array in zip(names, expected, strict=True):
        if id(arrays[name]) not in placed:
            placed[id(arrays[name])] = shards.put_like(arrays[name], array)
    return Quantized(skeleton.build([placed[id(arrays[name])] for name in names]), summary)


def _names(model: Any) -> Sequence[str]:
    names = [place.path for place in places(model)]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(
                f"{count} arrays have the path {name}. Rename the keys that lead there."
            )
    return names


def _restore(tensors: dict[str, Any], contents: Mapping[str, Any]) -> tuple[dict[str, Any], Report]:
    for name, tensor in tensors.items():
        if name in contents["keys"]:
            tensors[name] = jax.random.wrap_key_data(tensor, impl=contents["keys"][name])
        elif not isinstance(tensor, QArray):
            tensors[name] = jnp.asarray(tensor)
    tensors |= {alias: tensors[name] for alias, name in contents["aliases"].items()}

    def weight(row: Mapping[str, Any]) -> Weight:
        values = {field.name: row[field.name] for field in dataclasses.fields(Weight)}
        values |= {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        if isinstance(array := tensors.get(row["path"]), QArray):
            values |= {"format": array.format, "bytes": array.nbytes}
        return Weight(**values)

    return tensors, Report(tuple(map(weight, contents["report"])))
